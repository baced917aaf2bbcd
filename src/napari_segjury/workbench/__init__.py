"""The state and the results of the napari docks for one image. Imports neither napari nor Qt."""
