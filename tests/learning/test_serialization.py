import json

import numpy as np
import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury._utils.frozen_model import convert_validation_errors
from napari_segjury.learning.serialization import encode_floats
from napari_segjury.methods.registry import TRAINED_SPECS
from tests.learning.datasets import get_fit_result, make_sample, predict_mask


@pytest.mark.parametrize("key", TRAINED_SPECS)
def test_json_round_trip_preserves_the_prediction(key):
    model, (pixels, _) = get_fit_result(key).model, make_sample(10)
    loaded = type(model).model_validate_json(model.model_dump_json())
    assert (loaded.key, loaded.describe()) == (key, model.describe())
    np.testing.assert_array_equal(predict_mask(loaded, pixels), predict_mask(model, pixels))


@pytest.mark.parametrize(
    ("key", "path", "value"),
    [
        ("PIXEL", ("heads", "forests", 0, "features", 0), 10**6),
        ("PIXEL", ("heads", "forests", 0, "features", 0), 10**30),
        ("PIXEL", ("heads", "forests", 0, "features", 0), -1),
        ("PIXEL", ("heads", "forests", 0, "leaves"), encode_floats([1.0])),
        ("PIXEL", ("scout", "heads", "forests", 0, "thresholds"), "not base64"),
        ("PIXEL", ("heads", "lines", 0, "weights"), encode_floats([np.nan])),
        ("PIXEL", ("heads", "lines", 0, "weights"), encode_floats([1.0])),
        ("PIXEL", ("features", "signals", 0, "mix"), [1, 1]),
        ("PIXEL", ("features", "signals", 0, "detailed"), False),
        ("PIXEL", ("features", "with_hue"), True),
        ("PIXEL", ("reading", "ranges"), [[1, 1]]),
        ("DINO", ("scout", "line", "weights"), encode_floats([1.0])),
        ("DINO", ("scout", "colours", 0), [1, 0]),
        ("TUNED", ("enhancement", "source"), 2),
        ("TUNED", ("enhancement", "source"), "DAB"),
        ("TUNED", ("cut", "rule"), "MS"),
    ],
)
def test_corrupt_model_is_rejected_on_loading(key, path, value):
    model = get_fit_result(key).model
    parent = document = json.loads(model.model_dump_json())
    for name in path[:-1]:
        parent = parent[name]
    parent[path[-1]] = value
    with pytest.raises(InputError), convert_validation_errors():
        type(model).model_validate_json(json.dumps(document))
