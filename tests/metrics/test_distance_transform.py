"""The distance transform, compared with that of SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_segjury.image.bitmask import pack_mask
from napari_segjury.metrics.distance_transform import compute_distance_transform, compute_probe_distances
from tests.metrics.masks import (
    make_random_spacing,
    mask_shapes,
    random_generators,
)


@given(
    random_generators,
    mask_shapes,
    st.sampled_from([0.0, 0.003, 0.05, 0.7]),
    st.sampled_from([0.0, 0.01, 0.5]),
)
def test_distances_equal_scipy(rng, shape, site_fraction, probe_fraction):
    sites, probes = rng.random(shape) < site_fraction, rng.random(shape) < probe_fraction
    sites.flat[rng.integers(sites.size)] = probes.flat[rng.integers(sites.size)] = True
    spacing = make_random_spacing(rng, shape)
    expected = ndimage.distance_transform_edt(~sites, sampling=spacing)
    np.testing.assert_allclose(
        compute_distance_transform(pack_mask(sites), shape[-1], spacing).reshape(shape), expected, 1e-12
    )
    distances = compute_probe_distances(pack_mask(sites), pack_mask(probes), spacing)
    np.testing.assert_allclose(np.sort(distances), np.sort(expected[probes]), 1e-12)


@pytest.mark.parametrize("shape", [(701, 650), (9, 201, 250)])
def test_distance_map_computed_in_chunks_equals_scipy(shape, monkeypatch):
    monkeypatch.setattr("napari_segjury.metrics.distance_transform.get_cpu_count", lambda: 3)
    sites, spacing = np.random.default_rng(0).random(shape) < 2e-5, (3.0, 0.5, 0.7)[-len(shape) :]
    expected = ndimage.distance_transform_edt(~sites, sampling=spacing)
    np.testing.assert_allclose(
        compute_distance_transform(pack_mask(sites), shape[-1], spacing).reshape(shape), expected, 1e-12
    )


def test_distances_are_exact_when_search_budget_is_exhausted():
    sites = np.zeros((400, 300), bool)
    sites[0] = sites[:200, ::2] = True
    probes = np.zeros_like(sites)
    probes[[100, 399], 5::12] = True
    distances = compute_probe_distances(pack_mask(sites), pack_mask(probes), (1.0, 1.0))
    np.testing.assert_array_equal(np.sort(distances), np.sort(ndimage.distance_transform_edt(~sites)[probes]))


@pytest.mark.parametrize("site_slices", [np.s_[:20], np.s_[-20:], np.s_[200:203, 100:]])
def test_distances_to_distant_sites_are_exact(site_slices):
    rng, sites = np.random.default_rng(0), np.zeros((400, 600), bool)
    sites[site_slices] = rng.random(sites[site_slices].shape) < 0.1
    probes, spacing = rng.random(sites.shape) < 0.02, (0.7, 0.5)
    expected = ndimage.distance_transform_edt(~sites, sampling=spacing)[probes]
    np.testing.assert_allclose(
        compute_probe_distances(pack_mask(sites), pack_mask(probes), spacing), expected, 1e-12
    )
