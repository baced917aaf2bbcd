"""Batch processing: applies a recipe to image files and whole slides, and writes the results."""
