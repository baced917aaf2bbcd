"""``segjury segment``."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._utils.atomic_write import check_outputs
from .._utils.errors import InputError, make_unknown_name_error
from ..io.formats import MASK_FORMATS, get_mask_suffix
from ..options import Channel, SegmentationOptions
from .options import OptionGroup, OutputDirectory, Overwrite
from .output import print_message, print_table, show_progress

if TYPE_CHECKING:
    from ..image.image import Image
    from ..image.label_image import LabelImage
    from ..methods.runner import StepResult
    from ..methods.settings import MethodSettings
    from ..methods.step import FeatureCache

_MIN_RANKED_MASKS = 3
_BOOLEAN_TEXTS = {"true": "1", "false": "0"}


def segment_image(
    image_path: Annotated[Path, typer.Argument(metavar="IMAGE", help="The image to segment.")],
    output: OutputDirectory,
    *,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            "-m",
            metavar="KEY",
            help="A key from `segjury methods`, a family, 'paper', or 'all' to include plugins. Repeats.",
        ),
    ] = None,
    image_key: Annotated[
        str | None,
        typer.Option(
            "--image", metavar="NAME|INDEX", help="The image to segment, if the file has several. From 0."
        ),
    ] = None,
    options: Annotated[SegmentationOptions, OptionGroup()],
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A method's parameter, as `segjury methods KEY` lists. Repeats.",
        ),
    ] = None,
    split: Annotated[
        bool,
        typer.Option(
            "--split", help="Split touching objects, drop those far smaller than the rest, and label each."
        ),
    ] = False,
    file_format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="|".join(MASK_FORMATS),
            help="geojson is for QuPath, and roi is a zip for ImageJ.",
        ),
    ] = "tif",
    overwrite: Overwrite = False,
) -> None:
    """Writes <stem>_<KEY>.tif for each. Without -m, every method runs, including those of plugins."""
    from .._utils.memory import reuse_freed_memory
    from .._utils.parallel import map_parallel
    from ..io.files import get_stem
    from ..io.images import read_image
    from ..io.labels import write_mask
    from ..methods.registry import get_plugin_failures
    from ..methods.runner import map_steps
    from ..methods.step import FeatureCache

    suffix = get_mask_suffix(file_format)
    image = read_image(image_path, image=int(image_key) if image_key and image_key.isdecimal() else image_key)
    cache = FeatureCache()
    try:
        steps = _build_steps(image, methods or ["all"], options, assignments or [], cache)
    except InputError as error:
        raise InputError(error.message.add_prefix(f"{image_path}: ")) from None
    if not methods or {"all", "plugins"} & set(methods):
        for reason in get_plugin_failures().values():
            print_message(reason)
    paths = {key: output / f"{get_stem(image_path)}_{key}{suffix}" for key in steps}
    check_outputs(paths.values(), inputs=[image_path], overwrite=overwrite)

    def discard_split(result: StepResult) -> tuple[StepResult, str]:
        return replace(result, split=None), result.polarity if result.split else ""

    reuse_freed_memory()
    with show_progress("Segmenting") as report_progress:
        results = map_steps(image, steps, discard_split, cache=cache, progress=report_progress)
    predictions = {key: result.labels for key, (result, _) in results.items() if result.labels is not None}
    failures = {key: result.failure for key, (result, _) in results.items() if result.failure is not None}
    if not predictions:
        raise InputError(next(iter(failures.values())).add_prefix(f"{image_path}: no method gave a mask. "))

    def write_prediction(key: str) -> None:
        labels = predictions[key]
        if split and labels.kind == "binary":
            labels = _split_objects(labels, as_volume=options.volume)
        write_mask(labels, paths[key])

    map_parallel(write_prediction, predictions)
    for key, reason in failures.items():
        paths[key].unlink(missing_ok=True)  # a mask of the overwritten run would be mistaken for a result
        print_message(reason, prefix=f"{key} gave no mask. ")
    polarities = {key: polarity for key, (_, polarity) in results.items()}
    _print_predictions(image, options.channel, steps, predictions, polarities)
    per_plane_keys = [key for key in predictions if not (options.volume and steps[key].spec.supports_3d)]
    if per_plane_keys and len(image.spatial_shape) > 2:
        keys_text = "all" if len(per_plane_keys) == len(predictions) else ", ".join(per_plane_keys)
        print_message(f"Ran plane by plane: {keys_text}.")
    print_message(f"Wrote {len(predictions)} mask{'s' * (len(predictions) > 1)} to {output}.")


def _split_objects(labels: LabelImage, *, as_volume: bool) -> LabelImage:
    """Return the watershed of binary ``labels``, without objects far smaller than the dominant ones."""
    from ..recipe.tasks import InstanceSplitting, measure_diameters

    instances = InstanceSplitting().label_instances(labels, as_volume=as_volume)
    diameters = measure_diameters(instances, as_volume=as_volume)
    splitting = InstanceSplitting.from_diameters(diameters, is_ground_truth=False)
    has_small_objects = (diameters < splitting.min_diameter).any()
    return splitting.label_instances(labels, as_volume=as_volume) if has_small_objects else instances


def _build_steps(
    image: Image,
    methods: list[str],
    options: SegmentationOptions,
    assignments: list[str],
    cache: FeatureCache,
) -> dict[str, MethodSettings]:
    """Return the settings of ``methods``. Each of ``assignments`` must set a parameter of at least one."""
    from ..methods.api import build_extra_candidates, select_method_settings
    from ..methods.settings import build_method_settings

    common_options = options.model_dump(exclude_unset=True)
    steps = select_method_settings(image, methods, common_options, cache=cache)
    parameters = [parameter for step in steps.values() for parameter in step.spec.parameters]
    parameter_names = [parameter.name for parameter in parameters]
    text_parameter_names = {parameter.name for parameter in parameters if parameter.choices}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            value = text if name in text_parameter_names else float(_BOOLEAN_TEXTS.get(text.lower(), text))
        except ValueError:
            raise InputError(f"--set needs NAME=NUMBER, true or false, not {assignment!r}.") from None
        if name not in parameter_names:
            raise make_unknown_name_error("parameter", name, parameter_names)
        common_options[name] = value
    if assignments:
        steps = build_method_settings(steps, common_options)
    return steps | build_extra_candidates(image, common_options, cache) if "all" in methods else steps


def _print_predictions(
    image: Image,
    channel: Channel,
    steps: Mapping[str, MethodSettings],
    predictions: Mapping[str, LabelImage],
    polarities: Mapping[str, str],
) -> None:
    import numpy as np

    masks = {key: labels.foreground for key, labels in predictions.items()}
    keys = list(masks)
    if len(masks) >= _MIN_RANKED_MASKS:
        from ..ranking.unsupervised import rank_without_truth

        ranking = rank_without_truth(image, masks, channel=channel)
        keys = list(ranking.index)
        typer.echo(f"Best first. {ranking.attrs['note']}")
    rows = [
        (key, steps[key].spec.title, polarities[key], f"{np.count_nonzero(masks[key]) / masks[key].size:.1%}")
        for key in keys
    ]
    print_table(("Method", "Name", "Objects are", "Area"), rows, text_column_count=3)
