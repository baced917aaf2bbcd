name: napari-segjury
display_name: segjury
categories: [Segmentation, Measurement]
icon: "napari_segjury.widgets:icon.svg"
contributions:
  commands:
    - id: napari-segjury.workbench
      title: Find the best segmentation (segjury)
      python_name: napari_segjury.widgets.docks:Workbench
    - id: napari-segjury.segment
      title: Segment with one method or all (segjury)
      python_name: napari_segjury.widgets.docks:SegmentDock
    - id: napari-segjury.compare
      title: Compare masks with a ground truth (segjury)
      python_name: napari_segjury.widgets.docks:CompareDock
    - id: napari-segjury.fuse
      title: Fuse masks by a vote (segjury)
      python_name: napari_segjury.widgets.docks:FuseDock
    - id: napari-segjury.study
      title: Find the best method for a folder (segjury)
      python_name: napari_segjury.widgets.study_dock:StudyDock
    - id: napari-segjury.read_slide
      title: Open a slide, a CZI, ND2 or LIF file, or a file with several images
      python_name: napari_segjury.widgets.reader:get_reader
    - id: napari-segjury.sample_sem
      title: Generate the sem sample
      python_name: napari_segjury.widgets.samples:load_sem_sample
    - id: napari-segjury.sample_uv
      title: Generate the uv sample
      python_name: napari_segjury.widgets.samples:load_uv_sample
    - id: napari-segjury.sample_vis
      title: Generate the vis sample
      python_name: napari_segjury.widgets.samples:load_vis_sample
    - id: napari-segjury.sample_tissue
      title: Generate the tissue sample
      python_name: napari_segjury.widgets.samples:load_tissue_sample
    - id: napari-segjury.sample_nuclei
      title: Generate the nuclei sample
      python_name: napari_segjury.widgets.samples:load_nuclei_sample
  widgets:
    - { command: napari-segjury.workbench, display_name: Workbench, tabify: true }
    - { command: napari-segjury.segment, display_name: Segment, tabify: true }
    - { command: napari-segjury.compare, display_name: Compare, tabify: true }
    - { command: napari-segjury.fuse, display_name: Fuse, tabify: true }
    - { command: napari-segjury.study, display_name: Study, tabify: true }
  readers:
    - command: napari-segjury.read_slide
      filename_patterns:
        ["*.svs", "*.ndpi", "*.scn", "*.bif", "*.qptiff", "*.tif", "*.tiff", "*.btf", "*.zarr",
         "*.czi", "*.nd2", "*.lif", "*.mrxs", "*.dcm", "*.vms", "*.vmu", "*.svslide"]
      accepts_directories: true
  sample_data:
    - { key: nuclei, display_name: Fluorescent nuclei (synthetic), command: napari-segjury.sample_nuclei }
    - { key: tissue, display_name: Stained tissue section (synthetic), command: napari-segjury.sample_tissue }
    - { key: sem, display_name: "Cross-section, SEM (synthetic)", command: napari-segjury.sample_sem }
    - { key: uv, display_name: "Cross-section, UV (synthetic)", command: napari-segjury.sample_uv }
    - { key: vis, display_name: "Cross-section, visible light (synthetic)", command: napari-segjury.sample_vis }
  menus:
    napari/layers/segment:
      - command: napari-segjury.workbench
      - command: napari-segjury.segment
      - command: napari-segjury.fuse
    napari/layers/measure:
      - command: napari-segjury.compare
      - command: napari-segjury.study
