"""Inference of the image layer and its ground truth layer, so that the user need not select them."""

import re
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes
from psygnal import EmissionInfo

from .._utils.types import Array
from ..workbench.store import ResultStore
from .layer_io.geometry import get_layer_shape, is_rgb
from .layer_io.label_readers import get_mask_shape
from .layer_io.metadata import get_layer_role, get_metadata
from .layer_io.roi import are_sibling_channels, get_layer_path
from .session_settings import SessionSettings

_MASK_NAME_PATTERN = re.compile(
    r"truth|mask|(?<![a-z])gtm?(?![a-z])|annotat|manual|reference|binary", re.IGNORECASE
)
_GROUND_TRUTH_NAME_PATTERN = re.compile(
    r"truth|(?<![a-z])gtm?(?![a-z])|annotat|manual|reference", re.IGNORECASE
)
_SAMPLE_ROW_COUNT = 48
_MAX_MASK_TRANSITION_RATE = 0.3
_TRANSITION_RATE_CACHE: weakref.WeakKeyDictionary[Layer, tuple[weakref.ref[Array], float]] = (
    weakref.WeakKeyDictionary()
)
_PER_IMAGE_DEFAULTS: dict[str, Any] = {
    "ground_truth": None,
    "extra_ground_truths": (),
    "region": None,
    "ignored_region": None,
    "complete": False,
}


