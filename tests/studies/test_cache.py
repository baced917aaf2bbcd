import gc

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

import napari_segjury as sj
from napari_segjury.methods.segmenter import Segmenter
from napari_segjury.studies import cache as cache_module
from napari_segjury.studies.cache import RecordCache, decode_arrays, decode_metadata, encode_record
from tests.studies.datasets import FAST_METHODS, make_disc_sample, write_disc_dataset


@pytest.fixture
def segmenter_calls(monkeypatch):
    """The ``(image name, method)`` of every call to `Segmenter.compute_split`."""
    calls, compute_split = [], Segmenter.compute_split

    def record_call(self, settings):
        calls.append((self.image.name, settings.method))
        return compute_split(self, settings)

    monkeypatch.setattr(Segmenter, "compute_split", record_call)
    return calls


@given(arrays(bool, array_shapes(min_dims=0)), arrays(">u2", array_shapes()), arrays(float, array_shapes()))
def test_record_round_trip(mask, labels, scores):
    record = encode_record({"failure": "two\nlines"}, mask=mask, labels=labels.T, absent=None, scores=scores)
    assert decode_metadata(record) == {"failure": "two\nlines"}
    np.testing.assert_equal(decode_arrays(record), {"mask": mask, "labels": labels.T, "scores": scores})


def test_temporary_cache_spills_to_disk_and_is_removed(monkeypatch):
    monkeypatch.setattr(cache_module, "_MAX_MEMORY_BYTES", 10)
    cache = RecordCache(None)
    cache.update({"abcd": b"record"})
    assert cache.directory is None
    cache.update({"efgh": b"another"})
    assert (cache["abcd"], cache["efgh"], cache.get("ijkl")) == (b"record", b"another", None)
    directory = cache.directory
    assert directory.exists()
    del cache
    gc.collect()
    assert not directory.exists()


def test_interrupted_study_resumes_from_cache(tmp_path, segmenter_calls):
    directories, options = (
        write_disc_dataset(tmp_path, 8),
        {"methods": FAST_METHODS, "cache": tmp_path / "cache", "workers": 1},
    )

    def raise_interrupt(completed, total):
        if completed >= 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sj.study(*directories, progress=raise_interrupt, **options)
    resumed = sj.study(*directories, **options)

    assert 3 <= resumed.resumed < 8
    assert sum(segmenter_calls.count(call) == 1 for call in set(segmenter_calls)) >= resumed.resumed * len(
        FAST_METHODS
    )
    pd.testing.assert_frame_equal(resumed.scores, sj.study(*directories, methods=FAST_METHODS).scores)


def test_only_changed_inputs_are_recomputed(tmp_path, segmenter_calls):
    images, masks = write_disc_dataset(tmp_path, 3)

    def list_recomputed(**changes):
        options = {"methods": ["IMJ_MEAN"]} | changes
        segmenter_calls.clear()
        study, calls = sj.study(images, masks, cache=tmp_path / "cache", **options), sorted(segmenter_calls)
        pd.testing.assert_frame_equal(study.scores, sj.study(images, masks, **options).scores)
        return calls

    assert len(list_recomputed()) == 3
    assert list_recomputed() == list_recomputed(cleanup="specimen") == []
    tifffile.imwrite(images / "s1.tif", make_disc_sample(9)[0])
    tifffile.imwrite(masks / "s2.tif", make_disc_sample(9)[1])
    assert list_recomputed() == [("s1.tif", "IMJ_MEAN"), ("s2.tif", "IMJ_MEAN")]
    assert len(list_recomputed(smooth=1)) == 3
    assert {method for _, method in list_recomputed(methods=["IMJ_MEAN", "IMJ_LI"])} == {"IMJ_LI"}
    for corrupt_bytes in (
        lambda content: content[:20],
        lambda content: content.replace(b"correlations", b"correlatiXns"),
    ):
        for path in (tmp_path / "cache").glob("*/*"):
            path.write_bytes(corrupt_bytes(path.read_bytes()))
        assert len(list_recomputed()) == 3
        assert list_recomputed() == []


def test_changed_code_or_library_version_invalidates_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "compute_code_key", cache_module.compute_code_key.__wrapped__)
    monkeypatch.setattr(cache_module, "_PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / "method.py").write_text("level = 1", encoding="utf-8")
    RecordCache(tmp_path).update({"abcd": b"record"})
    assert "abcd" in RecordCache(tmp_path)
    with monkeypatch.context() as upgraded:
        upgraded.setattr(np, "__version__", "9.0")
        assert "abcd" not in RecordCache(tmp_path)
    (tmp_path / "method.py").write_text("level = 2", encoding="utf-8")
    assert "abcd" not in RecordCache(tmp_path)


def test_modified_array_is_detected_by_open():
    image, ground_truth = make_disc_sample(0)
    study = sj.study(image, ground_truth, methods="IMJ_LI")
    image //= 2
    with pytest.raises(ValueError, match="has changed"):
        study.open("image_1")


def test_file_modified_during_study_is_detected(tmp_path):
    images, masks = write_disc_dataset(tmp_path, 1)
    with pytest.raises(ValueError, match="has changed"):
        sj.study(
            images,
            masks,
            methods="IMJ_LI",
            progress=lambda *_: tifffile.imwrite(images / "s0.tif", make_disc_sample(9)[0]),
        )
