"""Whole slides in a study: each annotated region becomes a sample, and all are read at one resolution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._utils.errors import InputError
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.tiling import PixelWindow
from ..io.formats import is_annotation_file
from ..io.labels import read_annotations
from ..io.polygons import AnnotationSet
from ..io.slide_reader import is_slide, open_slide
from ..io.slides import Slide
from ..options import LabelOptions
from .dataset import MaskReader, SampleSource
from .inputs import SourceCollection


@dataclass(frozen=True, eq=False, kw_only=True)
class SlideRegionSource(SampleSource):
    """A ``window`` of a slide, whose masks are polygons in full-resolution coordinates."""

    window: PixelWindow
    downsample: float

    def open_image(self) -> tuple[Image, MaskReader]:
        slide = open_slide(self.image, self.image_index)
        crop = slide.read_region(self.window, self.downsample)

        def read_mask(mask: Any, options: Mapping[str, Any]) -> list[LabelImage]:
            labels = _read_slide_annotations(mask, slide).rasterize_window(
                crop.image.spatial_shape,
                LabelOptions.from_fields(**options),
                origin=crop.offset,
                downsample=crop.scale,
            )
            return [labels]

        return crop.image, read_mask


def expand_slide_regions(
    collection: SourceCollection, *, resolution: float | None, complete: bool
) -> SourceCollection:
    """Replace each slide whose ground truth is polygons with one source per region, all in one group.

    ``resolution`` is in µm per pixel. If ``complete``, a slide without regions is one region.
    """
    slides: dict[SampleSource, tuple[Slide, list[PixelWindow]]] = {}
    unusable: dict[str, str] = {}
    unpaired: dict[str, str] = {}
    for source in filter(_is_annotated_slide, collection.sources):
        try:
            slide = open_slide(source.image, source.image_index)
            if resolution is not None:
                slide.compute_downsample(resolution)
            if windows := _find_annotated_windows(source, slide, complete=complete):
                slides[source] = slide, windows
            else:
                unpaired[source.name] = "No annotated region lies on it."
        except InputError as error:
            unusable[source.name] = error.message
    if resolution is not None and not (slides or unusable or unpaired):
        raise InputError(
            "A resolution applies to slides with polygon annotations, and there are none. Leave it unset.",
            parameter="resolution",
        )
    downsamples = dict(zip(slides, _compute_downsamples(list(slides.values()), resolution), strict=True))
    sources: list[SampleSource] = []
    for source in collection.sources:
        if source in slides:
            sources += _make_region_sources(source, slides[source][1], downsamples[source])
        elif source.name not in unusable and source.name not in unpaired:
            sources.append(source)
    return SourceCollection(sources, collection.unusable | unusable, collection.unpaired | unpaired)


def _is_annotated_slide(source: SampleSource) -> bool:
    return (
        isinstance(source.image, Path)
        and _is_annotation_file(source.ground_truths[0])
        and is_slide(source.image, source.image_index)
    )


def _find_annotated_windows(source: SampleSource, slide: Slide, *, complete: bool) -> list[PixelWindow]:
    if source.region is None:
        annotations = _read_slide_annotations(source.ground_truths[0], slide)
        boxes = annotations.get_bounding_boxes(source.label_options.get("region_class"))
    else:
        annotations = _read_slide_annotations(source.region, slide)
        boxes = annotations.get_bounding_boxes(tuple(annotations.class_names) or None)
    if len(boxes):
        windows = [PixelWindow(*map(math.floor, box[:2]), *map(math.ceil, box[2:])) for box in boxes]
        if source.image_index is None:
            return windows
        # The other regions lie on the other images of the file.
        return [item for item in windows if item.intersect(PixelWindow.from_shape(slide.spatial_shape)).area]
    if complete:
        return [PixelWindow.from_shape(slide.spatial_shape)]
    raise InputError(
        "It has no annotated regions, and unannotated tissue must not count as background. Set the class of "
        "the region polygons, pass region files, or declare that the slide is fully annotated.",
        parameter=("region_class", "regions", "complete"),
    )


def _compute_downsamples(
    slides: list[tuple[Slide, list[PixelWindow]]], resolution: float | None
) -> list[float]:
    """Return the factor that brings each slide to ``resolution``, by default that of the largest region."""
    if not slides:
        return []
    min_downsamples = [max(map(slide.choose_downsample, windows)) for slide, windows in slides]
    pixel_sizes = [slide.pixel_size or 0.0 for slide, _ in slides]
    if not all(pixel_sizes):
        return [max(min_downsamples)] * len(slides)
    resolution = resolution or max(
        pixel_size * downsample for pixel_size, downsample in zip(pixel_sizes, min_downsamples, strict=True)
    )
    return [slide.compute_downsample(resolution) for slide, _ in slides]


def _make_region_sources(
    source: SampleSource, windows: list[PixelWindow], downsample: float
) -> list[SlideRegionSource]:
    fields: dict[str, Any] = vars(source) | {"group": source.image if source.group is None else source.group}
    del fields["name"]
    return [
        SlideRegionSource(
            **fields,
            name=f"{source.name} region {number}" if len(windows) > 1 else source.name,
            window=window,
            downsample=downsample,
        )
        for number, window in enumerate(windows, start=1)
    ]


def _is_annotation_file(mask: Any) -> bool:
    return isinstance(mask, Path) and is_annotation_file(mask)


def _read_slide_annotations(mask: Any, slide: Slide) -> AnnotationSet:
    if not _is_annotation_file(mask):
        raise InputError(
            "The slide's ground truth is polygons, so its regions and other masks must be GeoJSON or ImageJ "
            "ROIs too."
        )
    return read_annotations(mask).set_image_offset(slide.offset)
