"""The samples in napari's File menu: synthetic images with their exact ground truth."""

from functools import partial

from napari.types import FullLayerData

from .._utils.types import Array
from ..image.image import Image
from .layer_io.factory import make_ground_truth_layer, make_image_layers
from .layer_io.geometry import make_axis_kwargs


def make_sample_layers(image: Image, ground_truth: Array) -> list[FullLayerData]:
    name = image.name or "image"
    # The ground truth is hidden so that it covers neither the image nor the results.
    spacing_kwargs = make_axis_kwargs(image.spacing, image.axes)
    return [
        *make_image_layers(image, name),
        make_ground_truth_layer(ground_truth, f"{name} ground truth", visible=False, **spacing_kwargs),
    ]


def _load_sample(key: str) -> list[FullLayerData]:
    from ..samples.synthetic import make_sample

    return make_sample_layers(*make_sample(key))


load_sem_sample = partial(_load_sample, "sem")
load_uv_sample = partial(_load_sample, "uv")
load_vis_sample = partial(_load_sample, "vis")
load_tissue_sample = partial(_load_sample, "tissue")
load_nuclei_sample = partial(_load_sample, "nuclei")
