"""Access to the docks' data from napari's console. Exported scripts call these functions."""

from typing import Any

from napari.components import ViewerModel

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..image.image import Image
from .session import Session


def current_inputs(viewer: ViewerModel) -> tuple[Image | None, Any, Mask | None]:
    """Return the image, ground truth and annotated region of the docks of `viewer`, on the working grid.

    The ground truth is None if there is none, and a list if there are several annotators.
    """
    store = Session.from_viewer(viewer).store
    if store.source is None:
        raise InputError("No image is selected. Open Plugins ▸ segjury ▸ Workbench and choose one.")
    image = store.source.image if store.source.read_image else None
    if store.reference is None:
        return image, None, None
    annotations = [annotation.to_array() for annotation in store.reference.ground_truth.annotations]
    return image, annotations if len(annotations) > 1 else annotations[0], store.reference.region


def current_masks(viewer: ViewerModel) -> dict[str, Array]:
    """Return the labels of all results and candidate layers by name, best first."""
    return {
        result.name: result.mask_or_labels.copy()
        for result in Session.from_viewer(viewer).store.sorted_results
        if result.packed_mask
    }
