"""Decoding the stored values of a mask into labels, and applying the label options to them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..options import ClassKey, LabelKind, LabelOptions
from .label_array import LabelArray
from .label_blending import (
    MIN_BLENDABLE_VALUE,
    has_interpolated_labels,
    is_blended,
    make_blended_instances_error,
    make_invalid_mask_error,
    quantize_to_dominant_values,
    remove_stray_values,
)
from .label_image import (
    LabelImage,
    as_class_keys,
    find_class_label,
    fit_labels_to_image,
    format_labels,
    infer_spatial_shape,
    require_class_label,
)
from .label_runs import RunLengthLabels, find_unique_labels

# Each of these colors has the same label in every file, whichever other colors the file contains.
_NAMED_COLORS = {
    "black": (0, 0, 0),
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
    "white": (255, 255, 255),
    "orange": (255, 165, 0),
    "grey": (160, 160, 160),
}
NAMED_COLOR_LABELS = {name: label for label, name in enumerate(_NAMED_COLORS)}

_MAX_INFERRED_CLASSES = 10
_NOISE_SAMPLE_SIZE = 256


def pack_rgb(rgb: Array) -> Array:
    """Return the uint32 code ``0xRRGGBB`` of each 8-bit color in ``rgb``."""
    codes = rgb[..., 0].astype(np.uint32)
    for component in (1, 2):
        codes <<= 8
        codes |= rgb[..., component]
    return codes


def unpack_rgb(codes: Array, dtype: type = np.float64) -> Array:
    """Return the ``(N, 3)`` colors of ``N`` codes from `pack_rgb`."""
    return (codes[:, None] >> np.array([16, 8, 0], np.uint32) & 255).astype(dtype)


def assign_color_labels(colors: Array) -> tuple[Array, dict[int, str]]:
    """Return a label for each of the unique ``(N, 3)`` ``colors``, with 0 for black, and the label names.

    Each color takes the label of the nearest named color. If two would share a label, all colors are numbered
    in order and named in hexadecimal.
    """
    brightness = colors.max(axis=1, keepdims=True)
    is_black = brightness[:, 0] == 0
    if len(colors) <= len(_NAMED_COLORS):
        # Hues are compared at full brightness, so that dark red is named red.
        is_gray = np.ptp(colors, axis=1, keepdims=True) < brightness / 4
        hues = np.where(is_gray, colors, 255 * colors / np.maximum(brightness, 1))
        named_colors = np.array(list(_NAMED_COLORS.values())[1:])
        labels = np.where(is_black, 0, 1 + np.square(hues[:, None] - named_colors).sum(axis=2).argmin(axis=1))
        if len(set(labels)) == len(labels):
            names = {int(label): list(_NAMED_COLORS)[label] for label in sorted(labels) if label}
            return labels.astype(np.uint8), names
    labels = np.cumsum(~is_black) * ~is_black
    codes = pack_rgb(colors.astype(np.uint8))
    names = {int(label): f"#{code:06x}" for label, code in zip(labels, codes, strict=True) if label}
    return labels.astype(np.min_scalar_type(labels.max())), names


def apply_label_options(label_image: LabelImage, options: LabelOptions, name: str) -> LabelImage:
    """Return ``label_image`` with background 0 and only the labels to score. ``name`` is for messages."""
    if options.region_class is not None:
        raise InputError(
            f"{name} is a raster mask, and a region class applies only to polygons. "
            "Give the class to ignore instead.",
            parameter=("region_class", "ignore"),
        )
    if options.ignore is not None:
        region = ~_select_class_pixels(label_image, as_class_keys(options.ignore), name)
        if label_image.region is not None:
            region &= label_image.region
        label_image = replace(label_image, region=region)
    if options.target is not None:
        label_image = _select_target_classes(label_image, as_class_keys(options.target), name)
    elif options.background is not None:
        label_image = _apply_explicit_background(label_image, options, name)
    elif options.fallback_background is not None and label_image.labels.all():
        options = options.replace(background=options.fallback_background)
        label_image = _apply_explicit_background(label_image, options, name)
    else:
        label_image = _infer_background(label_image, options, name)
    labels = label_image.labels if label_image.region is None else label_image.labels * label_image.region
    if labels.dtype.kind == "i" and labels.min() < 0:
        raise InputError(
            f"{name} holds the negative value {labels.min()}. Declare it as the background or ignore it.",
            parameter=("background", "ignore"),
        )
    if options.kind == "binary":
        return replace(label_image, labels=(labels != 0).view(np.uint8), kind="binary", class_names={})
    kind = label_image.kind if options.kind in (None, "probability") else options.kind
    return replace(label_image, labels=labels, kind=kind)


def is_fallback_background(background: ClassKey | None, masks: Iterable[Any]) -> bool:
    """Return whether ``background`` describes only those of the arrays ``masks`` that have no 0.

    It does if one of them is numbered from 1, as ilastik exports are: it would invert a 0/1 mask beside it.
    ``masks`` is consumed only for a small value, because a gray value such as 255 describes inverted masks.
    """
    if not (str(background).isdecimal() and 0 < (label := int(str(background))) < MIN_BLENDABLE_VALUE):
        return False
    has_empty_export, zero_excess = False, 0
    for labels in (array for array in map(np.asarray, masks) if array.size):
        minimum, label_count = labels.min(), np.count_nonzero(labels == label)
        if minimum == 1 and labels.max() > 1 and label_count:
            return True
        has_empty_export |= label_count == labels.size
        if minimum == 0:
            zero_excess += int(labels.size - np.count_nonzero(labels) - label_count)
    # An empty export equals an empty inverted 0/1 mask, but in inverted masks 0 is the rarer value.
    return bool(has_empty_export and zero_excess > 0)


def _resolve_class_label(label_image: LabelImage, key: ClassKey, name: str) -> int | None:
    """Return the label for ``key``, or None for a named color that this mask of a dataset lacks."""
    color_name, class_names = str(key).casefold(), label_image.class_names
    if find_class_label(key, class_names) is None and color_name in NAMED_COLOR_LABELS:
        if color_name == "black":
            return 0
        if not class_names:
            return 255 if color_name == "white" else None
        if set(class_names.values()) <= set(NAMED_COLOR_LABELS):
            return None
    return require_class_label(key, class_names, name)


def _select_class_pixels(label_image: LabelImage, keys: tuple[ClassKey, ...], name: str) -> Mask:
    mask = np.zeros(label_image.labels.shape, bool)
    for key in keys:
        if (label := _resolve_class_label(label_image, key, name)) is not None:
            mask |= label_image.labels == label
    return mask


def _select_target_classes(label_image: LabelImage, keys: tuple[ClassKey, ...], name: str) -> LabelImage:
    mask = _select_class_pixels(label_image, keys, name)
    if not mask.any():
        present_labels = format_labels(label_image.labels, label_image.class_names)
        label_image = label_image.append_notes(
            f"{name} has no pixel of {', '.join(map(str, keys))}; it holds {present_labels}."
        )
    return replace(label_image, labels=mask.view(np.uint8), kind="binary", class_names={})


def _apply_explicit_background(label_image: LabelImage, options: LabelOptions, name: str) -> LabelImage:
    key, labels = options.background, label_image.labels
    assert key is not None
    background = _resolve_class_label(label_image, key, name)
    if str(key).casefold() == "white" and not label_image.class_names and labels.max() in (1, 65535):
        background = int(labels.max())
    if background is not None and (labels == background).any():
        return _swap_with_zero(label_image, background)
    # One mask of a dataset may lack background. If it has a 0, the option is more likely wrong.
    note = f"{name} has no pixel of the background {key}, so all of it is foreground."
    if labels.min() == labels.max():
        return replace(label_image, labels=np.maximum(labels, 1)).append_notes(note)
    if background == 0 or (options.kind in ("classes", "instances", "regions") and labels.all()):
        return label_image.append_notes(note)
    raise InputError(
        f"{name} has no pixel of the background {key}: it holds "
        f"{format_labels(labels, label_image.class_names)}. Give one of those as the background, or read it "
        'as "classes" if it has none.',
        parameter=("background", "kind"),
    )


def _swap_with_zero(label_image: LabelImage, background: int) -> LabelImage:
    """Relabel ``background`` as 0. Pixels that were 0 (black) become foreground and take the freed label."""
    labels, was_zero = label_image.labels.copy(), label_image.labels == 0
    labels[was_zero] = background if background >= 0 else label_image.labels.max() + 1
    labels[label_image.labels == background] = 0
    class_names = {label: name for label, name in label_image.class_names.items() if label != background}
    class_colors = dict(label_image.class_colors)
    if background in class_colors and was_zero.any():
        class_names[background], class_colors[background] = "black", (0, 0, 0)
    return replace(label_image, labels=labels, class_names=class_names, class_colors=class_colors)


def _infer_background(label_image: LabelImage, options: LabelOptions, name: str) -> LabelImage:
    labels = label_image.labels
    if options.kind == "regions" or label_image.kind == "regions" or not labels.all():
        return label_image
    white_label = find_class_label("white", label_image.class_names)
    if white_label is not None and 2 * np.count_nonzero(labels == white_label) > labels.size:
        label_image = _swap_with_zero(label_image, white_label)
        kind = label_image.kind if len(label_image.class_names) > 1 else "binary"
        return replace(label_image, kind=kind).append_notes(f"In {name}, white was taken as the background.")
    annotated_labels = labels if label_image.region is None else labels[label_image.region]
    if options.kind in ("classes", "instances") or annotated_labels.size == 0:
        return label_image
    if annotated_labels.min() == annotated_labels.max():
        return label_image.append_notes(f"{name} has a single value, so all of it is foreground.")
    raise InputError(
        f"{name} has no 0 or black, so its background is unknown: it holds "
        f"{format_labels(labels, label_image.class_names)}. Give the background value, or read it as "
        '"regions" or "classes" if it has none.',
        parameter=("background", "kind"),
    )


def interpret_mask(
    mask: Any, *, like: Any = None, is_color: bool | None = None, name: str = "The mask", **options: Any
) -> LabelImage:
    """Decode the array ``mask`` by the rules and ``options`` of `read_labels`.

    ``is_color`` is whether the last axis holds RGB or RGBA; by default it does in ``(Y, X, 3)`` and
    ``(Y, X, 4)``. A `LabelImage` or a `LabelArray` is already decoded, and keeps its metadata. The result may
    share memory with ``mask``.
    """
    label_options, values = LabelOptions.from_fields(**options), np.asarray(mask)
    is_decoded = isinstance(mask, LabelImage | LabelArray)
    if is_decoded and label_options.cutoff is None and label_options.kind != "probability":
        labels = _as_integer_labels(values, name)
        if isinstance(mask, LabelImage):
            label_image = replace(mask, labels=labels)
            label_options = label_options.replace(kind=label_options.kind or _get_multilabel_kind(mask))
        else:
            label_image = LabelImage(labels, _infer_label_kind(find_unique_labels(labels)))
            label_image = label_image.restore_metadata(mask)
    else:
        if is_color is None:
            is_color = not is_decoded and values.ndim == 3 and values.shape[-1] in (1, 3, 4)
            is_color &= like is None or values.shape != infer_spatial_shape(like)
        label_image = decode_labels(values, label_options, name, is_color=is_color)
        if is_decoded and not is_color:
            label_image = replace(label_image, axes=mask.axes)
    label_image = apply_label_options(label_image, label_options, name)
    return label_image if like is None else fit_labels_to_image(label_image, like, label_options.fit, name)


def _get_multilabel_kind(label_image: LabelImage) -> LabelKind | None:
    """Return the kind of ``label_image`` unless it is "binary", which as an option would merge labels."""
    return None if label_image.kind == "binary" else label_image.kind


def decode_labels(
    values: Array, options: LabelOptions, name: str, *, is_color: bool = False, is_lossy: bool = False
) -> LabelImage:
    """Return the integer labels that ``values`` encode. ``is_lossy`` is whether they were JPEG-compressed."""
    if values.dtype.kind not in "buif" or values.ndim < 2 or values.size == 0:
        raise InputError(f"{name} must be rows and columns of numbers, not {values.dtype} {values.shape}.")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if is_color and values.shape[-1] in (2, 4):
        return _decode_with_alpha(values, options, name, is_lossy)
    if is_color and all(np.array_equal(values[..., 0], plane) for plane in np.moveaxis(values, -1, 0)[1:]):
        values, is_color = np.ascontiguousarray(values[..., 0]), False
    if options.cutoff is not None:
        if is_color:
            raise InputError(
                f"{name} is in colour, so it cannot be thresholded. Remove the cut-off.", parameter="cutoff"
            )
        note = f"{name} was cut at {options.cutoff:g}."
        return LabelImage((values >= options.cutoff).view(np.uint8), "binary", notes=(note,))
    if options.kind == "probability":
        raise make_invalid_mask_error(name, values)
    decode = _decode_colors if is_color else _decode_gray
    if noisy_region := _find_noisy_region(values[..., 0] if is_color else values):
        decode(values[noisy_region], options, name, is_lossy)  # rejects a photograph without a full pass
    return decode(values, options, name, is_lossy)


def decode_palette(indices: Array, palette: Array, options: LabelOptions, name: str) -> LabelImage:
    """Return palette ``indices`` as labels, or decode their colors if the palette is only a compression."""
    runs = RunLengthLabels(indices)
    colors = palette[runs.values]
    is_inverted_gray = np.array_equal(palette[:, :3], np.arange(255, -1, -1).repeat(3).reshape(-1, 3))
    if options.kind not in ("instances", "regions") and not is_inverted_gray:
        modal_color = colors[runs.counts.argmax()]
        has_nonzero_background = _get_background_priority(modal_color) > _get_background_priority(palette[0])
        if has_nonzero_background or is_blended(runs, colors[:, :3].astype(np.float64)):
            return decode_labels(palette[indices], options, name, is_color=True)
    return decode_labels(indices, options, name)


def wrap_exact_labels(labels: Array) -> LabelImage:
    """Return exact ``labels`` unchanged, with an inferred kind: "regions" if several labels leave no 0."""
    values = find_unique_labels(labels)
    return LabelImage(labels, "regions" if len(values) > 1 and values.all() else _infer_label_kind(values))


def _find_noisy_region(values: Array) -> tuple[slice, ...] | None:
    """Return the center of a large plane if most adjacent ``values`` differ, both there and overall."""
    if values.ndim != 2 or min(values.shape) < 2 * _NOISE_SAMPLE_SIZE:
        return None
    center = tuple(
        slice((size - _NOISE_SAMPLE_SIZE) // 2, (size + _NOISE_SAMPLE_SIZE) // 2) for size in values.shape
    )
    is_noisy = all(np.mean(rows[:, 1:] != rows[:, :-1]) > 0.5 for rows in (values[center], values[::32]))
    return center if is_noisy else None


def _get_background_priority(color: Array) -> int:
    """Rank an RGB or RGBA ``color`` as a background: 2 if transparent, 1 if black, otherwise 0."""
    return 2 if not color[3:].all() else int(not color[:3].any())


def _infer_label_kind(values: Array) -> LabelKind:
    """Infer the kind from the unique ``values``: instance labels count up, class values are spread to 255."""
    labels = values[values != 0]
    if len(labels) <= 1:
        return "binary"
    has_class_range = labels.min() >= MIN_BLENDABLE_VALUE and labels.max() <= 255
    return "classes" if len(labels) <= _MAX_INFERRED_CLASSES and has_class_range else "instances"


def _decode_gray(values: Array, options: LabelOptions, name: str, is_lossy: bool) -> LabelImage:
    values = _as_integer_labels(values, name)
    runs = RunLengthLabels(values)
    gray_values = runs.values.astype(np.float64)[:, None]
    is_blendable = gray_values.min() >= 0 and gray_values.max() < 2**16
    if is_blendable and (correction := _find_stray_correction(runs, gray_values, options, name, is_lossy)):
        return _decode_gray(correction[0], options, name, is_lossy).append_notes(correction[1])
    if not (is_blendable and _needs_quantization(runs, gray_values, options, is_lossy)):
        is_mixed = (is_lossy and len(runs.values) > 2) or has_interpolated_labels(runs)
        if is_mixed and options.kind not in ("instances", "regions"):
            raise make_blended_instances_error(name)
        return LabelImage(values, _infer_label_kind(runs.values))
    dominant_values, nearest_indices = quantize_to_dominant_values(runs, gray_values, name)
    labels = dominant_values[:, 0].astype(np.min_scalar_type(int(dominant_values.max())))
    note = f"{name} has blended or noisy values"
    if len(labels) == 2:
        note += f" and was cut at {-(-int(labels.sum()) // 2)}."
    else:
        note += f", which were mapped to the nearest of {', '.join(map(str, labels))}."
    kind: LabelKind = "classes" if np.count_nonzero(labels) > 1 else "binary"
    return LabelImage(runs.map_values(labels[nearest_indices]), kind, notes=(note,))


def _decode_colors(rgb: Array, options: LabelOptions, name: str, is_lossy: bool) -> LabelImage:
    runs = RunLengthLabels(pack_rgb(_as_uint8_rgb(rgb)))
    colors = unpack_rgb(runs.values)
    if len(colors) > max(256, runs.codes.size / 4) and options.kind not in ("instances", "regions"):
        raise make_invalid_mask_error(name, colors)  # a mask has more than four pixels per color
    if correction := _find_stray_correction(runs, colors, options, name, is_lossy):
        corrected_rgb = unpack_rgb(correction[0].ravel(), np.uint8).reshape(rgb.shape)
        return decode_labels(corrected_rgb, options, name, is_color=True).append_notes(correction[1])
    nearest_indices = np.arange(len(colors))
    notes = []
    if _needs_quantization(runs, colors, options, is_lossy):
        colors, nearest_indices = quantize_to_dominant_values(runs, colors, name)
        notes.append(
            f"{name} has blended colours, which were mapped to the nearest of its {len(colors)} main colours."
        )
    labels, class_names = assign_color_labels(colors)
    kind: LabelKind = "binary" if len(class_names) <= 1 else "classes"
    if len(class_names) > _MAX_INFERRED_CLASSES:
        kind = "instances"
    elif kind == "classes":
        legend = ", ".join(f"{label} is {class_name}" for label, class_name in class_names.items())
        notes.append(f"{name} is colour-coded: {legend}.")
    return LabelImage(
        runs.map_values(labels[nearest_indices]),
        kind,
        notes=tuple(notes),
        class_names=class_names,
        class_colors=dict(zip(labels.tolist(), map(tuple, colors.astype(int).tolist()), strict=True)),
    )


def _find_stray_correction(
    runs: RunLengthLabels, colors: Array, options: LabelOptions, name: str, is_lossy: bool
) -> tuple[Array, str] | None:
    """Return ``runs.codes`` without stray values and a note about them, or None if there are none."""
    if is_lossy or options.kind in ("instances", "regions"):
        return None
    correction = remove_stray_values(runs, colors)
    if correction is None:
        return None
    codes, pixel_count = correction
    return (
        codes,
        f"{name} has {pixel_count} isolated pixels of other values, which joined the class around them.",
    )


def _needs_quantization(runs: RunLengthLabels, colors: Array, options: LabelOptions, is_lossy: bool) -> bool:
    if options.kind in ("instances", "regions"):
        return False
    return (is_lossy and len(colors) > 2 and colors.max() >= MIN_BLENDABLE_VALUE) or is_blended(runs, colors)


def _decode_with_alpha(values: Array, options: LabelOptions, name: str, is_lossy: bool) -> LabelImage:
    """Decode ``values`` whose last channel is alpha. Transparent pixels of any color are background."""
    alpha, colors = values[..., -1], values[..., :-1]
    if alpha.min() == alpha.max():
        return decode_labels(colors, options, name, is_color=True, is_lossy=is_lossy)
    is_opaque: Mask = alpha >= alpha.max() / 2
    label_image = decode_labels(
        colors * is_opaque[..., None], options, name, is_color=True, is_lossy=is_lossy
    )
    labels = label_image.labels
    is_black = is_opaque & (labels == 0)
    if not labels.any():
        label_image = LabelImage(is_opaque.view(np.uint8), "binary")
    elif 0 < np.count_nonzero(is_black) < np.count_nonzero(~is_opaque) and not colors[is_black].any():
        black_label = int(labels.max()) + 1
        labels = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(black_label)))
        labels[is_black] = black_label
        class_names = {**label_image.class_names, black_label: "black"}
        label_image = replace(label_image, labels=labels, kind="classes", class_names=class_names)
    return label_image.append_notes(f"{name} is drawn on transparency, which was taken as the background.")


def _as_integer_labels(values: Array, name: str) -> Array:
    if values.dtype == bool:
        return values.astype(np.uint8)  # not a view, because Pillow stores True as 255
    if values.dtype.kind != "f":
        return values
    if not np.isfinite(values).all():
        raise InputError(
            f"{name} holds NaN or infinity. Give a cut-off, which makes NaN background.", parameter="cutoff"
        )
    if (values != np.rint(values)).any() or np.abs(values).max() >= np.float64(2**63):
        raise make_invalid_mask_error(name, values)
    return values.astype(np.int64 if values.min() < 0 else np.min_scalar_type(int(values.max())))


def _as_uint8_rgb(rgb: Array) -> Array:
    if rgb.dtype == np.uint8:
        return rgb
    full_scale = next((limit for limit in (1, 255) if rgb.max() <= limit), 65535)
    return np.rint(np.clip(np.nan_to_num(rgb * (255 / full_scale)), 0, 255)).astype(np.uint8)
