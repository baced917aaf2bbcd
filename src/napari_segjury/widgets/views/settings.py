"""The views of the segmentation, scoring and annotated region settings."""

import numpy as np
from magicgui.widgets import CheckBox
from napari.layers import Image, Labels, Layer, Shapes

from ...image.image import RGB
from ...image.image import Image as ImageData
from ...image.preprocessing import list_channel_choices
from ...methods.registry import list_groups
from ...metrics.registry import INDICES
from ...options import (
    Choice,
    LabelOptions,
    ScoringOptions,
    SegmentationOptions,
    StudyOptions,
    get_option_specs,
)
from ..forms import CheckList, ComboBox, Form, NumberField, create_option_control
from ..layer_io.geometry import get_layer_shape, is_rgb
from ..layer_io.roi import get_downsample_factors, get_pixel_size
from ..layouts import format_tooltip, make_column
from ..session import Session
from .base import SessionView, make_layer_choices

_AREA_CHOICES = (
    Choice("full", "the full image"),
    Choice("visible", "the visible area", "The viewport at the start of a run."),
    Choice("region", "the annotated region", "The bounding box of the annotated region's shapes."),
)
_GROUP_LABELS = {"paper": "Beneš & Zitová (2015)", "plugins": "registered methods"}
_DOWNSAMPLE_FACTORS = (2.0, 4.0, 8.0)


class SegmentationSettingsView(SessionView):
    """The methods, the ROI and the `SegmentationOptions`. `InputView` sets ``volume``."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        specs = dict(get_option_specs(SegmentationOptions))
        del specs["volume"]
        self._channel_spec = specs.pop("channel")
        form = self.form = Form()
        self.add_setting(form, "methods", ComboBox(tooltip="What “Try all methods” runs."), label="Methods")
        self.add_setting(form, "segmentation_options.channel", create_option_control(self._channel_spec, ()))
        extra_channel_list = CheckList(tooltip="Layers to segment together with the image, as its channels.")
        self.add_setting(form, "extra_channels", extra_channel_list, label="More channels")
        self.add_setting(form, "area", ComboBox(_AREA_CHOICES), label="Area")
        downsample_combo = ComboBox(tooltip="A lower resolution is faster. A recipe stores its resolution.")
        self.add_setting(form, "downsample_factor", downsample_combo, label="Resolution")
        resolution_field = NumberField(0.001, 1000, decimals=3, unit="µm per pixel")
        self.add_setting(form, "resolution", resolution_field, label="Pixel size")
        for name, spec in specs.items():
            self.add_setting(form, f"segmentation_options.{name}", create_option_control(spec))
        split_checkbox = CheckBox(
            tooltip=format_tooltip("Separate touching objects with a watershed, and remove small ones.")
        )
        self.add_setting(form, "split_instances", split_checkbox, label="Split touching objects")
        self.setLayout(make_column(form))

    def update_controls(self) -> None:
        form, image = self.form, self.settings.image
        form["methods"].set_items(
            Choice(group, _GROUP_LABELS.get(group, group.replace("-", " ")))
            for group in list_groups(include_trained=False)
            if group != "offline"
        )
        is_color = image is not None and is_rgb(image)
        channels = list_channel_choices(ImageData(np.empty((1, 1, 3)), RGB)) if is_color else ()
        form["channel"].set_items(
            [Choice(None, self._channel_spec.placeholder), *(Choice(name, name) for name in channels)]
        )
        form.set_row_visible("channel", channels)
        channel_layers = self._list_channel_layers()
        form["extra_channels"].set_items(make_layer_choices(channel_layers))
        form.set_row_visible("extra_channels", channel_layers)
        form["downsample_factor"].set_items(_list_downsample_choices(image))
        form.set_row_visible("split_instances", self.store.task == "instances")
        form.set_row_visible("resolution", self.settings.downsample_factor == "resolution")

    def _list_channel_layers(self) -> list[Layer]:
        """Return the other grayscale layers that have the shape of the image."""
        image = self.settings.image
        gray_layers = [
            layer
            for layer in self.session.layer_sync.layers
            if isinstance(layer, Image) and not layer.rgb and layer != self.settings.ground_truth
        ]
        if image not in gray_layers:
            return []
        return [
            layer
            for layer in gray_layers
            if layer != image and get_layer_shape(layer) == get_layer_shape(image)
        ]


class ScoringSettingsView(SessionView):
    """The ranking metrics, the scoring mode and the `LabelOptions`. `InputView` sets ``target``."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        ranking_spec = get_option_specs(StudyOptions)["jury"]
        ranking_choices = [
            *ranking_spec.choices,
            *(
                Choice(key, f"only {metric.title} ({key} {metric.arrow})", metric.description)
                for key, metric in INDICES.items()
            ),
        ]
        form = self.form = Form()
        ranking_combo = ComboBox(ranking_choices, "The metrics that determine the ranking.")
        self.add_setting(form, "ranking_metrics", ranking_combo, label=ranking_spec.title)
        self.add_setting(form, "mode", create_option_control(get_option_specs(ScoringOptions)["mode"]))
        for name, spec in get_option_specs(LabelOptions).items():
            if name != "target":
                self.add_setting(form, f"label_options.{name}", create_option_control(spec))
        self.setLayout(make_column(form))

    def update_controls(self) -> None:
        self.form.set_row_visible("mode", self.settings.task in (None, "binary"))


