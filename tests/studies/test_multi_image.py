"""Studies on files that have several images."""

import shutil

import numpy as np
import pytest
import tifffile

import napari_segjury as sj
from tests.shared import DATA, needs_data
from tests.studies.datasets import make_disc_dataset, make_disc_sample, write_rectangles

NAMES = ["well A/1", "well A/2", "well A/12"]


def write_series(path, arrays, names=NAMES):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for array, name in zip(arrays, names, strict=False):
            writer.write(array, metadata={"Name": name})
    return path


@pytest.fixture
def directories(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    return tmp_path / "images", tmp_path / "masks"


@pytest.mark.parametrize("layout", ["one file per image", "reordered series", "stack"])
def test_every_image_is_scored_against_its_own_mask(layout, directories):
    images, ground_truths = make_disc_dataset(3)
    write_series(directories[0] / "plate.ome.tif", images)
    if layout == "one file per image":
        for number, labels in zip((1, 2, 12), ground_truths, strict=True):
            tifffile.imwrite(directories[1] / f"plate_well_A_{number}_mask.tif", labels)
    elif layout == "reordered series":
        write_series(directories[1] / "plate.ome.tif", ground_truths[::-1], NAMES[::-1])
    else:
        tifffile.imwrite(directories[1] / "plate.tif", np.stack(ground_truths), photometric="minisblack")

    study = sj.study(*directories, methods="IMJ_OTSU", others={"copy": directories[1]})

    assert study.images == [f"plate [{name}]" for name in NAMES]
    assert not study.skipped
    assert list(study.scores["DC"][:, "copy"]) == [1, 1, 1]
    for name, image, labels in zip(study.images, images, ground_truths, strict=True):
        np.testing.assert_array_equal(study.open(name).image.pixels, image)
        np.testing.assert_array_equal(study.open(name).truth, labels)


def test_image_without_mask_is_listed(directories):
    images, ground_truths = make_disc_dataset(3)
    write_series(directories[0] / "plate.ome.tif", images)
    tifffile.imwrite(directories[1] / "plate_well_A_12.tif", ground_truths[2])
    study = sj.study(*directories, methods="IMJ_OTSU")
    assert study.images == ["plate [well A/12]"]
    assert list(study.skipped) == ["plate [well A/1]", "plate [well A/2]"]


def test_single_mask_belongs_to_only_image_of_its_shape(tmp_path):
    small, large = make_disc_sample(0), make_disc_sample(1, shape=(60, 80))
    path = write_series(tmp_path / "plate.ome.tif", [small[0], large[0]])
    study = sj.study([path], [large[1]], methods="IMJ_OTSU")
    assert (study.images, list(study.skipped)) == (["plate [well A/2]"], ["plate [well A/1]"])


def test_mask_that_fits_several_images_is_refused(tmp_path):
    images, ground_truths = make_disc_dataset(2)
    path = write_series(tmp_path / "plate.ome.tif", images)
    for mask in (ground_truths[0], write_rectangles(tmp_path / "plate.geojson", [(2, 2, 9, 9, "cell")])):
        with pytest.raises(ValueError, match=r"2 images, and it is unclear.*plate_well_A_1"):
            sj.study([path], [mask], methods="IMJ_OTSU")


def test_images_inherit_group_of_their_file(tmp_path):
    images, ground_truths = make_disc_dataset(4)
    paths = [write_series(tmp_path / f"p{start}.ome.tif", images[start : start + 2]) for start in (0, 2)]
    masks = [np.stack(ground_truths[start : start + 2]) for start in (0, 2)]
    study = sj.study(paths, masks, methods="IMJ_OTSU", groups=["mouse 1", "mouse 2"])
    assert (len(study.images), study.fold_count) == (4, 2)


@needs_data
def test_masks_that_apply_wrote_pair_with_scenes_of_czi(directories):
    shutil.copy(DATA / "formats/vendor/xyz__multiple_images.czi", directories[0])
    sj.apply_recipe(sj.Recipe(step={"kind": "method", "method": "IMJ_OTSU"}), *directories)
    study = sj.study(*directories, methods="IMJ_OTSU")
    assert list(study.scores["DC"]) == [1, 1]
