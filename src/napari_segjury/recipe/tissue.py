"""The tissue preset: stained tissue on a brightfield slide, without glass, pen marks or padding."""

import math
from collections.abc import Iterator
from typing import Literal, Self

import cv2
import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..image.components import label_components, select_components
from ..image.exposure import compute_robust_range
from ..image.image import RGB, Image, make_channel_names
from ..image.label_image import LabelImage
from ..image.preprocessed_image import PreprocessedImage
from ..methods.postprocessing import fill_holes, remove_small_objects
from ..methods.step import FeatureCache, IntensityDependence, Step, TileSampler
from ..options import Task
from .image_statistics import sample_pixels

MAX_TISSUE_PIXELS = 4_000_000
"""Larger images are downsampled to this pixel count."""

_LENGTH_UNITS_PER_IMAGE = 700  # lengths are multiples of this unit, so they scale with the image
_MIN_STAIN_DENSITY = 0.013  # optical density between the most and the least absorbed colour
_MIN_STAIN_FRACTION = 0.16  # of the total density; shadows and cover-slip edges are greyer
_MIN_BRIGHTFIELD_FRACTION = 0.3  # of the maximum, for the median of the darkest channel
_MIN_GLASS_DENSITY = -0.01  # the density of glass where the light is strongest; white padding is lower still


class TissuePreset(Step):
    """Detects tissue by its stain. It has no settings and needs no ground truth."""

    kind: Literal["tissue"] = "tissue"

    @property
    def task(self) -> Task:
        return "binary"

    @property
    def display_name(self) -> str:
        return "The tissue preset"

    @property
    def max_pixel_count(self) -> int:
        return MAX_TISSUE_PIXELS

    @property
    def intensity_dependence(self) -> IntensityDependence:
        return "none"

    def rescale(self, factor: float) -> Self:
        return self

    def plan_tiling(self, samples: TileSampler) -> None:
        return None

    def describe(self) -> str:
        return "Stained tissue, without glass, pen marks or padding"

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        if not image.is_rgb and not _is_brightfield_rgb(image):
            raise InputError(
                f"The tissue preset needs a brightfield colour image, and {image.name or 'this'} is not one. "
                "Make a recipe with a study instead."
            )
        colors = PreprocessedImage(image.pixels, is_color=True)
        max_value = compute_robust_range(colors.select_valid_values(image.pixels))[1]
        # Non-finite pixels get the border's color: as black they would be taken for ink.
        colors = PreprocessedImage(image.pixels, is_color=True, value_range=(0.0, max_value or 1.0))
        planes = colors.rgb8.reshape(-1, *image.shape[-3:])
        mask = np.stack([_segment_downsampled(plane) for plane in planes]).reshape(image.spatial_shape)
        valid_mask = colors.valid_mask
        return LabelImage.from_image(mask if valid_mask is None else mask & valid_mask, "binary", image)


def _is_brightfield_rgb(image: Image) -> bool:
    """Return whether ``image`` has three channels that hold RGB, as converters store brightfield slides."""
    if tuple(name.lower() for name in image.channels) in (RGB, ("r", "g", "b")):
        return True
    if image.channels != make_channel_names(3):
        return False
    pixels = sample_pixels(image)[0]
    pixels = pixels[pixels.any(axis=1)]  # without black padding
    # Fluorescence is dark in most pixels, or in at least one channel.
    return bool(len(pixels)) and np.median(pixels, axis=0).min() > _MIN_BRIGHTFIELD_FRACTION * pixels.max()


def _segment_downsampled(rgb: Array) -> Mask:
    height, width = rgb.shape[:2]
    scale = math.sqrt(MAX_TISSUE_PIXELS / (height * width))
    if scale >= 1:
        return _segment_tissue(rgb)
    size = max(1, int(width * scale)), max(1, int(height * scale))
    mask = _segment_tissue(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA))
    return cv2.resize(mask.view(np.uint8) * np.uint8(255), (width, height)) > 127


def _segment_tissue(rgb: Array) -> Mask:
    length_unit = max(1.0, math.sqrt(rgb.shape[0] * rgb.shape[1]) / _LENGTH_UNITS_PER_IMAGE)
    glass_color = _estimate_glass_color(rgb)
    density = _compute_optical_density(rgb, glass_color, 0.7 * length_unit)
    max_density, min_density = np.maximum.reduce(density), np.minimum.reduce(density)
    stained = max_density - np.maximum(min_density, _MIN_GLASS_DENSITY) > np.maximum(
        _MIN_STAIN_DENSITY, _MIN_STAIN_FRACTION * max_density
    )
    ink = _detect_ink(rgb, glass_color, stained, length_unit)
    tissue = _apply_morphology(stained & ~ink, cv2.MORPH_CLOSE, 2 * length_unit)
    tissue = fill_holes(tissue, 600 * length_unit**2) & ~ink  # fat cells and small vessels
    return remove_small_objects(tissue, 40 * length_unit**2)


def _estimate_glass_color(rgb: Array) -> Array:
    """Return the color of empty glass: the median of the brightest uniform, nearly gray pixels."""
    pixels = rgb[::3, ::3].reshape(-1, 3).astype(np.int16)
    red, green, blue = pixels.T
    min_channel = pixels.min(axis=1)
    is_clear = (
        (min_channel >= 150)
        & (pixels.max(axis=1) - min_channel <= 30)
        & _find_uniform_pixels(rgb)[::3, ::3].ravel()
    )
    unstained = is_clear & (np.minimum(red, blue) - green <= 4) & (blue - red <= 10)  # neither pink nor blue
    # Scanners pad with pure white, which is glass only if there is no other.
    for candidates in (unstained & (min_channel < 254), is_clear):
        if candidates.mean() > 0.01:
            return np.median(
                pixels[candidates & (min_channel >= np.percentile(min_channel[candidates], 95) - 6)], axis=0
            )
    return np.full(3, 245.0)