class AnnotatedRegionView(SessionView):
    """The pixels for which the ground truth is valid, and the other annotators."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        form = self.form = Form()
        region_combo = ComboBox(tooltip="The area in which every object is annotated. Only it is scored.")
        self.add_setting(form, "region", region_combo, label="Annotated region")
        ignored_combo = ComboBox(tooltip="Folds, blur or ambiguous objects to exclude from the scores.")
        self.add_setting(form, "ignored_region", ignored_combo, label="Ignore")
        self.add_setting(form, "complete", create_option_control(get_option_specs(StudyOptions)["complete"]))
        annotator_list = CheckList(tooltip="Scores are the mean over annotators. Training uses the majority.")
        self.add_setting(form, "extra_ground_truths", annotator_list, label="More annotators")
        self.setLayout(make_column(form))

    def update_controls(self) -> None:
        form, settings, layer_sync = self.form, self.settings, self.session.layer_sync
        region_layers = [
            layer
            for layer in layer_sync.layers
            if isinstance(layer, Labels | Shapes) and layer != settings.ground_truth
        ]
        form["region"].set_items(make_layer_choices(region_layers, "everything"))
        form["ignored_region"].set_items(make_layer_choices(region_layers, "nothing"))
        reserved_layers = settings.ground_truth, settings.region, settings.ignored_region
        annotator_layers = [layer for layer in layer_sync.get_mask_layers() if layer not in reserved_layers]
        form["extra_ground_truths"].set_items(make_layer_choices(annotator_layers))
        form.set_row_visible("extra_ground_truths", annotator_layers and settings.ground_truth is not None)
        form.set_row_visible("complete", settings.image is not None and settings.image.multiscale)


def _list_downsample_choices(image: Layer | None) -> list[Choice]:
    if image is None:
        return [Choice(None, "automatic")]
    pixel_size = get_pixel_size(image)
    choices = [Choice(None, "automatic" if image.multiscale else "full")]
    factors = get_downsample_factors(image) if image.multiscale else _DOWNSAMPLE_FACTORS
    for level, factor in enumerate(factors):
        prefix = f"level {level}: " if image.multiscale else ""
        fraction = "full" if factor == 1 else f"1/{factor:.3g}"
        suffix = f" ({pixel_size * factor:.3g} µm per pixel)" if pixel_size else ""
        choices.append(Choice(factor, prefix + fraction + suffix))
    return [*choices, Choice("resolution", "a pixel size…")] if pixel_size else choices
