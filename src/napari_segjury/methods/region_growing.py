"""Region growing: the background is connected to the border pixels with the modal gray value."""

import numpy as np

from .._utils.types import Mask
from ..image.components import label_components, select_components
from ..image.preprocessed_image import PreprocessedImage
from .spec import MethodSpec, Parameter


def segment_region_growing(image: PreprocessedImage, tolerance: int) -> Mask:
    """Return the foreground. ``tolerance`` is the background's maximum deviation, in 8-bit gray values."""
    gray = image.gray8
    border_values = image.select_border_values(gray)
    mode = int(np.bincount(border_values).argmax())
    is_similar = (gray >= mode - tolerance) & (gray <= mode + tolerance)
    labels, component_count = label_components(is_similar, full_connectivity=False)
    return ~select_components(
        labels, component_count, image.select_border_values(labels)[border_values == mode]
    )


REGION_GROWING_SPECS = tuple(
    MethodSpec(
        key=f"RG_{tolerance}",
        title=f"Region growing, tolerance {tolerance}",
        summary="Flood-fills the background from the image's border; all other pixels are foreground.",
        citation="Pratt 2007",
        family="region-growing",
        split_function=segment_region_growing,
        parameters=(
            Parameter(
                "tolerance",
                "How far, out of 255, the background may differ from the border's grey.",
                tolerance,
                0,
                255,
            ),
        ),
        usage_notes="For objects of any brightness on an even background. Noise needs more tolerance.",
        returns_foreground=True,
        supports_3d=True,
        seconds_per_megapixel=0.007,
    )
    for tolerance in (5, 10, 15, 20, 25, 50, 70)
)
