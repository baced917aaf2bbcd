import doctest
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_segjury as sj
from napari_segjury.io.labels import write_mask

ROOT = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_EXAMPLES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if EXAMPLE_PATTERN.search(page.read_text(encoding="utf-8"))
]


def write_sample_pair(image_path, mask_path, seed):
    image, ground_truth = sj.make_sample("tissue", shape=(96, 128), seed=seed)
    image_path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(image_path, image.pixels)
    write_mask(ground_truth, mask_path)


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample_pair(Path("section.tif"), Path("section_mask.png"), 0)
    for seed in range(1, 5):
        write_sample_pair(Path(f"images/section{seed}.tif"), Path(f"masks/section{seed}.png"), seed)
    namespace = {}
    for example in EXAMPLE_PATTERN.findall(page.read_text(encoding="utf-8")):
        exec(compile(example, page.name, "exec"), namespace)


def test_reference_pages_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/scripts/reference.py"))["build_pages"]()
    stale_pages = [
        name for name, text in pages.items() if (ROOT / "docs/reference" / name).read_text("utf-8") != text
    ]
    assert not stale_pages, "Run python docs/scripts/reference.py"


def test_public_doctests_pass():
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    public_members = {name: getattr(sj, name) for name in sj.__all__}
    for function in filter(inspect.isfunction, public_members.values()):
        for example in finder.find(function, globs=public_members | {"np": np, "pd": pd}):
            runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
