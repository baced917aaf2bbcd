import pickle

import pytest
from pydantic import model_validator

from napari_segjury._utils.errors import ErrorMessage, InputError, MethodFailed, look_up_name, render_message
from napari_segjury._utils.frozen_model import FrozenModel

FLAGS = {"background": "--background"}


def test_each_front_end_renders_its_own_option_names():
    error = InputError("Give the background value.", parameter=("background", "kind"))
    assert str(error) == error.message == "Give the background value (background=, kind=)."
    assert error.message.render(FLAGS.get) == "Give the background value (--background)."
    assert error.message.render({}.get) == "Give the background value."


def test_plain_strings_are_rendered_unchanged():
    assert render_message("a background=1.tif", FLAGS.get) == "a background=1.tif"


def test_parameters_survive_prefixing_reraising_and_pickling():
    error = MethodFailed(ErrorMessage("Give it.", "background").add_prefix("a.tif: "))
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is MethodFailed
    assert str(restored) == "a.tif: Give it (background=)."
    assert render_message(restored.message, FLAGS.get) == "a.tif: Give it (--background)."


def test_validation_keeps_the_parameters_of_a_nested_error():
    class InvalidModel(FrozenModel):
        @model_validator(mode="after")
        def raise_input_error(self):
            raise InputError("Give it.", parameter="background")

    with pytest.raises(InputError) as raised:
        InvalidModel.from_fields()
    assert raised.value.message.parameters == ("background",)


def test_unknown_name_error_suggests_the_closest_name():
    with pytest.raises(InputError, match="Did you mean 'IMJ_OTSU'"):
        look_up_name("method", "otsu", {"IMJ_OTSU": 1, "MS": 2})
