import inspect
from typing import Literal, get_args, get_origin

import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury import options
from napari_segjury._utils.errors import InputError
from napari_segjury.methods.postprocessing import MAX_SMALL_OBJECT_AREA
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.options import LabelOptions, ScoringOptions, SegmentationOptions, StudyOptions


@pytest.mark.parametrize(
    ("function_name", "model"),
    [
        ("compare", ScoringOptions),
        ("study", StudyOptions),
        ("apply_recipe", options.ApplyOptions),
        ("fuse", options.FusionOptions),
    ],
)
def test_api_defaults_equal_the_model_defaults(function_name, model):
    parameters = inspect.signature(getattr(sj, function_name)).parameters
    defaults = model().model_dump()
    if "options" in parameters:  # **options takes the other fields
        defaults = {name: value for name, value in defaults.items() if name in parameters}
    assert defaults
    assert {name: parameters[name].default for name in defaults} == defaults


def test_method_defaults_equal_the_model_defaults():
    settings = MethodSettings.from_options("IMJ_OTSU", **SegmentationOptions().model_dump())
    assert settings == MethodSettings(method="IMJ_OTSU")


@pytest.mark.parametrize("model", [StudyOptions, SegmentationOptions, ScoringOptions, options.FusionOptions])
def test_every_literal_value_has_a_labelled_choice(model):
    for field_name, field in model.model_fields.items():
        spec = options.get_option_specs(model).get(field.alias or field_name)
        if spec and spec.has_fixed_choices:
            literal = (
                field.annotation if get_origin(field.annotation) is Literal else get_args(field.annotation)[0]
            )
            assert {choice.value for choice in spec.choices} - {None} == set(get_args(literal))


def test_light_cleanup_description_states_the_actual_area():
    light_choice = options.get_option_specs(SegmentationOptions)["cleanup"].choices[0]
    assert f"up to {MAX_SMALL_OBJECT_AREA} pixels" in light_choice.description


def test_numpy_values_and_iterables_are_accepted():
    scoring = ScoringOptions.from_fields(indices={"DC": 0}, spacing=np.ones(2), target=[np.uint8(2)])
    assert (scoring.metrics, scoring.spacing, scoring.target) == (("DC",), (1, 1), (2,))


@pytest.mark.parametrize("fields", [{"iou": 0}, {"band": float("nan")}, {"spacing": "wide"}, {"target": 1.5}])
def test_invalid_value_names_its_option(fields):
    with pytest.raises(InputError) as error:
        ScoringOptions.from_fields(**fields)
    assert error.value.message.parameters == tuple(fields)


def test_select_fields_ignores_other_options_and_none():
    study_options = StudyOptions.from_fields(smooth=2, target="Tumor", jury="objects")
    assert SegmentationOptions.select_fields(study_options) == SegmentationOptions(smooth=2)
    assert LabelOptions.select_fields(study_options) == LabelOptions(target="Tumor")
