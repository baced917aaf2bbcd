import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_segjury.image.tiling import list_balanced_tiles, list_tiles, pad_to_alignment

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(SHAPES, st.integers(4, 25), st.integers(0, 4), st.integers(1, 5), st.integers(0, 5))
def test_tiled_filter_equals_untiled_filter(shape, tile_size, halo, alignment, shift):
    plane = np.random.default_rng(0).random(shape)
    aligned_tiles = list_tiles(shape, tile_size, halo, alignment=alignment, shift=shift)
    assert not np.any([(tile.padded.top % alignment, tile.padded.left % alignment) for tile in aligned_tiles])
    for tiles in (aligned_tiles, list_balanced_tiles(shape, tile_size, halo)):
        result = np.zeros(shape)
        for tile in tiles:
            assert max(tile.core.spatial_shape) <= tile_size
            filtered = ndimage.maximum_filter(plane[tile.padded.slices], 2 * halo + 1)
            result[tile.core.slices] += filtered[tile.inner_slices]
        assert np.array_equal(result, ndimage.maximum_filter(plane, 2 * halo + 1))


def test_balanced_tiles_have_nearly_equal_sizes():
    assert [tile.core.spatial_shape for tile in list_balanced_tiles((11, 4), 10, 2)] == [(6, 4), (5, 4)]


def test_pad_to_alignment_repeats_the_edge():
    pixels = np.arange(24).reshape(3, 4, 2)
    assert np.array_equal(pad_to_alignment(pixels, 4), pixels[[0, 1, 2, 2]])
