"""``segjury fuse``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._utils.atomic_write import check_outputs
from .._utils.errors import InputError
from ..options import FusionOptions, LabelOptions
from .options import LikeImage, MaskPaths, OptionGroup, Overwrite
from .output import print_error, print_message

if TYPE_CHECKING:
    from ..image.image import Image
    from ..image.label_image import LabelImage


def fuse_masks(
    masks: MaskPaths,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .tif, .png, .geojson (QuPath) or .zip (ImageJ)."
        ),
    ],
    *,
    options: Annotated[FusionOptions, OptionGroup()],
    agreement: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write how many masks give each pixel's most frequent label."),
    ] = None,
    like: LikeImage = None,
    label_options: Annotated[LabelOptions, OptionGroup(exclude=("ignore", "region_class", "fit"))],
    overwrite: Overwrite = False,
) -> None:
    """Writes one mask. Classes are matched by name or colour, and objects by overlap."""
    import numpy as np

    from ..fusion.fuse import FusionInput, compute_modal_count, fuse_label_images
    from ..image.label_image import LabelImage
    from ..io.images import read_image
    from ..io.labels import check_mask_suffix, write_mask
    from .mask_files import expand_mask_path

    files = [file for path in masks for file in expand_mask_path(path)]  # a repeated file votes again
    output_paths = [output, agreement] if agreement else [output]
    for path in output_paths:
        check_mask_suffix(path)
    if agreement and agreement.resolve() == output.resolve():
        raise InputError("--agreement needs another file than --output.")
    check_outputs(output_paths, inputs=[*files, like] if like else files, overwrite=overwrite)

    if options.mode == "classes" and label_options.kind is None:
        label_options = label_options.replace(kind="classes")
    voters = _read_input_masks(files, read_image(like) if like else None, dict(label_options))
    fusion_input = FusionInput.from_masks(voters, options.mode, options.method)
    consensus = fuse_label_images(fusion_input, options.method)
    write_mask(consensus, output)
    modal_counts = compute_modal_count(fusion_input)
    if agreement:
        write_mask(LabelImage.from_image(modal_counts, "regions", consensus), agreement)
    title = "majority vote" if options.method == "majority" else "STAPLE estimate"
    file_names = ", ".join(file.name for file in files)
    typer.echo(f"Wrote {output}: the {title} on the {fusion_input.mode}, from {file_names}.")
    typer.echo(f"They differ on {np.mean(modal_counts < len(voters)):.1%} of the pixels.")
    if options.method == "majority" and len(voters) % 2 == 0:
        print_message("With an even number of masks, a tie is background.")


def _read_input_masks(
    files: list[Path], image: Image | None, label_options: dict[str, Any]
) -> list[LabelImage]:
    """Read every mask, or report every invalid file and exit: omitting a voter would change the vote."""
    from ..image.label_image import infer_spatial_shape
    from ..io.labels import resolve_shared_background
    from .mask_files import read_first_raster_mask, read_masks

    label_options = resolve_shared_background(label_options, files)
    like = image or read_first_raster_mask(files, **label_options)
    expected_shape = like and infer_spatial_shape(like)
    voters, has_errors = [], False
    for path in files:
        try:
            for mask in read_masks(path, like, **label_options):
                if expected_shape and mask.labels.shape != expected_shape:
                    raise InputError(
                        f"{path} has shape {mask.labels.shape}, not {expected_shape} like the others."
                    )
                voters.append(mask)
                for note in mask.notes:
                    print_message(note)
        except InputError as error:
            print_error(error.message)
            has_errors = True
    if has_errors:
        raise typer.Exit(1)
    if image is None:
        return voters
    return [replace(voter, spacing=image.spacing or voter.spacing, axes=image.axes) for voter in voters]
