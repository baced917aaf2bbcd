import pytest

from napari_segjury.learning import boosting, pixel_sampling


@pytest.fixture(autouse=True)
def reduced_training_size(monkeypatch):
    """The test images have a few thousand pixels, which the default sample count would repeat many times."""
    monkeypatch.setattr(pixel_sampling, "_PIXEL_SAMPLE_COUNT", 4000)
    monkeypatch.setattr(pixel_sampling, "_AUGMENTATION_COUNT", 4)
    monkeypatch.setattr(boosting, "_TREE_COUNT", 20)
