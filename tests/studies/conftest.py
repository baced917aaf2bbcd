import pytest

from napari_segjury.methods.registry import clear_plugins


@pytest.fixture
def isolated_registry():
    clear_plugins()
    yield
    clear_plugins()
