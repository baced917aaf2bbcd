"""Padding, non-finite pixels, other bit depths and swapped channels, on whole images and on slides."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage import filters

import napari_segjury as sj
from napari_segjury.image.image import as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.methods.settings import MethodSettings
from tests.batch.slides.conftest import small_blocks  # noqa: F401
from tests.io.slides.generated import write_tiff
from tests.recipe.cells import make_cell_recipe, make_cells, make_step
from tests.shared import compute_dice

CELLS, LABELS = make_cells(5)
CONVERSIONS = {
    "8 bits": lambda pixels: (pixels // 8).astype(np.uint8),
    "8 bits stretched": lambda pixels: np.interp(pixels, (140, 1060), (0, 255)).astype(np.uint8),
    "16 bits": lambda pixels: pixels * 16,
    "fewer bits": lambda pixels: pixels // 4,
    "float from 0 to 1": lambda pixels: pixels / 65535,
    "float to the maximum": lambda pixels: (pixels / pixels.max()).astype(np.float32),
}


@pytest.mark.parametrize("key", ["IMJ_OTSU", "RG_20", "TUNED", "PIXEL"])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_other_bit_depth_gives_same_objects(key, conversion):
    recipe = make_cell_recipe(key)
    assert compute_dice(recipe.apply(CELLS), recipe.apply(CONVERSIONS[conversion](CELLS))) > 0.95


@pytest.mark.parametrize("method", ["IMJ_OTSU", "KM_GRAY"])
def test_frozen_recipe_refuses_other_units_but_not_other_samples(method):
    recipe = sj.Recipe(step=MethodSettings(method=method)).frozen([CELLS])
    for convert in CONVERSIONS.values():
        with pytest.raises(sj.InputError, match="another bit depth"):
            recipe.apply(convert(CELLS))
    for pixels in (
        CELLS.astype(np.float32),
        CELLS.astype(np.int32),
        *(make_cells(1, signal=signal)[0] for signal in (100, 20_000)),
    ):
        np.testing.assert_array_equal(recipe.apply(pixels), recipe.step.predict(sj.Image(pixels)).labels)


def test_frozen_recipe_refuses_or_rescales_another_bit_depth(tmp_path):
    image, labels = make_cells(0)
    recipe = sj.Recipe(step=MethodSettings(method="IMJ_OTSU")).frozen([image])
    tifffile.imwrite(tmp_path / "eight_bit.tif", (image // 8).astype(np.uint8))
    batch = sj.apply_recipe(recipe, tmp_path / "eight_bit.tif", tmp_path / "output")
    assert batch.failures or batch.measurements.object_count[0] == labels.max()


def test_freezing_ignores_empty_images():
    recipe, control = make_cell_recipe("IMJ_OTSU"), make_cells(0, count=0)[0]
    assert recipe.frozen([control, CELLS, control]) == recipe.frozen([CELLS])
    with pytest.raises(sj.InputError, match="only noise"):
        recipe.frozen([control])


@pytest.mark.parametrize("key", ["IMJ_OTSU", "KM_GRAY", "VOTE", "TUNED", "PIXEL", "plugin"])
def test_non_finite_pixels_change_no_count(plugin_registry, key):
    if key == "plugin":
        sj.register_method("OWN", lambda pixels: pixels > filters.threshold_otsu(pixels), version="1")
        recipe = sj.Recipe(step=MethodSettings(method="OWN"), task="instances")
    else:
        recipe = make_cell_recipe(key, "instances")
    pixels = CELLS.astype(np.float32)
    for label, value in enumerate((np.nan, np.inf, -np.inf), start=1):
        row, column = np.argwhere(label == LABELS).mean(axis=0).astype(int)
        pixels[row : row + label, column : column + label] = value
    instances = recipe.apply(pixels)
    assert instances.max() == LABELS.max()
    assert not instances[~np.isfinite(pixels)].any()
    assert compute_dice(LABELS > 0, instances > 0) > 0.9


@pytest.mark.parametrize("key", ["IMJ_OTSU", "KM_GRAY", "TUNED"])
@pytest.mark.parametrize("value", [0, 65535])
@pytest.mark.parametrize("layout", ["side", "most", "corner", "frame"])
def test_padding_enters_no_histogram(key, value, layout):
    pixels, labels = make_cells(1, shape=(320, 320), count=40, background=600, signal=600)
    padding = np.full(pixels.shape, layout == "frame")
    window = {
        "side": np.s_[:, :120],
        "most": np.s_[:240],
        "corner": np.s_[:160, :200],
        "frame": np.s_[40:-40, 40:-40],
    }
    padding[window[layout]] = layout != "frame"
    pixels[padding], labels[padding] = value, 0
    mask = make_cell_recipe(key).apply(pixels)
    assert not mask[padding].any()
    assert compute_dice(labels > 0, mask) > 0.9


@pytest.mark.parametrize(("angle", "reshape"), [(7, True), (30, True), (45, False), (20, False)])
def test_zeros_around_rotated_image_are_padding(angle, reshape):
    pixels, labels = make_cells(1, background=2000, signal=600)
    mask = make_cell_recipe("IMJ_OTSU").apply(ndimage.rotate(pixels, angle, reshape=reshape, order=1))
    assert compute_dice(ndimage.rotate(labels, angle, reshape=reshape, order=0) > 0, mask) > 0.9


def test_padded_control_is_empty():
    pixels = np.pad(make_cells(0, count=0)[0], ((0, 100), (60, 0)))
    assert not make_cell_recipe("IMJ_OTSU").apply(pixels).any()


def test_zero_background_of_annotated_rectangle_is_not_padding():
    pixels = np.pad(make_cells(0, count=0, shape=(80, 120))[0], 60)
    recipe = sj.Recipe.from_images(
        make_step("IMJ_OTSU"), [sj.Image(pixels)], [LabelImage(pixels > 0, "binary")]
    )
    np.testing.assert_array_equal(recipe.apply(pixels), pixels > 0)


def test_nan_in_another_channel_changes_no_label():
    pixels = np.stack([CELLS, CELLS], axis=-1).astype(np.float32)
    step = MethodSettings.from_options("IMJ_OTSU", channel=0)
    recipe = sj.Recipe.from_images(step, [sj.Image(pixels, ("DAPI", "GFP"))], task="instances")
    expected = recipe.apply(pixels)
    pixels[LABELS == 1, 1] = np.nan
    np.testing.assert_array_equal(recipe.apply(pixels), expected)


def make_two_channels(seed, reporter_signal=300):
    nuclei, labels = make_cells(seed)
    spots = make_cells(seed + 50, count=60, radius=3, signal=reporter_signal, background=100)[0]
    return np.stack([nuclei, spots], axis=-1), labels


@pytest.mark.parametrize("names", [("channel 0", "channel 1"), ("DAPI", "GFP")])
def test_swapped_channels_are_refused(names):
    pixels, labels = make_two_channels(0)
    step = MethodSettings.from_options("IMJ_OTSU", channel=0)
    recipe = sj.Recipe.from_images(step, [sj.Image(pixels, names)], [LabelImage(labels, "instances")])
    for reporter_signal in (0, 300, 800, 8000):
        pixels, labels = make_two_channels(1, reporter_signal)
        assert compute_dice(labels > 0, recipe.apply(pixels)) > 0.95
    swapped = make_two_channels(1)[0][..., ::-1]
    for variant in (swapped, swapped * 16):
        with pytest.raises(sj.InputError, match="look swapped"):
            recipe.apply(variant)


def test_swapped_colors_are_refused_only_if_the_step_depends_on_them():
    pixels, labels = make_two_channels(0)
    rgb = np.stack([pixels[..., 1] // 8, pixels[..., 1] // 16, pixels[..., 0] // 5], axis=-1).astype(np.uint8)

    def apply_to_bgr(**options):
        step = MethodSettings.from_options("IMJ_OTSU", **options)
        return sj.Recipe.from_images(step, [as_image(rgb)], [LabelImage(labels, "instances")]).apply(
            rgb[..., ::-1]
        )

    assert apply_to_bgr().any()
    with pytest.raises(sj.InputError, match=r"look swapped.*red like blue"):
        apply_to_bgr(channel="blue")


def apply_to_slide(recipe, pixels, directory):
    batch = sj.apply_recipe(recipe, write_tiff(directory / "s.tif", pixels, None), directory / "output")
    return batch.failures or tifffile.imread(directory / "output" / "s_mask.tif") > 0


@pytest.mark.usefixtures("small_blocks")
class TestSlides:
    @pytest.mark.parametrize("key", ["IMJ_OTSU", "VOTE", "TUNED", "RG_20"])
    @pytest.mark.parametrize("noise", [0, 60])
    def test_empty_slide_stays_empty(self, tmp_path, key, noise):
        pixels = make_cells(0, shape=(800, 800), count=0, noise=noise)[0]
        assert not apply_to_slide(make_cell_recipe(key), pixels, tmp_path).any()

    def test_sparse_slide_gives_its_cells(self, tmp_path):
        pixels, labels = make_cells(0, shape=(1200, 1200), count=2, signal=200)
        assert compute_dice(labels > 0, apply_to_slide(make_cell_recipe("IMJ_OTSU"), pixels, tmp_path)) > 0.9

    def test_inside_of_large_object_is_kept(self, tmp_path):
        pixels = make_cells(0, shape=(1600, 1600), count=0)[0]
        expected = np.pad(np.ones((1000, 1000), bool), 300)
        pixels[expected] += 800
        np.testing.assert_array_equal(
            apply_to_slide(make_cell_recipe("IMJ_OTSU"), pixels, tmp_path), expected
        )

    def test_frozen_recipe_refuses_another_bit_depth(self, tmp_path):
        pixels = make_cells(0, shape=(800, 800), count=100)[0] * 16
        (failure,) = apply_to_slide(make_cell_recipe("IMJ_OTSU").frozen([CELLS]), pixels, tmp_path).values()
        assert "another bit depth" in failure


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("layout", ["image", "slide", "volume"])
def test_binary_recipe_counts_no_small_components(tmp_path, layout):
    pixels, labels = make_cells(2, shape=(800, 800), count=150)
    pixels[labels == 0] = 200
    for offset in np.ndindex(4, 4):
        pixels[offset[0] :: 40, offset[1] :: 40] = 1000  # between the discs
    step = MethodSettings(method="IMJ_OTSU", cleanup="none")
    recipe = sj.Recipe.from_images(step, [sj.Image(CELLS)], [LabelImage(LABELS, "instances")])
    if layout == "slide":
        write_tiff(tmp_path / "a.tif", pixels, None)
    elif layout == "volume":
        tifffile.imwrite(tmp_path / "a.tif", pixels[None].repeat(2, 0)[:, :-1], metadata={"axes": "ZYX"})
        recipe = recipe.replace(reference=recipe.reference.replace(min_diameter=8))
    else:
        tifffile.imwrite(tmp_path / "a.tif", pixels)
    batch = sj.apply_recipe(recipe.frozen([CELLS]), tmp_path / "a.tif", tmp_path / "output")
    assert batch.measurements.object_count.tolist() == [150]
    assert tifffile.imread(tmp_path / "output" / "a_mask.tif")[..., 41, 41].all()
