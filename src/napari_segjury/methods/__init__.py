"""The segmentation methods, their registry, and the runner of steps."""
