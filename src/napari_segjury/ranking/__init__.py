"""Rank aggregation over metrics and images, with confidence intervals and significance tests."""
