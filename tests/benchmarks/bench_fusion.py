"""Majority vote and STAPLE, compared with SimpleITK."""

import numpy as np
import SimpleITK as sitk

import napari_segjury as sj
from tests.benchmarks.bench_scoring import make_threshold_masks
from tests.benchmarks.timing import Row, measure_duration


def make_input_masks(mask_count):
    """Return masks at several thresholds, each shifted slightly so that they are not nested."""
    masks = list(make_threshold_masks("sem", mask_count + 2)[1].values())[1:-1]
    return [np.roll(mask, (index % 3, index % 2), axis=(0, 1)) for index, mask in enumerate(masks)]


def measure_rows():
    for mask_count in (3, 9):
        yield from measure_fusion_rows(make_input_masks(mask_count))


def measure_fusion_rows(masks):
    images = [sitk.GetImageFromArray(mask.view(np.uint8)) for mask in masks]
    duration, peer_duration = (
        measure_duration(lambda: sj.fuse(masks), repeats=10),
        measure_duration(lambda: sitk.LabelVoting(images, 0)),
    )
    yield Row(
        f"Vote of {len(masks)} masks", duration, "SimpleITK LabelVoting", peer_duration, must=20, goal=80
    )
    uint8_masks = [mask * np.uint8(255) for mask in masks]
    duration = measure_duration(lambda: sj.fuse(uint8_masks), repeats=10)
    yield Row(
        f"Vote of {len(masks)} masks stored as 0 and 255",
        duration,
        "SimpleITK LabelVoting",
        peer_duration,
        must=20,
        goal=80,
    )
    duration, peer_duration = (
        measure_duration(lambda: sj.fuse(masks, method="staple")),
        measure_duration(lambda: sitk.STAPLE(images)),
    )
    yield Row(f"STAPLE of {len(masks)} masks", duration, "SimpleITK STAPLE", peer_duration, must=20, goal=80)
