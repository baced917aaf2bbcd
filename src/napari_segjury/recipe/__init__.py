"""Recipes: the saved description of a segmentation, and the steps that only recipes combine."""
