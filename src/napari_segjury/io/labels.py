"""Reading and writing masks in every supported format."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.atomic_write import atomic_write
from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Shape, Spacing
from ..image.image import Image, apply_exif_orientation
from ..image.label_decoding import (
    apply_label_options,
    decode_labels,
    decode_palette,
    is_fallback_background,
    wrap_exact_labels,
)
from ..image.label_image import (
    LabelImage,
    fit_labels_to_image,
    get_axes,
    get_upright_shape,
    infer_spatial_shape,
)
from ..options import LabelOptions
from .files import list_files, logger, translate_read_errors
from .formats import (
    MASK_FORMATS,
    PNG_CLASS_TABLE_KEY,
    RASTER_SUFFIXES,
    SOFTWARE_TAG,
    TIFF_CLASS_TABLE_TAG,
    detect_raster_format,
    is_annotation_file,
    is_zarr,
    read_magic_bytes,
)
from .images import read_pixels
from .metadata import ImageHeader
from .polygons import AnnotationSet

MASK_SUFFIXES = (*MASK_FORMATS.values(), ".tiff")
_TIFF_STRIP_BYTES = 2**22


def read_labels(
    path: str | PathLike[str], *, like: Any = None, image: int | str | None = None, **options: Any
) -> Array:
    """Read a mask or a ground truth as integer labels, with 0 for the background.

    Labels keep their stored values. Blended edges and compression noise are mapped to the nearest dominant
    value, each colour of a colour-coded mask is a class, and in a palette image the index is the label. Any
    conversion of the values is logged as a warning. The array carries the class names and the time axis of
    the file, which `compare`, `fuse`, `study` and `write_mask` use.

    Parameters
    ----------
    path
        A TIFF, PNG, JPEG, BMP or OME-Zarr mask; a directory with one such file per object; QuPath GeoJSON,
        also as ``.gz`` or ``.zip``; an ImageJ ``.roi`` or ROI set (``.zip``); or a BSDS ``.mat`` file.
    like
        The image, or its shape. Polygons are rasterized at this shape, and a raster mask must match it. The
        labels take the axes of an `Image`, and are rotated if they fit only its EXIF orientation.
    image
        For a raster file with several masks: the index or name of one, as in `read_image`.
    kind : {"binary", "instances", "classes", "regions", "probability"}, optional
        What the values represent. With "instances" and "regions" every stored value is kept.
    background : int or str, optional
        The value or colour of the background, if that is not 0 or black.
    cutoff : float, optional
        For a probability map: values greater than or equal to this are foreground.
    target : int, str or a sequence of them, optional
        The value, colour or class that is foreground. All other pixels are background. "Nucleus" selects the
        nuclei of QuPath's cells.
    ignore : int, str or a sequence of them, optional
        The value, colour or class of areas to exclude. They are 0 in the result; `read_truth` also returns
        the region to score.
    region_class : str or a sequence of them, optional
        The class of the polygons that enclose the annotated region.
    fit : {"crop", "resize"}, optional
        How to adapt a mask whose shape differs from that of ``like``.

    Raises
    ------
    ValueError
        If the file cannot be read or its values are ambiguous. The message names the option to set.
    """
    label_image = read_truth(path, like=like, image=image, **options)
    for note in label_image.notes:
        logger.warning(note)
    return label_image.to_array()


def read_truth(
    path: str | PathLike[str], *, like: Any = None, image: int | str | None = None, **options: Any
) -> LabelImage:
    """Like `read_labels`, but return the labels with their kind, region, class names, axes and notes."""
    label_images = read_label_images(path, like=like, image=image, **options)
    if len(label_images) == 1:
        return label_images[0]
    return label_images[0].append_notes(
        f"{Path(path).name} holds {len(label_images)} segmentations; the first was read."
    )


def read_label_images(
    path: str | PathLike[str], *, like: Any = None, image: int | str | None = None, **options: Any
) -> list[LabelImage]:
    """Like `read_truth`, but return one `LabelImage` per annotator in the file."""
    path, label_options = Path(path), LabelOptions.from_fields(**options)
    if is_annotation_file(path) and not path.is_dir():
        label_images = [_rasterize_annotations(read_annotations(path), like, label_options)]
    else:
        shape = None if like is None else infer_spatial_shape(like)
        label_images = [
            apply_label_options(label_image, label_options, path.name)
            for label_image in _read_raster_labels(path, label_options, shape, image)
        ]
    if like is None:
        return label_images
    return [
        fit_labels_to_image(label_image, like, label_options.fit, path.name) for label_image in label_images
    ]


def resolve_shared_background(options: Mapping[str, Any], masks: Iterable[Any]) -> dict[str, Any]:
    """Return the `read_labels` ``options`` for ``masks`` (paths or arrays) that are compared with each other.

    ``background`` becomes ``fallback_background`` if `is_fallback_background` holds.
    """
    background = options.get("background")
    if is_fallback_background(background, _iter_stored_labels(masks)):
        return {**options, "background": None, "fallback_background": background}
    return dict(options)


def _iter_stored_labels(masks: Iterable[Any]) -> Iterator[Array]:
    for mask in masks:
        with suppress(ValueError):  # reported when the mask is read for its own sake
            if isinstance(mask, str | PathLike):
                yield read_truth(mask, kind="regions").labels
            elif (labels := np.asarray(mask)).dtype.kind in "uif":
                yield labels


def read_annotations(path: str | PathLike[str]) -> AnnotationSet:
    """Read QuPath GeoJSON, an ImageJ ROI or an ImageJ ROI set, detected from the content of ``path``."""
    from .geojson import read_geojson

    path = Path(path)
    with translate_read_errors(path):
        if not _holds_imagej_rois(path):
            return read_geojson(path)
        from .imagej import read_rois

        return read_rois(path)


def _holds_imagej_rois(path: Path) -> bool:
    from .geojson import list_geojson_entries

    magic_bytes = read_magic_bytes(path)
    if not magic_bytes.startswith(b"PK"):
        return magic_bytes == b"Iout"
    with zipfile.ZipFile(path) as archive:
        has_rois = any(name.lower().endswith(".roi") for name in archive.namelist())
        return has_rois or not list_geojson_entries(archive)


def _rasterize_annotations(annotations: AnnotationSet, like: Any, options: LabelOptions) -> LabelImage:
    shape, channel_count = None if like is None else infer_spatial_shape(like), 1
    if isinstance(like, Image):
        annotations, channel_count = annotations.set_image_offset(like.offset), len(like.channels) or 1
        upright_shape = get_upright_shape(like)
        if annotations.is_within_shape(upright_shape) and not annotations.is_within_shape(like.spatial_shape):
            shape = upright_shape  # `fit_labels_to_image` rotates the labels
    label_image = annotations.rasterize_image(shape, options, get_axes(like), channel_count)
    if annotations.has_time_indices and label_image.labels.ndim > 2:
        return replace(label_image, axes="TYX" if label_image.labels.ndim == 3 else "TZYX")
    return label_image


def _read_raster_labels(
    path: Path, options: LabelOptions, shape: Shape | None, image: int | str | None
) -> list[LabelImage]:
    if path.is_dir() and not is_zarr(path):
        return [_read_instance_directory(path, options, shape)]
    return _read_bsds(path) if path.suffix.lower() == ".mat" else [_read_mask(path, options, shape, image)]


def _read_mask(
    path: Path, options: LabelOptions, shape: Shape | None, image: int | str | None = None
) -> LabelImage:
    """Decode ``image`` of the raster file ``path``. ``shape`` is the expected shape, if known."""
    stored_pixels, header = read_pixels(path, image, allow_unread_images=False)
    if header.exif_orientation > 1 and header.axes.startswith("YX") and shape != stored_pixels.shape[:2]:
        upright_pixels = apply_exif_orientation(stored_pixels, header.exif_orientation)
        if upright_pixels.shape[:2] == shape:
            stored_pixels = np.ascontiguousarray(upright_pixels)
            header = replace(header, shape=stored_pixels.shape, spacing=None)
    if _has_planes_as_channels(path, header, shape):
        axes = header.axes.replace("S", "Q").replace("C", "Q")
        header = replace(header, axes=axes, is_rgb=False, has_alpha=False)
    values, channel_count = header.normalize_axes(stored_pixels, keep_alpha=True), len(header.channels)
    if channel_count and not (header.is_rgb or (channel_count == 3 and values.dtype == np.uint8)):
        raise InputError(
            f"{path} has {channel_count} channels, and a mask has one. Save the channel that holds the mask."
        )
    if header.min_is_white_maximum == 1:  # a 1-bit image stored inverted, as with fax compression
        values = ~values
    if header.has_exact_labels and not channel_count and options.cutoff is None:
        with translate_read_errors(path):
            label_image = replace(wrap_exact_labels(values), spacing=header.spacing, axes=header.image_axes)
            return _apply_mask_metadata(label_image, header.class_table)
    if header.palette is not None and not header.has_intensity_values:
        label_image = decode_palette(values, header.palette, options, path.name)
    else:
        is_color = bool(channel_count or header.has_alpha)
        label_image = decode_labels(values, options, path.name, is_color=is_color, is_lossy=header.is_lossy)
    return replace(label_image, spacing=header.spacing, axes=header.image_axes)


def _has_planes_as_channels(path: Path, header: ImageHeader, shape: Shape | None) -> bool:
    """Return whether the channels of a mask are the planes of a stack that was saved without axes.

    By default tifffile stores three or four planes as planar RGB, and any stack for ImageJ as channels.
    """
    if not header.axes.endswith("YX") or header.get_size("SC") == 1:
        return False
    if shape is not None:
        return sum(size > 1 for size in header.shape[:-2]) == sum(size > 1 for size in shape[:-2])
    if "S" not in header.axes or detect_raster_format(path) != "TIFF":
        return False
    import tifffile

    with translate_read_errors(path), tifffile.TiffFile(path) as tiff:
        return bool(tiff.is_shaped and "axes" not in tiff.shaped_metadata[0])


def _read_instance_directory(directory: Path, options: LabelOptions, shape: Shape | None) -> LabelImage:
    """Read each file in ``directory`` as one object, labeled in natural sort order."""
    paths = list_files(directory, RASTER_SUFFIXES)
    if not paths:
        raise InputError(f"{directory} holds no masks. A directory is read as one file for each object.")
    object_options = LabelOptions(
        cutoff=options.cutoff, background=options.background, fallback_background=options.fallback_background
    )
    labels, overlap_area = None, 0
    for label, path in enumerate(paths, start=1):
        raise_if_cancelled()
        object_image = apply_label_options(_read_mask(path, object_options, shape), object_options, path.name)
        mask = object_image.foreground
        if labels is None:
            labels = np.zeros(mask.shape, np.min_scalar_type(len(paths)))
        if mask.shape != labels.shape:
            raise InputError(f"{path} has shape {mask.shape}, unlike the {labels.shape} of {paths[0].name}.")
        overlap_area += int(np.count_nonzero(labels[mask]))
        labels[mask] = label
    assert labels is not None
    note = (
        f"Objects in {directory.name} overlap in {overlap_area} pixels, which were given to the later file."
    )
    return LabelImage(labels, "instances", notes=(note,) if overlap_area else (), axes=object_image.axes)


def _read_bsds(path: Path) -> list[LabelImage]:
    """Read the partitions in a file of the Berkeley segmentation benchmark."""
    from scipy.io import loadmat

    with translate_read_errors(path), path.open("rb") as file:
        variables = loadmat(file)
        if "groundTruth" in variables:
            partitions = [cell["Segmentation"][0, 0] for cell in variables["groundTruth"].ravel()]
        else:
            partitions = list(variables["segs"].ravel()) if "segs" in variables else []
    if not partitions:
        raise InputError(f"{path} has no BSDS variable groundTruth or segs. Save the mask as TIFF or PNG.")
    return [LabelImage(np.ascontiguousarray(partition), "regions") for partition in partitions]


def write_mask(mask: Any, path: str | PathLike[str], *, spacing: Spacing | None = None) -> None:
    """Write a mask or labels atomically, so that `read_labels` returns the same pixels.

    Parameters
    ----------
    mask
        Booleans, which raster formats store as 0 and 255, or integer labels. The axes and class names of
        labels from `read_labels`, `read_truth` or a recipe are written too.
    path
        Its suffix selects the format: ``.tif``, ``.png``, ``.geojson`` for QuPath, or ``.zip`` for ImageJ's
        ROI Manager.
    spacing
        The pixel size in µm, ``(y, x)`` or ``(z, y, x)``. By default that of ``mask``, if it has one.
    """
    path, labels = Path(path), np.asarray(mask)
    check_mask_suffix(path)
    if labels.dtype.kind not in "bui" or labels.ndim < 2 or labels.size == 0 or _has_negative_values(labels):
        raise InputError(f"Cannot write {path}: a mask has rows and columns of booleans or labels from 0.")
    label_image = (
        mask if isinstance(mask, LabelImage) else LabelImage(labels, "instances").restore_metadata(mask)
    )
    # The names of color-coded instances are arbitrary, so only those of classes are written.
    class_names = label_image.class_names if label_image.kind in ("binary", "classes") else {}
    spacing, axes = spacing or label_image.spacing, label_image.axes
    if spacing and len(spacing) == 3:  # a distance between planes identifies the Z axis
        axes = axes.replace("QYX", "ZYX")
    label_image = replace(label_image, labels=labels, class_names=class_names, spacing=spacing, axes=axes)
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        _write_tiff(label_image, path)
    elif labels.ndim > (2 if suffix == ".png" else 4 if label_image.axes.startswith("T") else 3):
        raise InputError(f"Cannot write {path}: that format cannot hold a stack of {labels.shape}. Use .tif.")
    elif suffix == ".png":
        _write_png(label_image, path)
    else:
        _write_polygons(label_image, path)


def check_mask_suffix(path: Path) -> None:
    """Raise an `InputError` if `write_mask` has no format for the suffix of ``path``."""
    if path.suffix.lower() not in MASK_SUFFIXES:
        raise InputError(f"Cannot write a mask to {path}. End the name in one of {', '.join(MASK_SUFFIXES)}.")


def _has_negative_values(labels: Array) -> bool:
    return labels.dtype.kind == "i" and labels.min() < 0


def _cast_to_smallest_dtype(labels: Array) -> Array:
    if labels.dtype == bool:
        return np.multiply(labels, np.uint8(255), order="C")
    return np.ascontiguousarray(labels, np.min_scalar_type(int(labels.max())))


def _encode_mask_metadata(label_image: LabelImage, *, include_spacing: bool = False) -> str:
    """Return JSON with the label, name and color of each class and the spacing, or "" if there are none."""
    metadata: dict[str, Any] = {}
    if label_image.class_names and label_image.labels.dtype != np.bool_:
        metadata["classes"] = [
            (int(label), name, label_image.class_colors.get(label))
            for label, name in label_image.class_names.items()
        ]
    if include_spacing and label_image.spacing:
        metadata["spacing"] = list(map(float, label_image.spacing))
    return json.dumps(metadata) if metadata else ""


def _apply_mask_metadata(label_image: LabelImage, text: str) -> LabelImage:
    """Return ``label_image`` with the classes and the spacing in ``text``, from `_encode_mask_metadata`."""
    metadata = json.loads(text or "{}")
    classes = metadata.get("classes", [])
    return replace(
        label_image,
        kind="classes" if len(classes) > 1 and label_image.kind != "regions" else label_image.kind,
        class_names={int(label): str(name) for label, name, _ in classes},
        class_colors={int(label): tuple(color) for label, _, color in classes if color},
        spacing=tuple(metadata.get("spacing", ())) or label_image.spacing,
    )


def _write_polygons(label_image: LabelImage, path: Path) -> None:
    from .contours import trace_plane_contours

    contour_sets = trace_plane_contours(label_image.labels, label_image.axes)
    if path.suffix.lower() == ".geojson":
        from .geojson import write_geojson

        write_geojson(contour_sets, path, label_image.labels.shape, class_names=label_image.class_names)
    else:
        from .imagej import write_roi_set

        write_roi_set(contour_sets, path)


def _write_tiff(label_image: LabelImage, path: Path) -> None:
    import imagecodecs
    import tifffile

    labels = _cast_to_smallest_dtype(label_image.labels)
    options = _build_tiff_options(labels, label_image.axes, label_image.spacing)
    is_calibrated = options.get("imagej") or options.get("ome") or "description" in options
    if text := _encode_mask_metadata(label_image, include_spacing=not is_calibrated):
        options["extratags"] = [(TIFF_CLASS_TABLE_TAG, "s", 0, text, True)]
    # On masks, zlib-ng is many times faster than the default compressor of tifffile.
    rows_per_strip = max(1, _TIFF_STRIP_BYTES // (labels.shape[-1] * labels.itemsize))
    strips = (
        imagecodecs.zlibng_encode(plane[top : top + rows_per_strip], level=2)
        for plane in labels.reshape(-1, *labels.shape[-2:])
        for top in range(0, len(plane), rows_per_strip)
    )
    with atomic_write(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            strips,
            shape=labels.shape,
            dtype=labels.dtype,
            rowsperstrip=rows_per_strip,
            photometric="minisblack",
            compression="zlib",
            software=SOFTWARE_TAG,
            **options,
        )


def _build_tiff_options(labels: Array, axes: str, spacing: Spacing | None) -> dict[str, Any]:
    """Return the `tifffile.imwrite` options that store ``axes`` and ``spacing``."""
    # ImageJ and OME accept only a subsequence of TZYX, and ImageJ has no 32-bit or 64-bit integers.
    has_standard_axes = axes in ("YX", "ZYX", "TYX", "TZYX")
    options: dict[str, Any] = {}
    if labels.itemsize <= 2 and (has_standard_axes or (axes == "QYX" and len(labels) > 1)):
        calibration: dict[str, Any] = {}
        if spacing:
            calibration = {"unit": "micron", **({"spacing": spacing[0]} if len(spacing) == 3 else {})}
            options |= {"resolution": (1 / spacing[-1], 1 / spacing[-2]), "resolutionunit": "none"}
        if has_standard_axes:
            return options | {"imagej": True, "metadata": {"axes": axes, **calibration}}
        # Without a slice or frame count, ImageJ opens a plain stack and the axis has no type.
        entries = {"ImageJ": "1.11a", "images": len(labels), **calibration}
        description = "".join(f"{key}={value}\n" for key, value in entries.items())
        return options | {"description": description, "metadata": None}
    # I is tifffile's letter for a sequence of planes. Readers may take a short X of QYX as channels.
    metadata: dict[str, Any] = {"axes": axes.replace("QYX", "IYX")}
    if spacing:
        metadata |= {f"PhysicalSize{axis}": size for axis, size in zip("XYZ", spacing[::-1], strict=False)}
        options |= {"ome": has_standard_axes and labels.itemsize <= 4, "resolutionunit": "centimeter"}
        options["resolution"] = (1e4 / spacing[-1], 1e4 / spacing[-2])
    return options | {"metadata": metadata}


def _write_png(label_image: LabelImage, path: Path) -> None:
    from PIL import Image, PngImagePlugin

    labels, spacing = _cast_to_smallest_dtype(label_image.labels), label_image.spacing
    if labels.itemsize > 2:
        raise InputError(f"Cannot write {path}: PNG holds labels up to 65535, not {labels.max()}. Use .tif.")
    text_chunks, class_table = PngImagePlugin.PngInfo(), _encode_mask_metadata(label_image)
    # Image editors keep the Software tag when they blur or resize, so a 0/255 mask is written without it.
    if class_table or labels.dtype != np.uint8 or np.any((labels != 0) & (labels != 255)):
        text_chunks.add_text("Software", SOFTWARE_TAG)
    if class_table:
        text_chunks.add_text(PNG_CLASS_TABLE_KEY, class_table)
    # PNG stores pixels per meter in 31 bits, which excludes pixel sizes under 0.5 nm.
    dpi = (25400 / spacing[-1], 25400 / spacing[-2]) if spacing and min(spacing) > 5e-4 else None
    with atomic_write(path) as temporary_path:
        Image.fromarray(labels).save(temporary_path, "PNG", pnginfo=text_chunks, dpi=dpi, compress_level=1)
