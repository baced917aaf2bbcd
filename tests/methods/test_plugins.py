"""Installs the example package of the contributing guide, and broken packages, on a temporary path."""

import importlib
import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.methods.registry import clear_plugins, get_plugin_failures

GUIDE = (Path(__file__).parents[2] / "docs/contributing.md").read_text(encoding="utf-8")
EXAMPLE_FILES = {
    name: text for text, name in re.findall(r"^```\w+\n(# (\S+)\n.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)
}
REGISTRATION = "import napari_segjury as sj\nsj.register_method({key!r}, lambda pixels: pixels > 0)\n"


@pytest.fixture
def install_package(tmp_path, monkeypatch, plugin_registry):
    """Return a function that writes a module and its distribution metadata, as pip does."""
    site_directory, module_names = tmp_path / "site", []
    site_directory.mkdir()
    monkeypatch.syspath_prepend(site_directory)

    def install(module_name, source, entry_points=None, version="1.0"):
        (site_directory / f"{module_name}.py").write_text(source, encoding="utf-8")
        metadata_directory = site_directory / f"{module_name}-{version}.dist-info"
        metadata_directory.mkdir(exist_ok=True)
        (metadata_directory / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {module_name}\nVersion: {version}\n"
        )
        lines = []
        for group, entries in (
            entry_points or {"napari_segjury.methods": {module_name: module_name}}
        ).items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
        module_names.append(module_name)
        importlib.invalidate_caches()

    yield install
    for module_name in module_names:
        sys.modules.pop(module_name, None)


def test_example_package_runs_in_study_recipe_and_apply(install_package, tmp_path):
    project = tomllib.loads(EXAMPLE_FILES["pyproject.toml"])["project"]
    source = EXAMPLE_FILES["segjury_local_mean.py"]
    install_package("segjury_local_mean", source, project["entry-points"], project["version"])
    images, masks = zip(
        *(sj.make_sample("nuclei", shape=(96, 128), seed=seed) for seed in range(3)), strict=True
    )

    study = sj.study(images, masks, methods=["LOCAL_MEAN"], cache=tmp_path / "cache")
    assert study.scores["DC"].min() > 0.7
    study.recipe.save(tmp_path / "recipe.json")
    step = json.loads((tmp_path / "recipe.json").read_bytes())["step"]
    assert (step["method"], step["method_version"]) == ("LOCAL_MEAN", project["version"])

    tifffile.imwrite(tmp_path / "new.tif", images[0].pixels)
    arguments = ["apply", tmp_path / "recipe.json", tmp_path / "new.tif", "-o", tmp_path / "output"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    expected = sys.modules["segjury_local_mean"].threshold_local_mean(images[0].pixels, **step["parameters"])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "output/new_mask.tif") > 0, expected)


@pytest.mark.parametrize("statement", ["import missing_dependency", "raise SystemExit(1)"])
def test_broken_plugin_is_named_skipped_and_rolled_back(install_package, caplog, statement):
    install_package("broken_plugin", REGISTRATION.format(key="PARTIAL") + statement)
    install_package("working_plugin", REGISTRATION.format(key="WORKING"))
    assert ("WORKING" in sj.METHODS, "PARTIAL" in sj.METHODS) == (True, False)
    assert list(get_plugin_failures()) == ["broken_plugin"]
    assert "broken_plugin" in caplog.text
    with pytest.raises(sj.InputError, match=r"'broken_plugin'.*failed to load"):
        sj.segment(np.eye(9), "PARTIAL")


def test_builtin_method_loads_no_plugin(install_package):
    install_package("lazy_plugin", REGISTRATION.format(key="LAZY"))
    sj.segment_all(np.eye(9), methods="thresholds")
    assert "lazy_plugin" not in sys.modules


def test_plugin_cannot_replace_key_of_another_plugin(install_package):
    for name in ("first_plugin", "second_plugin"):
        install_package(name, REGISTRATION.format(key="SAME"))
    assert "already registered by first_plugin" in get_plugin_failures()["second_plugin"]


def test_directly_imported_plugin_has_its_distribution_version(install_package):
    install_package("imported_plugin", REGISTRATION.format(key="IMPORTED"), version="3.1")
    importlib.import_module("imported_plugin")
    assert sj.METHODS["IMPORTED"].version == "3.1"


def test_cache_key_changes_only_with_plugin_source(install_package):
    def reload_cache_key():
        clear_plugins()
        sys.modules.pop("edited_plugin", None)
        return sj.METHODS["EDITED"].cache_key

    install_package("edited_plugin", REGISTRATION.format(key="EDITED"))
    cache_key = reload_cache_key()
    assert reload_cache_key() == cache_key
    install_package("edited_plugin", REGISTRATION.format(key="EDITED") + "# edited\n")
    assert reload_cache_key() != cache_key
