"""Enable bounds checking in compiled kernels, with a separate cache, and make Hypothesis deterministic."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from numba.core.config import reload_config

os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".numba_cache")
reload_config()  # a pytest plugin may have imported numba already

# If installed, Cellpose would join default studies and download its weights. Its own tests undo this.
sys.modules["cellpose"] = None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def plugin_registry():
    """Start without plugin methods, and unregister those that the test registers."""
    from napari_segjury.methods.registry import clear_plugins

    clear_plugins()
    yield
    clear_plugins()


@pytest.fixture(autouse=True)
def small_unet(monkeypatch):
    """Train UNET in seconds: briefly, on few small views, and without the pretrained encoders."""
    from napari_segjury.learning.unet import fitting

    monkeypatch.setattr(fitting, "_ENCODER_NAMES", ())
    monkeypatch.setattr(fitting, "_DECODER_COUNT", 2)
    monkeypatch.setattr(fitting, "_STEP_COUNT", 50)
    monkeypatch.setattr(fitting, "_MIN_EFFORT", 1)
    monkeypatch.setattr(fitting, "_VIEW_PIXEL_COUNT", 12 * 96**2)
    monkeypatch.setattr(fitting, "_CROP_SIZE", 48)
