import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from napari_segjury.image.label_image import LabelImage
from napari_segjury.workbench.operations import create_layer_result


@settings(deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=3, max_side=9)))
def test_binary_result_is_stored_losslessly_as_bits(mask):
    result = create_layer_result("mask", LabelImage(mask, "binary"))
    assert result.labels is None
    assert np.array_equal(result.mask, mask)
    assert result.packed_mask.area == mask.sum()
    for index in np.ndindex(mask.shape[:-2]):
        assert np.array_equal(result.packed_mask.unpack_plane(index), mask[index])
