import huggingface_hub
import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury.learning import pretrained_weights
from napari_segjury.learning.encoders import load_encoder
from napari_segjury.learning.fitting import fit_learners
from tests.learning.datasets import get_fit_result, make_examples, make_sample, predict_mask


@pytest.fixture
def no_local_weights(monkeypatch):
    monkeypatch.setenv(pretrained_weights.WEIGHTS_DIRECTORY_VARIABLE, "")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)


@pytest.mark.usefixtures("no_local_weights")
def test_connection_error_fails_only_the_dino_model(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    assert not pretrained_weights.has_local_weights()
    results = fit_learners(make_examples(map(make_sample, range(2))), ["DINO", "TUNED"])
    assert "could not be downloaded" in results["DINO"].failure
    assert pretrained_weights.WEIGHTS_DIRECTORY_VARIABLE in results["DINO"].failure
    assert results["TUNED"].model


@pytest.mark.usefixtures("no_local_weights")
@pytest.mark.parametrize("checkpoint", pretrained_weights.CHECKPOINTS.values())
def test_download_prints_a_notice_and_uses_the_pinned_revision(monkeypatch, capsys, checkpoint):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, revision: revision)
    assert pretrained_weights.fetch_weights_file(checkpoint).name == checkpoint.revision
    assert checkpoint.download_notice in capsys.readouterr().err


@pytest.mark.usefixtures("no_local_weights")
def test_weights_directory_must_contain_the_file_with_the_expected_checksum(tmp_path):
    with pytest.raises(InputError, match="no DINOv2 weights in"):
        pretrained_weights.set_weights_directory(tmp_path)
    (tmp_path / pretrained_weights.FILE_NAME).write_bytes(b"truncated")
    pretrained_weights.set_weights_directory(tmp_path)
    assert pretrained_weights.has_local_weights()
    with pytest.raises(InputError, match="corrupt or contains another model"):
        load_encoder()


def test_prediction_without_weights_names_the_download(monkeypatch, tmp_path):
    model = get_fit_result("DINO").model
    monkeypatch.setenv(pretrained_weights.WEIGHTS_DIRECTORY_VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match=r"get model\.safetensors from"):
        predict_mask(model, make_sample(0)[0])


def test_missing_packages_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(pretrained_weights, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"napari-segjury\[deep\]"):
        load_encoder()
