"""Specs of the GrabCut, Chan–Vese and Rousson–Deriche methods."""

import math
from functools import partial

from ..._utils.types import Shape
from ...image.preprocessed_image import COLOR_SPACE_TITLES, ColorSpace
from ..spec import SKIP_SURROUND_PARAMETER, MethodSpec, Parameter
from .chan_vese import segment_chan_vese, segment_rousson_deriche
from .grabcut import segment_grabcut

_SMOOTHNESS_DESCRIPTION = (
    "Higher values smooth the boundary and remove small objects; lower values keep fine detail and noise."
)
_SHARP_EDGE_USAGE_NOTES = (
    "Needs a uniform background and sharp edges; shadows, halos and transparent parts cause errors."
)


def _compute_default_border(spatial_shape: Shape) -> int:
    return min(round(math.sqrt(math.prod(spatial_shape)) / 100), min(spatial_shape) // 10)


def _compute_default_coarsening(spatial_shape: Shape) -> int:
    """Return a block size for about 200 × 200 blocks. It grows more slowly above 4 pixels, up to 8."""
    mean_size = math.sqrt(math.prod(spatial_shape))
    return min(round(min(mean_size / 200, max(4, mean_size / 480))), min(spatial_shape) // 32, 8)


def _make_iterations_parameter(default: int) -> Parameter:
    description = "The maximum number of rounds of model fitting and graph cut."
    return Parameter("iterations", description, default, 1, 100)


def _make_grabcut_spec(color_space: ColorSpace) -> MethodSpec:
    return MethodSpec(
        key=f"GC_R_{color_space}",
        title=f"GrabCut ({COLOR_SPACE_TITLES[color_space]})",
        summary="Models the background colours from the image border, and segments what differs from them "
        "along edges.",
        citation="Rother, Kolmogorov & Blake 2004",
        family="graph",
        split_function=partial(segment_grabcut, color_space=color_space),
        parameters=(
            Parameter("smoothness", _SMOOTHNESS_DESCRIPTION, 50.0, 0.1, 500.0),
            Parameter(
                "border",
                "The width of the image border that is fixed as background.",
                _compute_default_border,
                1,
                10_000,
                "px",
            ),
            _make_iterations_parameter(5),
            Parameter(
                "coarsening",
                "Fit the models on blocks of this width in pixels, then refine the boundary at full "
                "resolution. 1 disables coarsening, which is slow.",
                _compute_default_coarsening,
                1,
                16,
            ),
            SKIP_SURROUND_PARAMETER,
        ),
        usage_notes="Suits a specimen that does not touch the image border. It was designed for interactive "
        "correction and is unreliable without it, especially where objects fill the field of view.",
        input_kind="grey" if color_space == "GRAY" else "colour",
        returns_foreground=True,
        seconds_per_megapixel=0.05,
    )


_GRABCUT_COLOR_SPACES: tuple[ColorSpace, ...] = ("GRAY", "RGB", "LAB", "LAB_AB", "LAB_L", "LUV_UV", "LUV_L")

GRAPH_CUT_SPECS: tuple[MethodSpec, ...] = (
    *map(_make_grabcut_spec, _GRABCUT_COLOR_SPACES),
    MethodSpec(
        key="GC_CV",
        title="Chan–Vese graph cut",
        summary="Partitions the image into a bright and a dark region with a short, smooth boundary.",
        citation="Chan & Vese 2001; Daněk 2012",
        family="graph",
        split_function=segment_chan_vese,
        parameters=(
            Parameter("smoothness", _SMOOTHNESS_DESCRIPTION, 1.0, 0.0, 100.0),
            Parameter(
                "reach",
                "Higher values include fainter parts of the objects. At 0 the boundary lies midway between "
                "the object and background intensities.",
                0.2,
                -0.9,
                0.9,
            ),
            _make_iterations_parameter(10),
            SKIP_SURROUND_PARAMETER,
        ),
        usage_notes=f"Suits noisy objects of uniform intensity. {_SHARP_EDGE_USAGE_NOTES}",
        supports_3d=True,
        seconds_per_megapixel=0.06,
    ),
    MethodSpec(
        key="GC_RD",
        title="Rousson–Deriche graph cut",
        summary="Partitions the image into two smooth regions that differ in mean intensity or in variance.",
        citation="Rousson & Deriche 2002; Daněk 2012",
        family="graph",
        split_function=segment_rousson_deriche,
        parameters=(
            Parameter("smoothness", _SMOOTHNESS_DESCRIPTION, 2.0, 0.0, 100.0),
            _make_iterations_parameter(10),
            SKIP_SURROUND_PARAMETER,
        ),
        usage_notes=f"Suits a textured specimen on a plain background (SEM). {_SHARP_EDGE_USAGE_NOTES}",
        supports_3d=True,
        seconds_per_megapixel=0.07,
    ),
)
