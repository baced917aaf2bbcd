import pytest

from napari_segjury.batch.slides import blocks
from napari_segjury.methods import calibration


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the size limits, so that small test slides are tiled."""
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 96)
    monkeypatch.setattr(blocks, "MAX_UNTILED_PIXELS", 30_000)
    monkeypatch.setattr(calibration, "_SAMPLE_SIZE", 32)
