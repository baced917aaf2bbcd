"""Segmentation metrics: overlap, partition, boundary and object scores against a ground truth."""
