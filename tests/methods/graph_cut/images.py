"""Small test images with a known ground truth."""

import numpy as np


def make_disc_mask(shape, radius):
    y, x = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(y - shape[0] / 2, x - shape[1] / 2) < radius


def render_mask(mask, foreground, background, noise, seed=0):
    """Return a uint8 image with one gray level or color per class, and Gaussian noise of σ ``noise``."""
    noiseless = np.where(mask[..., None] if np.ndim(foreground) else mask, foreground, background)
    noisy = noiseless + noise * np.random.default_rng(seed).normal(size=noiseless.shape)
    return np.clip(np.rint(noisy), 0, 255).astype(np.uint8)
