"""The adapter against the real Cellpose, with a tiny network whose weights are computed here."""

import subprocess
import sys
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury._utils.hub import DownloadError
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.methods import cellpose_adapter
from napari_segjury.methods.registry import clear_plugins, select_methods

pytestmark = pytest.mark.filterwarnings("ignore::Warning:(cellpose|torch|segment_anything)")

PATCH_SIZE = 8
CENTERS = [(60, 60), (60, 140), (156, 100)]


def make_sample(centers=CENTERS, size=224):
    """Return discs at multiples of the patch size, their labels, and unit vectors toward their centers."""
    coordinates = np.indices((size, size))
    labels, flows = np.zeros((size, size), np.uint8), np.zeros((2, size, size))
    for label, center in enumerate(centers, start=1):
        offsets = np.reshape(center, (2, 1, 1)) - coordinates
        distances = np.hypot(*offsets)
        labels[distances < 14] = label
        flows += offsets / np.maximum(distances, 1) * (distances < 14)
    return np.where(labels, 200, 20).astype(np.uint8), labels, flows


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """Shrink Cellpose's encoder, and solve its last layer by least squares to give the flows of a disc."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "cellpose")
        vit = pytest.importorskip("cellpose.vit")
        import torch
        from segment_anything.modeling import ImageEncoderViT

        def build_tiny_sam(_):
            return SimpleNamespace(image_encoder=ImageEncoderViT(embed_dim=32, depth=0, out_chans=96))

        patch.setitem(vit.sam_model_registry, "vit_l", build_tiny_sam)
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            network = vit.CPSAM().eval()
            _, labels, flows = make_sample(size=256)
            features = []
            network.out.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
            network(torch.tensor(labels > 0, dtype=torch.float32)[None, None])
            targets = torch.tensor(np.concatenate([5 * flows, np.where(labels, 5, -5)[None]]))
            targets = torch.nn.functional.pixel_unshuffle(targets, PATCH_SIZE).flatten(1).T
            design = np.pad(features[0][0].flatten(1).T.double(), ((0, 0), (0, 1)), constant_values=1)
            solution = torch.tensor(np.linalg.lstsq(design, targets.numpy(), rcond=1e-6)[0])
            network.out.weight[:, :, 0, 0], network.out.bias[:] = solution[:-1].T, solution[-1]
        path = tmp_path_factory.mktemp("cellpose") / "tiny model"
        torch.save(network.state_dict(), path)
        yield path
    sys.modules["cellpose"] = None


@pytest.fixture(autouse=True)
def model_directory(model_file, tmp_path, monkeypatch, plugin_registry):
    """An empty Cellpose directory, and a hub that cannot be reached."""

    def fail_download(*_, **__):
        raise DownloadError("ConnectError")

    monkeypatch.setenv("CELLPOSE_LOCAL_MODELS_PATH", str(tmp_path))
    monkeypatch.setattr(cellpose_adapter, "find_cached_file", lambda *_: None)
    monkeypatch.setattr(cellpose_adapter, "download_file", fail_download)
    return tmp_path


def test_labels_equal_those_of_cellpose(model_file):
    from cellpose.models import CellposeModel

    image, expected, _ = make_sample()
    settings = {"method": sj.register_cellpose(model_file), "kind": "method"}
    labels = sj.Recipe(step=settings).apply(image)
    reference = CellposeModel(pretrained_model=str(model_file), use_bfloat16=False).eval(image)[0]
    np.testing.assert_array_equal(labels, reference)
    assert sj.compare(expected, {"labels": labels}, indices="OBJECT_F1")["OBJECT_F1"].item() == 1
    assert not sj.segment(image, settings["method"], cellprob_threshold=6).any()


def test_planes_are_joined_only_in_a_volume(model_file):
    recipe = sj.Recipe(step={"method": sj.register_cellpose(model_file), "kind": "method"})
    stack = np.stack([make_sample()[0]] * 2)
    counts = [len(np.unique(recipe.apply(sj.Image(stack, axes=axes)))) - 1 for axes in ("ZYX", "TYX")]
    assert counts == [3, 6]


def test_default_model_competes_and_becomes_recipe(model_file, model_directory):
    (model_directory / "cpsam_v2").write_bytes(model_file.read_bytes())
    assert "CELLPOSE" in select_methods("all", task="instances")
    assert "CELLPOSE" not in select_methods("all", task="binary") + select_methods("all")
    images, ground_truths, _ = zip(make_sample(), make_sample(CENTERS[:2]), strict=True)
    study = sj.study(images, ground_truths, task="instances", methods="plugins")
    assert list(study.scores["OBJECT_F1"]) == [1, 1]
    study.recipe.save(model_directory / "recipe.json")
    assert sj.Recipe.load(model_directory / "recipe.json").apply(images[0]).max() == 3


def test_study_continues_without_weights():
    image, ground_truth, _ = make_sample()
    study = sj.study([image], [ground_truth], task="instances", methods=["plugins", "IMJ_OTSU"])
    assert list(study.ranking.index) == ["IMJ_OTSU"]
    assert "could not be downloaded" in study.missing["CELLPOSE"]
    with pytest.raises(sj.MethodFailed, match="could not be downloaded"):
        sj.segment(image, "CELLPOSE")


def test_recipe_finds_model_in_cellposes_list_unless_it_was_retrained(model_file, model_directory):
    recipe_path, copy_path = model_directory / "recipe.json", model_directory / model_file.name
    sj.Recipe(step={"method": sj.register_cellpose(model_file), "kind": "method"}).save(recipe_path)
    copy_path.write_bytes(model_file.read_bytes())
    (model_directory / "gui_models.txt").write_text(f"{model_file.name}\n\ndeleted\n")
    clear_plugins()
    assert sj.Recipe.load(recipe_path).apply(make_sample()[0]).max() == 3
    assert select_methods("plugins", task="instances") == ["CELLPOSE"]

    copy_path.write_bytes(model_file.read_bytes()[::-1])
    clear_plugins()
    with pytest.raises(ValueError, match="saved with version"):
        sj.Recipe.load(recipe_path)


def test_bad_inputs_name_their_cause(model_file, model_directory):
    with pytest.raises(ValueError, match="Cannot read the Cellpose model"):
        sj.register_cellpose(model_directory / "absent")
    four_channels = sj.Image(np.zeros((32, 32, 4), np.uint8), tuple("abcd"))
    with pytest.raises(sj.MethodFailed, match="up to 3 channels"):
        sj.Recipe(step={"method": sj.register_cellpose(model_file), "kind": "method"}).apply(four_channels)


def test_network_stops_when_cancelled(model_file, monkeypatch):
    key, cancel_event = sj.register_cellpose(model_file), Event()
    monkeypatch.setattr(cellpose_adapter, "_find_model_file", lambda path: cancel_event.set() or path)
    with cancellation_scope(cancel_event), pytest.raises(Cancelled) as error_info:
        sj.segment(make_sample()[0], key)
    assert any(entry.name == "run_net" for entry in error_info.traceback)


def test_registered_method_may_use_the_key():
    sj.register_method("CELLPOSE", lambda pixels: pixels > 100)
    assert sj.segment(make_sample()[0], "CELLPOSE").any()


def test_listing_methods_imports_no_torch():
    code = "import sys, napari_segjury as sj; print('CELLPOSE' in sj.METHODS, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
