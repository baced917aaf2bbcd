"""Exporting results: as a recipe, a table, a Python script or a figure."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._utils.atomic_write import atomic_write
from .._utils.errors import InputError
from .._utils.types import Array
from ..evaluation.overlays import CLASS_ERROR, ERROR_COLORS, ERROR_NAMES
from ..image.image import has_frame_axis
from ..methods.registry import METHODS, list_groups
from ..methods.settings import MethodSettings
from ..metrics.registry import DEFAULT_RANKING_METRICS
from .image_source import WorkingImage
from .messages import format_primary_score
from .ranking import Ranking, Reference, get_run_channel
from .results import CandidateResult
from .tasks import TaskConverter

if TYPE_CHECKING:
    import pandas as pd

    from ..recipe.recipe import Recipe


_CONSOLE_INPUT_LINES = (
    "from napari_segjury.widgets import console",
    "",
    "# In napari's console: the image, ground truth and annotated region of the dock.",
    "image, truth, region = console.current_inputs(viewer)",
)

FIGURE_FORMATS = {".png": "PNG", ".svg": "SVG", ".pdf": "PDF"}

_PANEL_IMAGE_SIZE = 1000
_OUTLINE_WIDTH = 4
_COLUMN_COUNT = 3
_PANEL_WIDTH_INCHES = 2.35  # three panels fill a journal's page width
_MAX_PANELS = 6
_EDITABLE_TEXT_SETTINGS: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}


def build_recipe(
    result: CandidateResult,
    converter: TaskConverter,
    reference: Reference | None = None,
    *,
    calibrated: bool = False,
) -> Recipe:
    """Return the recipe that reproduces `TaskConverter.get_labels`, and checks new images against this one.

    With ``calibrated``, the threshold or cluster centers found on this image apply to every image.
    """
    from ..recipe.recipe import Recipe

    if result.step is None or result.packed_mask is None:
        raise InputError(
            f"{result.name} cannot be repeated on another image. Select a method, a trained model, "
            "or a majority vote of those."
        )
    source, image = converter.source, converter.source.image
    has_dense_labels = reference is not None and not reference.is_scribbles
    stack_axis = image.axes[-3:-2]
    recipe = Recipe.from_images(
        result.step,
        [image],
        [reference.ground_truth.consensus if reference and has_dense_labels else None],
        task=converter.get_output_task(result) or result.step.task,
        instances=converter.get_splitting(result),
        class_names=dict(converter.get_labels(result).class_names) if result.kind == "classes" else {},
        stack_axis=stack_axis if stack_axis in ("Z", "T") else None,
        downsample=1.0 if image.spacing else source.downsample,
    )
    return recipe.frozen([image]) if calibrated else recipe


def build_ranking_table(ranking: Ranking) -> pd.DataFrame:
    """Return one row per result, best first, with its rank, scores and polarity."""
    assert ranking.rank_table is not None
    if ranking.score_table is None:
        table = ranking.rank_table.reset_index().rename(columns={"rank": "guessed_rank"})
    else:
        table = ranking.score_table.loc[list(ranking.ranks)].reset_index()
        table.insert(ranking.score_table.index.nlevels, "rank", table["method"].map(ranking.ranks))
    table["foreground"] = [ranking.results[name].foreground for name in table["method"]]
    return table


def load_recipe(path: str | Path) -> Recipe:
    """Call `Recipe.load`. Its module imports every model, which would delay the opening of a dock."""
    from ..recipe.recipe import Recipe

    return Recipe.load(path)


def generate_script(
    source: WorkingImage, ranking: Ranking, selected: CandidateResult, ground_truth_path: Path | None
) -> str:
    """Return the script. It runs outside napari if the files on disk equal the working image and labels."""
    reference = ranking.reference
    method_results = {
        name: result
        for name, result in ranking.results.items()
        if result.settings and (name in METHODS or result.is_from_run)
    }
    layer_names = [name for name in ranking.ranks if ranking.results[name].origin == "layer"]
    needs_viewer = layer_names or selected.step is None
    loading_lines = [] if needs_viewer else _generate_loading_code(source, reference, ground_truth_path)
    lines = [
        "import napari_segjury as sj",
        *(["", *loading_lines] if loading_lines else _CONSOLE_INPUT_LINES),
    ]
    lines += ["", *_generate_mask_code(selected), ""]
    if len(method_results) > 1:
        lines += _generate_segment_all_code(method_results, source)
    else:
        lines.append(f"masks = {{{selected.name!r}: mask}}")
    if reference and reference.task == "instances":
        scripted_results = method_results if len(method_results) > 1 else {selected.name: selected}
        lines += _generate_splitting_code(scripted_results, reference.converter)
    if layer_names:
        lines.append(f"masks |= {{name: console.current_masks(viewer)[name] for name in {layer_names!r}}}")
    if reference or len(method_results) > 1:
        lines += _generate_ranking_code(ranking, source, has_region=not loading_lines)
    return "\n".join(lines) + "\n"


def _generate_loading_code(
    source: WorkingImage, reference: Reference | None, ground_truth_path: Path | None
) -> list[str]:
    """Return the lines that read the inputs from files, or none if the files differ from the inputs."""
    from ..io.images import read_image
    from ..io.labels import read_labels

    if source.path is None or source.downsample != 1:
        return []
    try:
        if not np.array_equal(read_image(source.path).pixels, source.image.pixels, equal_nan=True):
            return []
        lines = [f"image = sj.read_image({str(source.path)!r})"]
        if reference is None:
            return lines
        options: dict[str, Any] = {"kind": "classes"} if reference.task == "classes" else {}
        if (
            ground_truth_path
            and reference.region is None
            and len(reference.ground_truth.annotations) == 1
            and np.array_equal(
                read_labels(ground_truth_path, like=source.spatial_shape, **options), reference.labels
            )
        ):
            arguments = f"{str(ground_truth_path)!r}, like=image{_format_keyword_arguments(options)}"
            return [*lines, f"truth = sj.read_labels({arguments})"]
    except InputError:
        pass  # another plugin opened the file, or it has moved
    return []


def _generate_mask_code(result: CandidateResult) -> list[str]:
    if result.step is None:
        return [f"mask = console.current_masks(viewer)[{result.name!r}]"]
    voters = result.step.get_voters()
    calls = [_format_segment_call(voter) for voter in voters if isinstance(voter, MethodSettings)]
    if len(calls) < len(voters):
        return [
            f"# {result.title}: first save its recipe, under Apply.",
            'mask = sj.Recipe.load("recipe.json").apply(image)',
        ]
    if result.settings:
        return [f"# {result.title}", f"mask = {calls[0]}"]
    return [f"# {result.title}", "mask = sj.fuse([", *(f"    {call}," for call in calls), "])"]


def _generate_splitting_code(results: Mapping[str, CandidateResult], converter: TaskConverter) -> list[str]:
    parameters = {
        name: splitting.model_dump()
        for name, result in results.items()
        if result.packed_mask and (splitting := converter.get_splitting(result))
    }
    if not parameters:
        return []
    call = f"sj.split_touching({{}}, spacing={converter.source.spacing_um!r}, **parameters)"
    if has_frame_axis(converter.source.axes or ""):
        expression = f"np.stack([{call.format('frame')} for frame in masks[key]])"
    else:
        expression = call.format("masks[key]")
    return [
        "# The watershed of each method, as fitted in the dock.",
        "watersheds = {",
        *(f"    {name!r}: {values!r}," for name, values in parameters.items()),
        "}",
        *(["import numpy as np"] if expression.startswith("np.") else []),
        "for key, parameters in watersheds.items():",
        f"    masks[key] = {expression}",
    ]


def _generate_segment_all_code(results: Mapping[str, CandidateResult], source: WorkingImage) -> list[str]:
    options_by_method = {
        name: _get_method_options(result) for name, result in results.items() if name in METHODS
    }
    common_options = {
        key: value
        for key, value in next(iter(options_by_method.values())).items()
        if all(options.get(key) == value for options in options_by_method.values())
    }
    overrides = {
        name: {key: value for key, value in options.items() if key not in common_options}
        for name, options in options_by_method.items()
    }
    methods = _find_method_selection(results, source)
    arguments = _format_keyword_arguments(
        ({} if methods == "paper" else {"methods": methods}) | common_options
    )
    if not any(overrides.values()):
        return [f"masks = sj.segment_all(image{arguments})"]
    return [
        "# The methods whose polarity or settings differ from the common ones.",
        "overrides = {",
        *(f"    {name!r}: {options!r}," for name, options in overrides.items() if options),
        "}",
        f"masks = sj.segment_all(image, parameters=overrides{arguments})",
    ]


def _find_method_selection(results: Mapping[str, CandidateResult], source: WorkingImage) -> str | list[str]:
    """Return the group that selects exactly the methods of ``results``, or else their keys."""
    if not results.keys() <= METHODS.keys():  # only this group has variants
        return "all"
    preprocessing = next(result.settings.preprocessing for result in results.values() if result.settings)
    is_color = source.get_segmenter(preprocessing).is_color(preprocessing)
    applicable_specs = [spec for spec in METHODS.values() if spec.supports_input(is_color=is_color)]
    for group in dict.fromkeys(("paper", *list_groups())):
        if {spec.key for spec in applicable_specs if group in spec.groups} == results.keys():
            return group
    return [key for key in METHODS if key in results]


def _get_method_options(result: CandidateResult) -> dict[str, Any]:
    assert result.settings
    options = result.settings.to_options()
    if result.class_masks and result.packed_mask is result.class_masks.get_mask("auto"):
        options.pop("foreground", None)
    return options


def _generate_ranking_code(ranking: Ranking, source: WorkingImage, *, has_region: bool) -> list[str]:
    if (reference := ranking.reference) is None:
        channel = get_run_channel(ranking.results)
        arguments = "" if channel is None else f", channel={channel!r}"
        return [
            f"ranking = sj.rank_without_truth(image, masks{arguments})  # a guess",
            "print(ranking.head(10))",
        ]
    compare_arguments: dict[str, Any] = {}
    rank_arguments: dict[str, Any] = {}
    if source.spacing and set(source.spacing) != {1}:
        compare_arguments["spacing"] = source.spacing
    if (mode := reference.evaluator.options.mode) != "foreground":
        compare_arguments["mode"] = mode
    if reference.ranking_metrics != DEFAULT_RANKING_METRICS:
        compare_arguments["indices"] = list(dict.fromkeys([*reference.ranking_metrics, "MCC"]))
        rank_arguments["jury"] = list(reference.ranking_metrics)
    region_argument = ", region=region" if has_region and reference.region is not None else ""
    return [
        f"scores = sj.compare(truth, masks{region_argument}{_format_keyword_arguments(compare_arguments)})",
        f"ranking = sj.rank(scores{_format_keyword_arguments(rank_arguments)})",
        "print(ranking.head(10))",
    ]


def _format_segment_call(settings: MethodSettings) -> str:
    return f"sj.segment(image, {settings.method!r}{_format_keyword_arguments(settings.to_options())})"


def _format_keyword_arguments(arguments: Mapping[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in arguments.items())


def write_figure(path: Path, converter: TaskConverter, ranking: Ranking, selected: CandidateResult) -> None:
    """Write the figure in the format that the suffix of ``path`` names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    if path.suffix.lower() not in FIGURE_FORMATS:
        raise InputError(
            f"Cannot write a figure to {path}. Use one of the suffixes {', '.join(FIGURE_FORMATS)}."
        )
    source, panels = converter.source, _render_panels(converter, ranking, selected)
    row_count = math.ceil(len(panels) / _COLUMN_COUNT)
    height, width = panels[0][1].shape[:2]
    row_height_inches = _PANEL_WIDTH_INCHES * min(height / width, 2) + 0.45
    figure = Figure(
        figsize=(_COLUMN_COUNT * _PANEL_WIDTH_INCHES, row_count * row_height_inches + 0.3),
        layout="constrained",
    )
    for index, (title, rgb) in enumerate(panels):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, index + 1)
        axes.imshow(rgb, interpolation="antialiased")
        axes.set_title(f"{chr(ord('a') + index)}  {title}", loc="left", fontsize=7, parse_math=False)
        axes.set_axis_off()
    if source.spacing_um:
        _draw_scale_bar(figure.axes[0], source.spacing_um[-1] * source.spatial_shape[-1], width, height)
    if ranking.reference:
        handles = [
            Patch(color=ERROR_COLORS[kind], label=name)
            for kind, name in ERROR_NAMES.items()
            if kind != CLASS_ERROR or ranking.reference.evaluator.options.mode == "classes"
        ]
        figure.legend(
            handles=handles, loc="outside lower right", ncols=len(handles), fontsize=7, frameon=False
        )
    with atomic_write(path) as temporary_path, rc_context(_EDITABLE_TEXT_SETTINGS):
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=300)


