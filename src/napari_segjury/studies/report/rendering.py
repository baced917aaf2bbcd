"""Rendering the report: its example images and its Jinja template."""

import base64
import platform
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from itertools import cycle
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..._utils.errors import InputError
from ..._utils.types import Array
from ...evaluation.candidates import format_candidate_name
from ...evaluation.overlays import (
    CLASS_ERROR,
    ERROR_COLORS,
    ERROR_NAMES,
    FALSE_NEGATIVE,
    FALSE_POSITIVE,
    MERGE_ERROR,
    SPLIT_ERROR,
    RgbColor,
    Thumbnail,
    classify_pixels,
    encode_jpeg,
    find_largest_plane,
    parse_hex_color,
)
from ...image.ground_truth import GroundTruth
from ...image.label_image import LabelImage
from ...methods.registry import METHOD_SPECS, VOTE_KEY
from ...methods.settings import MethodSettings
from ...metrics.registry import INDICES
from ...metrics.spec import format_score
from ...options import Task
from ...ranking.oriented_scores import MIN_RELATIVE_DICE
from ...ranking.significance import BOOTSTRAP_RESAMPLE_COUNT, MIN_TEST_PAIRS
from ..base_study import BaseStudy
from ..cache import get_library_versions
from ..dataset import Sample
from ..notes import format_class_name, format_count, format_name_list
from ..summary import build_summary
from .figures import MAX_DOTS

_THUMBNAIL_SIZE = 560
_TOP_CANDIDATE_COUNT = 5
_GROUND_TRUTH_COLOR: RgbColor = (0, 230, 118)
# Paul Tol's "vibrant" and "muted" palettes, without the green that marks a wrong class.
_CLASS_COLORS = (
    "#0077BB",
    "#EE7733",
    "#DDCC77",
    "#EE3377",
    "#33BBEE",
    "#332288",
    "#CC3311",
    "#999933",
    "#882255",
    "#BBBBBB",
)

_ERROR_KINDS_BY_TASK: dict[Task, tuple[int, ...]] = {
    "binary": (FALSE_NEGATIVE, FALSE_POSITIVE),
    "instances": (FALSE_NEGATIVE, FALSE_POSITIVE, SPLIT_ERROR, MERGE_ERROR),
    "classes": (CLASS_ERROR,),
}


class GalleryItem(NamedTuple):
    """An image with its ``caption``. If ``data_uri`` is empty, the caption includes the reason."""

    caption: str
    data_uri: str = ""


class ReportGallery:
    """Renders the examples of ``study``. They show `method`: that of the recipe, or else the winner."""

    def __init__(self, study: BaseStudy) -> None:
        self._study = study
        self.method = study.chosen or study.winner
        self.class_colors = dict(zip(study.class_values, cycle(_CLASS_COLORS)))
        self._load_sample = cache(partial(_load_sample_with_thumbnail, study))
        self._images_by_score = list(
            study.tables.primary_scores[self.method].sort_values(kind="stable").index
        )
        self.median_image = self._images_by_score[(len(self._images_by_score) - 1) // 2]

    def render_representative_images(self) -> list[tuple[str, list[GalleryItem]]]:
        """Return a title with the ground truth, outlines and errors for the best, median and worst image."""
        images = self._images_by_score
        roles = {self.median_image: "Median", images[0]: "Worst", images[-1]: "Best"}
        return [
            (
                f"{roles[image]} image: {image}" if len(images) > 1 else image,
                [*self._render_comparison(image, [self.method]), self._render_error_map(image)],
            )
            for image in sorted(roles, key=images.index, reverse=True)
        ]

    def render_top_candidates(self) -> list[GalleryItem]:
        """Return the ground truth and the highest-ranked methods on the median image."""
        return self._render_comparison(
            self.median_image, list(self._study.ranking.index[:_TOP_CANDIDATE_COUNT])
        )

    def render_vote_comparison(self) -> list[GalleryItem]:
        """Return the ground truth, the best single method and the vote on the median image."""
        best_method = next(name for name in self._study.ranking.index if name != VOTE_KEY)
        return self._render_comparison(self.median_image, [best_method, VOTE_KEY])

    def _render_comparison(self, image: str, methods: list[str]) -> list[GalleryItem]:
        return [
            self._render_ground_truth(image),
            *(self._render_outlines(image, method) for method in methods),
        ]

    def _render_ground_truth(self, image: str) -> GalleryItem:
        def draw_overlay(sample: Sample, thumbnail: Thumbnail) -> Array:
            return self._draw_labels(thumbnail, sample.truth, _GROUND_TRUTH_COLOR)

        return self._render_item("Ground truth", image, draw_overlay)

    def _render_outlines(self, image: str, method: str) -> GalleryItem:
        def draw_overlay(_: Sample, thumbnail: Thumbnail) -> Array:
            return self._draw_labels(thumbnail, self._study.get_labels(image, method).labels, None)

        metric = INDICES[self._study.tables.primary_metric]
        score, caption = self._study.scores[metric.key][image, method], format_candidate_name(method)
        if score >= 0:
            caption += f", {metric.title}\N{NO-BREAK SPACE}{score:.2f}"
        return self._render_item(caption, image, draw_overlay)

    def _render_error_map(self, image: str) -> GalleryItem:
        def draw_overlay(sample: Sample, thumbnail: Thumbnail) -> Array:
            return thumbnail.draw_error_map(
                self._compute_error_map(sample, self._study.get_labels(image, self.method))
            )

        return self._render_item("Errors", image, draw_overlay)

    def _render_item(
        self, caption: str, image: str, draw_overlay: Callable[[Sample, Thumbnail], Array]
    ) -> GalleryItem:
        try:
            sample, thumbnail = self._load_sample(image)
            rgb = thumbnail.dim_unannotated(draw_overlay(sample, thumbnail), sample.region)
        except InputError as error:
            return GalleryItem(f"{caption}. No image: {error}")
        return GalleryItem(caption, encode_data_uri("image/jpeg", encode_jpeg(rgb)))

    def _compute_error_map(self, sample: Sample, labels: LabelImage) -> Array:
        """Return the errors of ``labels``. Split and merged objects are errors only in an instance task."""
        if self._study.task == "instances":
            ground_truth = GroundTruth((sample.consensus,))
            return self._study.create_evaluator(replace(sample, ground_truth=ground_truth)).compute_error_map(
                labels
            )
        consensus = sample.ground_truth.consensus
        if self._study.task == "binary":
            return classify_pixels(consensus.foreground, labels.foreground, sample.region)
        is_wrong = consensus.labels != labels.labels  # 0 is a class like any other
        return np.uint8(CLASS_ERROR) * (is_wrong if sample.region is None else is_wrong & sample.region)

    def _draw_labels(self, thumbnail: Thumbnail, labels: Array, color: RgbColor | None) -> Array:
        """Outline the foreground or each object in ``color``, or tint each class in its own color."""
        if self._study.task != "classes":
            return thumbnail.draw_outlines(labels != 0 if self._study.task == "binary" else labels, color)
        colors = {value: parse_hex_color(color) for value, color in self.class_colors.items()}
        return thumbnail.draw_classes(labels, colors)


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode('ascii')}"


