site_name: napari-segjury
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: scripts/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - tutorial.md
  - Tasks:
      - methods.md
      - scoring.md
      - fusion.md
      - study.md
      - learning.md
      - unet.md
      - recipes.md
      - apply.md
      - slides.md
  - How it works:
      - ranking.md
      - region-methods.md
      - graph-cuts.md
      - papers.md
      - performance.md
  - Reference:
      - napari.md
      - files.md
      - masks.md
      - reference/methods.md
      - reference/indices.md
      - reference/api.md
      - reference/command-line.md
  - Development:
      - architecture.md
      - contributing.md
      - changelog.md