def _find_uniform_pixels(rgb: Array) -> Mask:
    green = cv2.blur(np.ascontiguousarray(rgb[..., 1]), (3, 3))
    return cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)) <= 8


def _compute_optical_density(rgb: Array, glass_color: Array, sigma: float) -> list[Array]:
    """Return the optical density in red, green and blue."""
    blurred = cv2.split(cv2.GaussianBlur(rgb, (0, 0), sigma))
    lookup_tables = np.log10(glass_color[:, None] / np.maximum(np.arange(256), 4)).astype(np.float32)
    return [cv2.LUT(channel, table) for channel, table in zip(blurred, lookup_tables, strict=True)]


def _detect_ink(rgb: Array, glass_color: Array, stained: Mask, length_unit: float) -> Mask:
    """Return pen marks and black padding: regions of a color that no stain has, with pale edges."""
    density = _compute_optical_density(rgb, glass_color, 1.5 * length_unit)
    textured = _find_textured_pixels(
        np.add.reduce(_compute_optical_density(rgb, glass_color, 0.3 * length_unit)), length_unit
    )
    ink = _detect_faint_red_ink(density, textured, stained, length_unit)
    for certain, probable in _iter_ink_masks(density, textured):
        seeds = _apply_morphology(certain, cv2.MORPH_OPEN, 1.5 * length_unit)
        if not seeds.any() or _is_stain(probable & stained, certain & textured, stained):
            continue
        is_near_seed = cv2.distanceTransform((~seeds).view(np.uint8), cv2.DIST_L2, 3) < 40 * length_unit
        labels, component_count = label_components(
            seeds | _apply_morphology(probable & is_near_seed, cv2.MORPH_OPEN, 1.5 * length_unit)
        )
        ink |= select_components(labels, component_count, labels[seeds])
    return _apply_morphology(ink, cv2.MORPH_DILATE, 2 * length_unit)


def _detect_faint_red_ink(density: list[Array], textured: Mask, stained: Mask, length_unit: float) -> Mask:
    """Return patches that are purer red than eosin, smoother than blood and larger than its cells."""
    red, green, blue = density
    is_red = (green > 0.03) & (blue > 0.66 * green) & (blue < green) & (red < 0.28 * green)
    patches = _apply_morphology(is_red, cv2.MORPH_OPEN, 1.5 * length_unit)
    if not patches.any() or _is_stain(patches & stained, patches & textured, stained):
        return np.zeros(stained.shape, bool)
    labels, component_count = label_components(patches)
    areas, smooth_areas = (
        np.bincount(labels[selection], minlength=component_count + 1)
        for selection in (patches, patches & ~textured)
    )
    return select_components(
        labels, component_count, np.flatnonzero(smooth_areas > np.maximum(0.3 * areas, 150 * length_unit**2))
    )


def _is_stain(patches: Mask, textured: Mask, stained: Mask) -> bool:
    """Return whether ``patches`` are too textured, or too large and wide, for ink, like trichrome's blue."""
    stained_area = np.count_nonzero(stained)
    if np.count_nonzero(textured & stained) > 0.25 * stained_area:
        return True
    if np.count_nonzero(patches) <= 0.6 * stained_area:
        return False
    max_radius = cv2.distanceTransform(
        fill_holes(patches, patches.size / 1000).view(np.uint8), cv2.DIST_L2, 3
    ).max()
    return bool(max_radius > 0.06 * math.sqrt(patches.size))


def _find_textured_pixels(density: Array, length_unit: float) -> Mask:
    """Return the pixels with fine texture: closing and opening agree on a pen mark's edge, not on cells."""
    footprint = np.ones((2 * round(length_unit) + 1,) * 2, np.uint8)
    closed, opened = (
        cv2.morphologyEx(density, operation, footprint) for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN)
    )
    return cv2.blur(closed - opened - 0.05 * density, (round(5 * length_unit),) * 2) > 0


def _iter_ink_masks(density: list[Array], textured: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Yield the certain and the probable pixels of each ink: black, then green or blue, then red."""
    red, green, blue = density
    min_density, max_density = np.minimum.reduce(density), np.maximum.reduce(density)
    is_gray = min_density > 0.55 * max_density
    yield (min_density > 1.0) | (is_gray & (min_density > 0.45) & ~textured), is_gray & (min_density > 0.33)
    yield (
        red > np.maximum(1.3 * green + 0.08, 0.25),
        (red > np.maximum(1.05 * green, 0.04)) | (red > np.maximum(0.85 * green, 0.4)),
    )
    is_red = (blue > 0.62 * green) & (red < 0.4 * green)
    yield (
        is_red & ((green > 0.75) & (red < 0.2 * green) | (green > 0.45) & (red < 0.12 * green) & ~textured),
        is_red & (green > 0.04),
    )


def _apply_morphology(mask: Mask, operation: int, radius: float) -> Mask:
    footprint = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius) + 1,) * 2)
    return cv2.morphologyEx(mask.view(np.uint8), operation, footprint).view(bool)
