"""The titles of candidates."""

import napari_segjury as sj
from napari_segjury.evaluation.candidates import format_candidate_name


def test_name_is_shown_with_its_title_if_it_has_one():
    assert format_candidate_name("IMJ_OTSU") == f"{sj.METHODS['IMJ_OTSU'].title} [IMJ_OTSU]"
    assert format_candidate_name("cellpose") == "cellpose"
    assert format_candidate_name("STAPLE 1", "STAPLE") == "STAPLE [STAPLE 1]"
