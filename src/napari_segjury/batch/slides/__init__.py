"""Applies a recipe to a whole slide, one block at a time."""