def _render_panels(
    converter: TaskConverter, ranking: Ranking, selected: CandidateResult
) -> list[tuple[str, Array]]:
    """Return the title and the RGB pixels of each panel."""
    source = converter.source
    thumbnail, reference = source.render_thumbnail(_PANEL_IMAGE_SIZE), ranking.reference
    panels = [(source.name[:28], thumbnail.rgb)]
    if reference:
        title = "Object scribbles" if reference.is_scribbles else "Ground truth"
        panels.append(
            (title, converter.draw_labels(thumbnail, reference.ground_truth.consensus, _OUTLINE_WIDTH))
        )
        panels.append(
            (f"Errors of {selected.name}", thumbnail.draw_error_map(reference.compute_error_map(selected)))
        )
    distinct_results = [
        ranking.results[name]
        for name, duplicates in ranking.near_duplicates.items()
        if selected.name not in (name, *duplicates)
    ]
    for result in [selected, *distinct_results][: _MAX_PANELS - len(panels)]:
        rgb = converter.draw_labels(thumbnail, converter.get_labels(result), _OUTLINE_WIDTH)
        panels.append((_format_panel_title(ranking, result), rgb))
    return panels


def _format_panel_title(ranking: Ranking, result: CandidateResult) -> str:
    rank = ranking.ranks.get(result.name)
    rank_text = f"{'guessed rank' if ranking.basis == 'unsupervised' else 'rank'} {rank}" if rank else ""
    details = ", ".join(filter(None, (rank_text, format_primary_score(ranking, result.name))))
    return f"{result.title[:34]}\n{result.name[:24]}{details and ': '}{details}"


def _draw_scale_bar(axes: Any, width_um: float, width: int, height: int) -> None:
    """Draw the longest bar of 1, 2 or 5 times a power of ten that spans at most a quarter of ``width_um``."""
    max_length_um = width_um / 4
    power_of_ten = 10.0 ** math.floor(math.log10(max_length_um))
    length_um = max(factor * power_of_ten for factor in (1, 2, 5) if factor * power_of_ten <= max_length_um)
    left, right, y = 0.05 * width, (0.05 + length_um / width_um) * width, 0.94 * height
    axes.plot([left, right], [y, y], color="black", linewidth=4, solid_capstyle="projecting")
    axes.plot([left, right], [y, y], color="white", linewidth=2, solid_capstyle="butt")
    axes.text(
        (left + right) / 2,
        y - 0.04 * height,
        f"{length_um:g} µm",
        color="white",
        ha="center",
        fontsize=6,
        bbox={"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0},
    )
