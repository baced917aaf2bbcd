"""Conversion between napari layers and the workbench's images and label images."""
