"""Single channels computed from RGB: luminance, saturation and histological stains."""

from collections.abc import Callable

import numpy as np

from .._utils.jit import as_read_only, jit_kernel
from .._utils.types import Array
from .exposure import is_integer_valued

# Optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok & Johnston 2001).
_HEMATOXYLIN, _EOSIN, _DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)


def compute_luminance(rgb: Array) -> Array:
    """Return 0.299 R + 0.587 G + 0.114 B, rounded half up if ``rgb`` is integer-valued."""
    if rgb.dtype in (np.uint8, np.uint16):
        gray = np.empty(rgb.shape[:-1], rgb.dtype)
        _compute_luminance_kernel(as_read_only(rgb).reshape(-1), gray.reshape(-1))
        return gray
    with np.errstate(invalid="ignore"):
        red, green, blue = (
            rgb[..., index] * np.float64(weight) for index, weight in enumerate((299, 587, 114))
        )
        total = red + green + blue
    return np.floor((total + 500) / 1000) if is_integer_valued(np.nan_to_num(rgb)) else total / 1000


@jit_kernel
def _compute_luminance_kernel(rgb: Array, gray: Array) -> None:
    for index in range(gray.size):
        gray[index] = np.uint32(
            299 * rgb[3 * index] + 587 * rgb[3 * index + 1] + 114 * rgb[3 * index + 2] + 500
        ) // np.uint32(1000)


def compute_saturation(rgb8: Array) -> Array:
    """Return the HSV saturation of uint8 ``rgb8``, from 0 (gray) to 1."""
    red, green, blue = np.moveaxis(rgb8, -1, 0)
    maximum, minimum = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    return np.divide(maximum - minimum, np.maximum(maximum, 1), dtype=np.float32)


def _make_stain_unmixer(
    stain: tuple[float, ...], counterstain: tuple[float, ...]
) -> Callable[[Array], Array]:
    """Return the color deconvolution of ``stain`` from ``counterstain`` and an orthogonal residual."""
    stain_matrix = np.array([stain, counterstain, np.cross(stain, counterstain)])
    stain_matrix /= np.linalg.norm(stain_matrix, axis=1, keepdims=True)
    optical_densities = -np.log10(np.maximum(np.arange(256), 1) / 255)
    lookup_tables = np.outer(np.linalg.inv(stain_matrix)[:, 0], optical_densities).astype(np.float32)
    return lambda rgb8: (
        lookup_tables[0][rgb8[..., 0]] + lookup_tables[1][rgb8[..., 1]] + lookup_tables[2][rgb8[..., 2]]
    )


DERIVED_CHANNELS: dict[str, Callable[[Array], Array]] = {
    "saturation": compute_saturation,
    "haematoxylin": _make_stain_unmixer(_HEMATOXYLIN, _EOSIN),
    "eosin": _make_stain_unmixer(_EOSIN, _HEMATOXYLIN),
    "DAB": _make_stain_unmixer(_DAB, _HEMATOXYLIN),
}
"""Channels computed from uint8 RGB. Stain channels increase with the amount of stain."""