def _load_sample_with_thumbnail(study: BaseStudy, image: str) -> tuple[Sample, Thumbnail]:
    """Read the sample named ``image``. The thumbnail of a stack shows the plane with the most foreground."""
    sample = study.open(image)
    channel = None if sample.image.is_rgb else study.channel
    plane_index = find_largest_plane(sample.truth)
    return sample, Thumbnail.from_image(
        sample.image, sample.image.spatial_shape, _THUMBNAIL_SIZE, channel, plane_index
    )


def render_report(study: BaseStudy, figures: dict[str, str]) -> str:
    """Return the HTML report of ``study``, with ``figures`` (SVG source by name) embedded."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_score=format_score,
        format_p_value=_format_p_value,
        format_name=format_candidate_name,
        format_count=format_count,
        format_class_name=partial(format_class_name, class_names=study.class_names),
        format_name_list=format_name_list,
    )
    specs = [METHOD_SPECS[name] for name in study.ranking.index if name in METHOD_SPECS]
    return environment.get_template("report.html.jinja").render(
        study=study,
        summary=build_summary(study),
        tables=study.tables,
        ranking_metrics=[INDICES[key] for key in study.ranking.attrs["jury"]],
        primary_metric=INDICES[study.estimate.key],
        median_scores=study.tables.primary_scores.median(),
        figures={name: encode_data_uri("image/svg+xml", svg.encode()) for name, svg in figures.items()},
        gallery=ReportGallery(study),
        error_colors={ERROR_NAMES[kind]: ERROR_COLORS[kind] for kind in _ERROR_KINDS_BY_TASK[study.task]},
        fitted_settings={name: _describe_fitted_settings(study, name) for name in study.steps},
        failures=_group_by_key(
            ((method, reason), image) for (image, method), reason in study.failures.items()
        ),
        citations=_group_by_key((spec.citation, spec.key) for spec in specs if spec.citation),
        versions={"napari-segjury": version("napari-segjury"), "Python": platform.python_version()}
        | get_library_versions()
        | {spec.key: spec.version for spec in specs if spec.is_plugin and spec.version},
        min_relative_dice=f"{MIN_RELATIVE_DICE:.0%}",
        max_dots=MAX_DOTS,
        resample_count=BOOTSTRAP_RESAMPLE_COUNT,
        min_test_pairs=MIN_TEST_PAIRS,
    )


def _describe_fitted_settings(study: BaseStudy, name: str) -> str:
    step, details = study.steps[name], []
    if isinstance(step, MethodSettings) and not step.spec.is_plugin:
        details.append(step.foreground + ", scratches removed" * step.preprocessing.descratch)
    if splitting := study.splittings.get(name):
        details.append(f"depth {splitting.depth:g}, from {splitting.min_diameter:g} px")
    return ", ".join(details)


def _group_by_key[Key: Hashable](pairs: Iterable[tuple[Key, str]]) -> dict[Key, list[str]]:
    values_by_key = defaultdict(list)
    for key, value in pairs:
        values_by_key[key].append(value)
    return dict(values_by_key)


def _format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"
