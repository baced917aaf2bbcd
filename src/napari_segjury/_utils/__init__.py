"""Shared utilities: errors, base models, compiled kernels, concurrency and atomic writes."""
