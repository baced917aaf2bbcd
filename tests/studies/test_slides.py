import numpy as np
import pytest
import tifffile

import napari_segjury as sj
from tests.io.vendor_files import write_scn
from tests.studies.datasets import write_rectangles


@pytest.fixture
def directories(tmp_path):
    """Two slides at 0.5 µm with three dark squares each, of which two are annotated."""
    slides, annotations = tmp_path / "slides", tmp_path / "annotations"
    slides.mkdir()
    annotations.mkdir()
    for index in range(2):
        pixels = np.random.default_rng(index).integers(200, 230, (512, 768), np.uint8)
        for left in (64, 320, 576):
            pixels[128:256, left : left + 96] -= 120
        with tifffile.TiffWriter(slides / f"s{index}.tif") as tiff:
            tiff.write(pixels, tile=(128, 128), subifds=1, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
            tiff.write(pixels[::2, ::2], tile=(128, 128), subfiletype=1)
        rectangles = [(left, 128, left + 96, 256, "Tumour") for left in (64, 320)]
        rectangles += [(left - 32, 64, left + 160, 320, "Region") for left in (64, 320)]
        write_rectangles(annotations / f"s{index}.geojson", rectangles)
    return slides, annotations


def test_regions_become_samples_grouped_by_slide(directories):
    study = sj.study(*directories, methods="IMJ_OTSU", region_class="Region", resolution=2.0)
    assert study.images == ["s0 region 1", "s0 region 2", "s1 region 1", "s1 region 2"]
    assert list(study.scores.attrs["groups"].values()) == [0, 0, 1, 1]
    assert list(study.scores["DC"]) == [1] * 4
    assert study.open("s1 region 2").image.spatial_shape == (64, 48)
    assert (study.recipe.pixel_size, study.recipe.step.foreground) == (2.0, "dark")


def test_regions_can_be_separate_files(directories, tmp_path):
    (tmp_path / "regions").mkdir()
    write_rectangles(tmp_path / "regions" / "s1.geojson", [(0, 0, 256, 300, "Region*")])
    study = sj.study(*directories, methods="IMJ_OTSU", target="Tumour", regions=tmp_path / "regions")
    assert study.scores["DC"].to_dict() == {("s1", "IMJ_OTSU"): 1}
    assert list(study.unusable) == ["s0"]


def test_slide_without_regions_requires_complete(directories):
    with pytest.raises(ValueError, match="complete="):
        sj.study(*directories, methods="IMJ_OTSU")
    study = sj.study(*directories, methods="IMJ_OTSU", target="Tumour", complete=True)
    assert list(study.scores["DC"]) == [0.8, 0.8]


def test_regions_of_multi_region_slide_use_qupath_coordinates(tmp_path):
    pixels = np.full((256, 256, 3), 230, np.uint8)
    pixels[64:128, 64:160] = 90
    slide = write_scn(
        tmp_path / "a.scn", [(pixels, (0, left)) for left in (100, 1100, 1500)], pixels[::4, ::4]
    )
    rectangles = [(left + 64, 64, left + 160, 128, "Tumour") for left in (0, 1000)]
    rectangles += [(left + 16, 16, left + 240, 200, "Region*") for left in (0, 1000)]
    annotations = write_rectangles(tmp_path / "a.geojson", rectangles)
    study = sj.study([slide], [annotations], methods="IMJ_OTSU")
    assert study.scores["DC"][:, "IMJ_OTSU"].to_dict() == {"a [region1]": 1, "a [region2]": 1}
    assert (list(study.skipped), study.unusable) == (["a [region3]"], {})
