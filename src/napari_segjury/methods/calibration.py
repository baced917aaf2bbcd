"""Fixing the values that a method estimates, so that all images, or all tiles of a slide, share them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .._utils.errors import InputError, MethodFailed
from .._utils.types import Array
from ..image.image import Image
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import (
    THUMBNAIL_RADIUS,
    Preprocessing,
    compute_channel_ranges,
    estimate_background,
    preprocess_image,
)
from .clustering.kmeans import KMEANS_COLOR_SPACES, ClusterCenters, cluster_pixels
from .polarity import BinarySplitResult
from .postprocessing import LIGHT_CLEANUP_HALO
from .segmenter import MethodConfig, compute_binary_split
from .step import TileSampler, TilingPlan

_MAX_POOLED_PIXELS = 16_000_000

_SAMPLE_SIZE = 256
_MAX_FILTER_RADIUS = 512


def can_calibrate(config: MethodConfig) -> bool:
    return config.spec.threshold_function is not None or config.method in KMEANS_COLOR_SPACES


def calibrate_config[Config: MethodConfig](config: Config, images: Sequence[Image]) -> Config:
    """Return settings under which a pixel's class depends only on its neighborhood.

    A threshold becomes the median of the thresholds of ``images``, and k-means is fitted to their pooled
    pixels. For a single image, the calibrated settings give the same mask as ``config``.
    """
    if not can_calibrate(config):
        raise InputError(f"{config.method} cannot be frozen: only thresholds and k-means can.")
    config = config.resolve_defaults(images[0].spatial_shape)
    preprocessing = calibrate_preprocessing(config.preprocessing, images)
    preprocessed_images = [preprocess_image(image, preprocessing) for image in images]
    splits = _compute_successful_splits(preprocessed_images, config)
    polarity = config.foreground
    if polarity == "auto":
        bright_fraction = np.mean([split.auto_polarity == "bright" for split in splits])
        polarity = "bright" if bright_fraction >= 0.5 else "dark"
    config = config.replace(preprocessing=preprocessing, foreground=polarity)
    if config.spec.threshold_function:
        threshold = float(np.median([split.threshold for split in splits if split.threshold is not None]))
        return config.replace(method="FIXED", parameters={"level": threshold})
    return config if config.cluster_centers else _calibrate_cluster_centers(config, preprocessed_images)


def calibrate_preprocessing(preprocessing: Preprocessing, images: Sequence[Image]) -> Preprocessing:
    """Return ``preprocessing`` with its channel ranges and its background level fixed on ``images``."""
    if not preprocessing.channel_ranges:
        ranges = [compute_channel_ranges(image, preprocessing.channel) for image in images]
        if ranges[0]:
            limits = np.array(ranges)
            union = np.stack([limits[..., 0].min(0), limits[..., 1].max(0)], -1)
            preprocessing = preprocessing.replace(channel_ranges=union.tolist())
    if preprocessing.flatten and not preprocessing.background_level:
        unfiltered = preprocessing.replace(flatten=False, smooth=0)
        means = [
            _compute_mean_background(preprocess_image(image, unfiltered), preprocessing.flatten)
            for image in images
        ]
        median = np.median(np.broadcast_arrays(*means), axis=0)
        preprocessing = preprocessing.replace(background_level=median.tolist())
    return preprocessing


def _compute_mean_background(image: PreprocessedImage, radius: float) -> Array:
    means = [
        estimate_background(plane.fill_invalid_pixels(), radius).mean(axis=(0, 1), dtype=np.float64)
        for plane in image.split_planes()
    ]
    return np.atleast_1d(np.mean(means, axis=0))


def _compute_successful_splits(
    images: Sequence[PreprocessedImage], config: MethodConfig
) -> list[BinarySplitResult]:
    """Return the splits of those ``images`` on which the method succeeds. Raise if it fails on all."""
    splits = []
    for image in images:
        with suppress(MethodFailed):
            splits.append(compute_binary_split(image, config))
    return splits or [compute_binary_split(images[0], config)]


def _calibrate_cluster_centers[Config: MethodConfig](
    config: Config, images: Sequence[PreprocessedImage]
) -> Config:
    color_space, preprocessing = KMEANS_COLOR_SPACES[config.method], config.preprocessing
    pooled = images[0] if len(images) == 1 else _pool_pixels(images, preprocessing)
    centers, labels = cluster_pixels(pooled, color_space, int(config.parameters["clusters"]))
    valid_labels = pooled.select_valid_values(labels)
    bright_pixels = pooled.select_valid_values(compute_binary_split(pooled, config).bright_mask)
    cluster_sizes = np.bincount(valid_labels, minlength=len(centers))
    is_bright = 2 * np.bincount(valid_labels, bright_pixels, len(centers)) > cluster_sizes
    if is_bright.all() or not is_bright.any():
        raise MethodFailed("The clusters do not fall into two classes.")
    cluster_centers = ClusterCenters.from_fields(
        space=color_space, dark=centers[~is_bright].tolist(), bright=centers[is_bright].tolist()
    )
    if pooled.pixels.dtype != np.uint8:
        preprocessing = preprocessing.replace(value_range=pooled.value_range)
    return config.replace(cluster_centers=cluster_centers, preprocessing=preprocessing)


def _pool_pixels(images: Sequence[PreprocessedImage], preprocessing: Preprocessing) -> PreprocessedImage:
    """Return a square image of pixels sampled from ``images``, whose border samples their borders."""
    is_color = any(image.is_color for image in images)

    def concatenate_pixels(parts: list[Array]) -> Array:
        return np.concatenate(
            [np.repeat(part[:, None], 3, 1) if is_color and part.ndim == 1 else part for part in parts]
        )

    def sample_evenly(pixels: Array, count: int) -> Array:
        return pixels[np.linspace(0, len(pixels) - 1, count).astype(int)]

    stride = 1 + sum(np.prod(image.spatial_shape) for image in images) // _MAX_POOLED_PIXELS
    pixels = concatenate_pixels([image.select_valid_values(image.pixels)[::stride] for image in images])
    border_pixels = concatenate_pixels([image.select_border_values(image.pixels) for image in images])
    size = max(3, int(np.sqrt(len(pixels))))
    square = sample_evenly(pixels, size * size).reshape(size, size, *pixels.shape[1:])
    border_indices = PreprocessedImage(square, is_color=is_color).border_indices
    square[border_indices] = sample_evenly(border_pixels, border_indices[0].size)
    value_range = None if square.dtype == np.uint8 else preprocessing.value_range
    return PreprocessedImage(square, is_color=is_color, value_range=value_range)


def plan_method_tiling(config: MethodConfig, samples: TileSampler) -> TilingPlan | None:
    """Fix the value ranges, the threshold or cluster centers, and the polarity of a built-in method.

    Returns None if the method or its preprocessing is not local even then.
    """
    if not can_calibrate(config) or not _is_local(config.preprocessing):
        return None
    config, plan = _plan_geometry(config, samples, 0)
    calibrated = _calibrate_on_samples(config, plan, samples)
    if config.foreground == "auto":
        bright_plan = replace(plan, step=calibrated.replace(foreground="bright", cleanup="none"))
        is_background = samples.compute_border_fraction(bright_plan) > 0.5
        calibrated = calibrated.replace(foreground="dark" if is_background else "bright")
    return replace(plan, step=calibrated)


def plan_plugin_tiling(config: MethodConfig, samples: TileSampler) -> TilingPlan:
    """Plan the tiles of a plugin method, or raise `InputError` if their labels could be wrong."""
    spec = config.spec
    if spec.halo is None:
        raise InputError(
            f"{spec.key} needs the whole image, and the slide has more than {samples.max_pixel_count:,} "
            "pixels at the recipe's resolution. If the method can run on tiles, register it with halo=."
        )
    is_global_cleanup = config.cleanup == "specimen" and spec.output_task != "binary"
    if config.foreground != "auto" or is_global_cleanup or not _is_local(config.preprocessing):
        raise InputError(
            f"{spec.key} cannot run on tiles with these settings. Make a recipe without polarity, scratch "
            "removal, wide background flattening or the specimen clean-up."
        )
    config, plan = _plan_geometry(config, samples, spec.halo)
    if config.preprocessing == Preprocessing():
        return plan
    mosaic = _build_mosaic(samples.read_windows(*_choose_sample_windows(config, samples)))
    preprocessing = calibrate_preprocessing(config.preprocessing, [mosaic])
    return replace(plan, step=config.replace(preprocessing=preprocessing))


def _plan_geometry(
    config: MethodConfig, samples: TileSampler, method_halo: int
) -> tuple[MethodConfig, TilingPlan]:
    """Return the settings for one tile, and their plan before calibration."""
    preprocessing, alignment = config.preprocessing, 1
    if preprocessing.flatten > THUMBNAIL_RADIUS:
        # The background is estimated on a thumbnail, whose pixels must cover the same cells in every tile.
        alignment = round(preprocessing.flatten / THUMBNAIL_RADIUS)
        preprocessing = preprocessing.replace(flatten=float(alignment * THUMBNAIL_RADIUS))
    cleanup_halo = math.ceil(LIGHT_CLEANUP_HALO * max(config.cleanup_scale, 1) ** 2)
    radius = _compute_filter_radius(preprocessing) + method_halo + cleanup_halo
    is_specimen = config.cleanup == "specimen"
    config = config.replace(preprocessing=preprocessing, cleanup="none" if is_specimen else config.cleanup)
    return config, TilingPlan(
        config,
        tile_size=alignment * (samples.tile_size // alignment),
        halo=alignment * math.ceil(radius / alignment),
        alignment=alignment,
        needs_specimen_cleanup=is_specimen,
    )


def _is_local(preprocessing: Preprocessing) -> bool:
    return not preprocessing.descratch and _compute_filter_radius(preprocessing) <= _MAX_FILTER_RADIUS


def _compute_filter_radius(preprocessing: Preprocessing) -> int:
    return math.ceil(1.4 * preprocessing.flatten + 4 * preprocessing.smooth)


def _choose_sample_windows(config: MethodConfig, samples: TileSampler) -> tuple[int, int]:
    """Return the size and the number of the windows to calibrate on."""
    radius = _compute_filter_radius(config.preprocessing)
    size = _SAMPLE_SIZE * max(1, math.ceil(2 * radius / _SAMPLE_SIZE))
    return size, max(2, samples.max_pixel_count // size**2)


def _calibrate_on_samples(config: MethodConfig, plan: TilingPlan, samples: TileSampler) -> MethodConfig:
    size, count = _choose_sample_windows(config, samples)
    mosaic = _build_mosaic(samples.read_windows(size, count))
    if not _compute_filter_radius(config.preprocessing):
        return calibrate_config(config, [mosaic])
    # Filters would cross the mosaic's seams, so each window is filtered with its own halo.
    preprocessing = calibrate_preprocessing(config.preprocessing, [mosaic])
    mosaic = _build_mosaic(samples.preprocess_windows(size, count, preprocessing, plan))
    unfiltered = config.replace(preprocessing=Preprocessing(value_range=preprocessing.value_range))
    calibrated = calibrate_config(unfiltered, [mosaic])
    return calibrated.replace(
        preprocessing=preprocessing.replace(value_range=calibrated.preprocessing.value_range)
    )


def _build_mosaic(windows: list[Image]) -> Image:
    return replace(windows[0], pixels=np.concatenate([window.pixels for window in windows]))
