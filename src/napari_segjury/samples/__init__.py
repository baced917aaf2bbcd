"""Synthetic specimens with exact ground truth. None is a real micrograph."""