def get_transition_rate(layer: Image) -> float:
    """Return the fraction of non-modal pixels that differ from their left neighbor. It is low for masks."""
    data = layer.data
    if layer.multiscale or not isinstance(data, np.ndarray):
        return 1.0  # reading lazy data could block the UI, and masks are rarely lazy
    if layer not in _TRANSITION_RATE_CACHE or _TRANSITION_RATE_CACHE[layer][0]() is not data:
        plane = data[tuple(size // 2 for size in get_mask_shape(layer)[:-2])]
        _TRANSITION_RATE_CACHE[layer] = weakref.ref(data), _compute_transition_rate(plane)
    return _TRANSITION_RATE_CACHE[layer][1]


def _compute_transition_rate(plane: Array) -> float:
    rows = plane[:: max(len(plane) // _SAMPLE_ROW_COUNT, 1)].astype(np.float64)
    rows = rows @ np.array([1, 256, 65536, 0][: rows.shape[-1]]) if rows.ndim == 3 else rows
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    values, counts = np.unique(rows, return_counts=True)
    if len(values) <= 2 or rows.shape[1] < 2:
        return 0.0
    # Lossy compression keeps the values of a binary mask near its minimum and maximum.
    low, high = values[0], values[-1]
    if (np.minimum(rows - low, high - rows) <= 0.04 * (high - low)).mean() > 0.98 and (
        rows == high
    ).mean() > 0.002:
        return 0.0
    is_not_mode = rows[:, 1:] != values[counts.argmax()]
    return float((rows[:, 1:] != rows[:, :-1])[is_not_mode].mean()) if is_not_mode.any() else 0.0


def is_mask_like(layer: Layer) -> bool:
    return isinstance(layer, Labels) or (
        isinstance(layer, Image) and get_transition_rate(layer) < _MAX_MASK_TRANSITION_RATE
    )


def infer_image_layer(layers: Sequence[Layer], active_layer: Layer | None) -> Layer | None:
    """Return `active_layer` or the topmost image that is not mask-like, or else the least mask-like image."""
    images = [layer for layer in layers if isinstance(layer, Image)]
    if intensity_images := [layer for layer in images if not is_mask_like(layer)]:
        return active_layer if active_layer in intensity_images else intensity_images[-1]
    without_mask_name = [layer for layer in images if not _MASK_NAME_PATTERN.search(layer.name)]
    return max(without_mask_name or images, key=get_transition_rate, default=None)


def infer_ground_truth_layer(layers: Sequence[Layer], image: Layer | None) -> Layer | None:
    """Return the mask in `layers` that best matches `image`, excluding masks that match another image."""
    masks = [layer for layer in layers if layer != image and _is_ground_truth_candidate(layer)]
    other_images = [
        layer for layer in layers if isinstance(layer, Image) and layer != image and layer not in masks
    ]
    if image is not None:
        other_images = [
            other_image for other_image in other_images if not are_sibling_channels(other_image, image)
        ]
        masks = [
            mask for mask in masks if _find_matching_image(mask, [image, *other_images], layers) == image
        ]

    def get_sort_key(mask: Layer) -> tuple[bool, ...]:
        has_same_shape = image is None or isinstance(mask, Shapes) or _has_same_plane_shape(mask, image)
        return has_same_shape, has_ground_truth_name(mask), bool(_MASK_NAME_PATTERN.search(mask.name))

    return max(masks, key=get_sort_key, default=None)


def has_ground_truth_name(layer: Layer) -> bool:
    return bool(_GROUND_TRUTH_NAME_PATTERN.search(layer.name))


def is_drawn_in_dock(layer: Layer) -> bool:
    return get_layer_role(layer) in ("ground_truth", "scribbles") and get_layer_path(layer) is None


def _is_ground_truth_candidate(layer: Layer) -> bool:
    if role := get_layer_role(layer):
        return role in ("opened", "ground_truth", "scribbles")
    if isinstance(layer, Shapes):
        return bool(_MASK_NAME_PATTERN.search(layer.name))
    return is_mask_like(layer)


def _has_same_plane_shape(mask: Layer, image: Layer) -> bool:
    return get_mask_shape(mask)[-2:] == get_layer_shape(image)[-2:]


def _find_matching_image(mask: Layer, images: Sequence[Layer], layers: Sequence[Layer]) -> Layer:
    """Return the best of `images` for `mask`: by shape, then by name, then the nearest layer below it."""

    def get_sort_key(image: Layer) -> tuple[bool, bool, bool, int]:
        name, mask_name = _normalize_layer_name(image.name), _normalize_layer_name(mask.name)
        match = SequenceMatcher(None, name, mask_name).find_longest_match()
        contains_name = match.size == len(name) and not mask_name[match.b + match.size :][:1].isdigit()
        distance = layers.index(mask) - layers.index(image)
        return (
            isinstance(mask, Shapes) or _has_same_plane_shape(mask, image),
            contains_name,
            distance > 0,
            -abs(distance),
        )

    linked_images = [image for image in images if image.unique_id == get_metadata(mask, "image")]
    return max(linked_images or images, key=get_sort_key)


def _normalize_layer_name(name: str) -> str:
    return re.sub(r" \[\d+\]$", "", name).casefold()


class RoleAssigner:
    """Infers the image and ground truth in `settings`, unless the user selected them for this image."""

    def __init__(self, settings: SessionSettings, store: ResultStore) -> None:
        self._settings, self._store = settings, store
        self._user_overrides: dict[Hashable, dict[str, Any]] = {}
        self._image: Layer | None = None
        self._is_auto_assigning = False
        settings.events.connect(self._on_setting_changed)

    def assign_image(self, layers: Sequence[Layer], active_layer: Layer | None) -> None:
        settings = self._settings
        if settings.image is None or (is_mask_like(settings.image) and not self._store.computed_results):
            settings.image = infer_image_layer(layers, active_layer)

    def assign_ground_truth(self, layers: Sequence[Layer]) -> None:
        settings = self._settings
        if "ground_truth" not in self._get_overrides(settings.image):
            with self._auto_assignment_scope():
                settings.ground_truth = infer_ground_truth_layer(layers, settings.image)

    def follow_active_layer(self, active_layer: Layer) -> None:
        """Select `active_layer` as the image, unless it is a mask or would interrupt the user's work."""
        settings = self._settings
        if (
            not isinstance(active_layer, Image)
            or active_layer == settings.ground_truth
            or is_mask_like(active_layer)
        ):
            return
        is_sibling_channel = settings.image is not None and are_sibling_channels(active_layer, settings.image)
        is_in_use = self._store.has_computed_results or settings.extra_channels
        if not self._store.jobs.visible_jobs and not (is_sibling_channel and is_in_use):
            settings.image = active_layer

    def remove_layer(self, layer: Layer) -> None:
        with self._auto_assignment_scope():
            for name, value in vars(self._settings).copy().items():
                if value is layer or isinstance(value, tuple):
                    setattr(self._settings, name, _exclude_layer(layer, value))
        self._user_overrides.pop(layer.unique_id, None)
        for key, overrides in self._user_overrides.items():
            self._user_overrides[key] = {
                name: _exclude_layer(layer, value) for name, value in overrides.items() if value is not layer
            }

    def _get_overrides(self, image: Layer | None) -> dict[str, Any]:
        return self._user_overrides.setdefault(None if image is None else image.unique_id, {})

    def _on_setting_changed(self, info: EmissionInfo) -> None:
        name, settings = info.signal.name, self._settings
        if name == "image":
            self._switch_image(self._image, settings.image)
        if name == "ground_truth":
            settings.reset_label_options("target")
            if settings.ground_truth is not None and not is_drawn_in_dock(settings.ground_truth):
                settings.task = None  # preselected again
        if name in _PER_IMAGE_DEFAULTS and not self._is_auto_assigning:
            self._get_overrides(settings.image)[name] = getattr(settings, name)

    def _switch_image(self, old_image: Layer | None, new_image: Layer | None) -> None:
        """Restore the ground truth of `new_image` with its region, which excludes unannotated pixels."""
        settings, self._image = self._settings, new_image
        settings.extra_channels = ()
        if new_image is None or not is_rgb(new_image):
            settings.set_value("segmentation_options.channel", None)
        if old_image is not None and new_image is not None and are_sibling_channels(old_image, new_image):
            self._get_overrides(new_image).update(self._get_overrides(old_image))
        with self._auto_assignment_scope():
            for name, value in (_PER_IMAGE_DEFAULTS | self._get_overrides(new_image)).items():
                setattr(settings, name, value)

    @contextmanager
    def _auto_assignment_scope(self) -> Iterator[None]:
        was_auto_assigning, self._is_auto_assigning = self._is_auto_assigning, True
        try:
            yield
        finally:
            self._is_auto_assigning = was_auto_assigning


def _exclude_layer(layer: Layer, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(item for item in value if item is not layer)
    return None if value is layer else value
