"""Specs and segmentation functions of mean shift, Felzenszwalb's method and the normalized cuts."""

from functools import partial

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.types import Array, Mask
from ...image.preprocessed_image import COLOR_SPACE_TITLES, ColorSpace, PreprocessedImage
from ..spec import SKIP_SURROUND_PARAMETER, MethodSpec, Parameter
from .felzenszwalb import label_felzenszwalb_regions
from .mean_shift import label_mean_shift_regions
from .normalized_cut import (
    MAX_EIGENVECTORS,
    BlockDownsampler,
    label_normalized_cut_segments,
    label_segment_components,
)
from .region_classification import select_foreground_regions

_MIN_CHROMA_RANGE = 0.5  # a* and b* of achromatic pixels vary by less


def segment_mean_shift(
    image: PreprocessedImage, *, spatial_radius: float, range_radius: float, min_size: int
) -> Mask:
    labels = label_mean_shift_regions(
        _convert_to_luv(image), spatial_radius=spatial_radius, range_radius=range_radius, min_size=min_size
    )
    return select_foreground_regions(image, labels)


def segment_felzenszwalb(image: PreprocessedImage, *, scale: float, sigma: float, min_size: int) -> Mask:
    labels = label_felzenszwalb_regions(image.channels8, scale=scale, sigma=sigma, min_size=min_size)
    return select_foreground_regions(image, labels)


def segment_normalized_cut(
    color_space: ColorSpace,
    image: PreprocessedImage,
    *,
    segments: int,
    edge_tolerance: float,
    working_size: int,
) -> Mask:
    """Return the foreground, computed on about ``working_size``² pixels (0 for full resolution)."""

    def compute_mask(working_image: PreprocessedImage) -> Mask:
        values = working_image.to_color_space(color_space)
        if color_space == "LAB_AB" and np.ptp(values, axis=(0, 1)).max() < _MIN_CHROMA_RANGE:
            raise MethodFailed("The image has only one hue, and this variant ignores brightness.")
        return select_foreground_regions(
            working_image,
            label_segment_components(label_normalized_cut_segments(values, segments, edge_tolerance)),
        )

    factor = round(np.sqrt(np.prod(image.spatial_shape)) / working_size) if working_size else 1
    if factor <= 1:
        return compute_mask(image)
    downsampler = image.get_or_compute(("downsampler", factor), lambda: BlockDownsampler(image, factor))
    return downsampler.upsample_mask(compute_mask(downsampler.downsampled_image), color_space)


def _convert_to_luv(image: PreprocessedImage) -> Array:
    if image.is_color:
        return image.to_color_space("LUV")
    lightness = PreprocessedImage(np.arange(256, dtype=np.uint8)[None]).to_color_space("LUV_L").ravel()
    return lightness[image.gray8][..., None]


_MIN_SIZE_PARAMETER = Parameter(
    "min_size",
    "Smaller regions are merged with a neighbour. Keep it below the area of the smallest object.",
    20,
    1,
    1_000_000,
    "px²",
)

_MEAN_SHIFT_SPEC = MethodSpec(
    key="MS",
    title="Mean shift",
    summary="Smooths noise and texture while preserving edges, groups pixels into regions of uniform "
    "colour, and keeps the regions that differ from the background.",
    citation="Comaniciu & Meer 2002",
    family="clustering",
    split_function=segment_mean_shift,
    parameters=(
        Parameter(
            "spatial_radius",
            "The spatial radius of the smoothing window. Larger values smooth coarser texture, and are "
            "slower.",
            7.0,
            1.0,
            50.0,
            "px",
        ),
        Parameter(
            "range_radius",
            "The colour radius of the smoothing window, where black to white is 100. Decrease it for "
            "faint objects; increase it for noisy images.",
            5.0,
            0.5,
            100.0,
        ),
        _MIN_SIZE_PARAMETER,
        SKIP_SURROUND_PARAMETER,
    ),
    usage_notes="A good first choice: the best method on average in Beneš & Zitová (2015). It tolerates "
    "blurred edges, pale tissue and uneven illumination.",
    returns_foreground=True,
    seconds_per_megapixel=0.25,
)

_FELZENSZWALB_SPEC = MethodSpec(
    key="GC_FH",
    title="Felzenszwalb regions",
    summary="Merges regions until the difference between them exceeds their internal variation, and keeps "
    "the regions that differ from the background.",
    citation="Felzenszwalb & Huttenlocher 2004",
    family="graph",
    split_function=segment_felzenszwalb,
    parameters=(
        Parameter(
            "scale",
            "Higher values give larger regions, separated only by stronger edges. Decrease it for faint "
            "objects.",
            30.0,
            1.0,
            10_000.0,
        ),
        Parameter("sigma", "σ of the Gaussian smoothing, or 0 for none.", 0.8, 0.0, 20.0, "px"),
        _MIN_SIZE_PARAMETER,
        SKIP_SURROUND_PARAMETER,
    ),
    usage_notes="Nearly as accurate as mean shift, and faster. Suits a fairly uniform background, even where "
    "the specimen has low contrast.",
    returns_foreground=True,
    seconds_per_megapixel=0.1,
)

_NORMALIZED_CUT_PARAMETERS = (
    Parameter(
        "segments",
        "The number of segments, which are then classified as foreground or background.",
        12,
        2,
        MAX_EIGENVECTORS,
    ),
    Parameter(
        "edge_tolerance",
        "The edge strength that separates two pixels, as a fraction of the image's strongest edge.",
        0.15,
        0.01,
        1.0,
    ),
    Parameter(
        "working_size",
        "Segment a copy downsampled to about this many pixels per axis, then refine the boundary at "
        "full resolution. 0 disables downsampling, which is slow.",
        144,
        0,
        4096,
    ),
    SKIP_SURROUND_PARAMETER,
)
_NORMALIZED_CUT_USAGE_NOTES = (
    "Suits one or a few specimens with weak boundaries, shadows or halos, but not many small objects."
)


def _make_normalized_cut_spec(color_space: ColorSpace) -> MethodSpec:
    return MethodSpec(
        key=f"MNC_{color_space}",
        title=f"Normalised cut ({COLOR_SPACE_TITLES[color_space]})",
        summary="Partitions the image into a few large segments along its strongest contours at several "
        "scales, and keeps the segments that differ from the background.",
        citation="Cour, Bénézit & Shi 2005",
        family="graph",
        split_function=partial(segment_normalized_cut, color_space),
        parameters=_NORMALIZED_CUT_PARAMETERS,
        usage_notes=_NORMALIZED_CUT_USAGE_NOTES
        + (" It ignores brightness, so the specimen must differ in hue." if color_space == "LAB_AB" else ""),
        input_kind="any" if color_space == "GRAY" else "colour",
        returns_foreground=True,
        seconds_per_megapixel=0.035,
    )


_NORMALIZED_CUT_COLOR_SPACES: tuple[ColorSpace, ...] = ("GRAY", "RGB", "LAB_AB", "LUV_L")

REGION_METHOD_SPECS: tuple[MethodSpec, ...] = (
    _MEAN_SHIFT_SPEC,
    _FELZENSZWALB_SPEC,
    *map(_make_normalized_cut_spec, _NORMALIZED_CUT_COLOR_SPACES),
)
