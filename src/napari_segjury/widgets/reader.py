"""The napari reader for slides, vendor formats and files with several images. Slides are read lazily."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..io.metadata import ImageEntry

MAX_OPENED_IMAGES = 12
"""The most images of one file that are opened together. napari becomes slow with dozens of layers."""


def get_reader(path: str | list[str]) -> Callable[[Any], list[Any]] | None:
    """Return `read_file` for the files that napari's built-in reader would refuse or read incompletely.

    A napari window lists readers by file suffix and calls only the one that the user selected, possibly for
    all TIFFs. Returning None would then be an error, so other files are delegated to the built-in reader.
    """
    from napari import current_viewer
    from napari_builtins.io import napari_get_reader

    if isinstance(path, str | Path) and _needs_own_reader(Path(path)):
        return read_file
    return None if current_viewer() is None else napari_get_reader(path)


def read_file(path: str) -> list[Any]:
    """Return the layer data of the first `MAX_OPENED_IMAGES` images at `path`, and warn about any others."""
    from napari.utils.notifications import show_warning

    from ..io.images import list_file_images

    entries = list_file_images(path)
    if len(entries) > MAX_OPENED_IMAGES:
        show_warning(
            f"{Path(path).name} holds {len(entries)} images, and the first {MAX_OPENED_IMAGES} were opened. "
            "Choose any other with “Open…” in segjury's Workbench."
        )
    return read_images(Path(path), entries[:MAX_OPENED_IMAGES])


def read_images(path: Path, entries: Sequence[ImageEntry]) -> list[Any]:
    """Return the layer data of the images `entries` of `path`. Only the first, on top, is visible."""
    from ..io.files import get_stem
    from ..io.images import read_image
    from ..io.slide_reader import is_slide
    from .layer_io.factory import make_image_layers

    layers = []
    for entry in reversed(entries):
        name = f"{get_stem(path)} {entry.name}".strip()
        metadata: dict[str, Any] = {"path": str(path), "image_index": entry.index if entry.name else None}
        layer_kwargs = {"visible": entry == entries[0], "metadata": metadata}
        if is_slide(path, entry.index):
            layers += _read_slide_layers(path, entry.index, name, layer_kwargs)
        else:
            image = read_image(path, image=entry.index)
            metadata["offset"] = image.offset
            layers += make_image_layers(image, name, **layer_kwargs)
    return layers


def _needs_own_reader(path: Path) -> bool:
    from .._utils.errors import InputError
    from ..io.formats import OPENSLIDE_SUFFIXES, VENDOR_SUFFIXES
    from ..io.images import list_file_images
    from ..io.slide_reader import is_slide

    # These are accepted even if unreadable, so that napari shows the reason, such as a missing extra.
    if path.suffix.lower() in (*VENDOR_SUFFIXES, *OPENSLIDE_SUFFIXES):
        return True
    with suppress(InputError):
        return is_slide(path) or len(list_file_images(path)) > 1
    return False


def _read_slide_layers(path: Path, index: int, name: str, layer_kwargs: dict[str, Any]) -> list[Any]:
    """Return lazy layer data: a Labels layer for a mask, and otherwise image layers."""
    from ..image.image import Image
    from ..io.slide_reader import open_slide
    from .layer_io.factory import make_image_layers
    from .layer_io.geometry import make_axis_kwargs

    slide = open_slide(path, index)
    levels = slide.to_dask_arrays()
    is_pyramid = len(levels) > 1
    metadata = layer_kwargs["metadata"] | {"slide": True, "offset": slide.offset}
    layer_kwargs = layer_kwargs | {"multiscale": is_pyramid, "metadata": metadata}
    if slide.is_mask:
        layer_kwargs |= {"name": name, **make_axis_kwargs(slide.spacing, "YX")}
        return [(levels if is_pyramid else levels[0], layer_kwargs, "labels")]
    layers_by_level = [
        make_image_layers(Image(level, slide.channels, slide.spacing), name, **layer_kwargs)
        for level in levels
    ]
    if not is_pyramid:
        return layers_by_level[0]
    return [
        ([data for data, _, _ in channel], *channel[0][1:]) for channel in zip(*layers_by_level, strict=True)
    ]
