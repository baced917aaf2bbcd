import numpy as np
import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import RGB, Image, as_image, has_depth_axis, infer_axes
from napari_segjury.image.label_image import LabelImage


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((5, 6), None, "YX"),
        ((2, 5, 6), (1, 1), "QYX"),
        ((2, 5, 6), (2, 1, 1), "ZYX"),
        ((2, 2, 5, 6), (2, 1, 1), "QZYX"),
    ],
)
def test_default_axes(shape, spacing, expected):
    assert Image(np.zeros((*shape, 3)), RGB, spacing).axes == expected
    assert LabelImage(np.zeros(shape, bool), "binary", spacing=spacing).axes == expected


@pytest.mark.parametrize("axes", ["YX", "TZYX", "YXT", "CYX", "tyx"])
def test_invalid_axes_raise(axes):
    with pytest.raises(InputError, match="invalid for 3 dimensions"):
        Image(np.zeros((2, 5, 6)), axes=axes)


def test_time_axis_has_no_spacing_and_no_depth():
    assert Image(np.zeros((2, 5, 6)), spacing=(9, 2, 1), axes="TYX").spacing == (2, 1)
    assert [has_depth_axis(axes) for axes in ("YX", "TYX", "QYX", "TZYX")] == [False, False, True, True]


@pytest.mark.parametrize(
    ("axes", "frame_axes", "spacing"), [("TZYX", "ZYX", (3, 2, 1)), ("QTYX", "QYX", (2, 1))]
)
def test_frames_are_taken_along_the_time_axis(axes, frame_axes, spacing):
    pixels = np.arange(180).reshape(2, 3, 5, 6)
    image = Image(pixels, spacing=(3, 2, 1), axes=axes)
    for source in (image, LabelImage.from_image(pixels, "instances", image)):
        frames = list(source.iter_frames())
        assert np.array_equal(frames, np.moveaxis(pixels, axes.index("T"), 0))
        assert {(frame.axes, frame.spacing) for frame in frames} == {(frame_axes, spacing)}


def test_volume_is_one_frame_and_its_planes_lose_the_z_spacing():
    image = Image(np.zeros((2, 5, 6)), spacing=(3, 2, 1))
    assert [frame.shape for frame in image.iter_frames()] == [(2, 5, 6)]
    plane = image.get_subimage((1,))
    assert (plane.axes, plane.spacing) == ("YX", (2, 1))


def test_channel_axis_is_removed_from_the_axes():
    assert as_image(Image(np.zeros((4, 2, 5, 6)), axes="TQYX"), channel_axis=1).axes == "TYX"
    assert [infer_axes(axes) for axes in ("IYX", "ZTYX", "TTYX")] == ["QYX", "QTYX", "TQYX"]
