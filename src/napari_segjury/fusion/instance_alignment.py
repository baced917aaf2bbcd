"""Matching objects across instance masks, and the consensus of annotators who outlined objects."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from ..image.components import label_graph_components
from ..image.ground_truth import GroundTruth
from ..image.label_image import LabelImage
from ..image.label_runs import RunLengthLabels, find_unique_labels
from ..metrics.label_mapping import label_instances
from ..metrics.objects import ObjectMatching
from ..metrics.partition import ContingencyTable
from ..metrics.scorer import get_object_kind


def match_instances(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the labels in ``first`` and in ``second`` of the pairs of objects with an IoU above 0.5."""
    raise_if_cancelled()
    table = ContingencyTable.from_labels(first, second)
    pairs = ObjectMatching(table, 1.0)
    is_match = pairs.ious > 0.5
    return table.true_labels[pairs.rows[is_match]], table.predicted_labels[pairs.columns[is_match]]


def align_instance_labels(masks: Sequence[Array]) -> list[Array]:
    """Relabel ``masks`` so that objects that match, directly or transitively, share a label."""
    # The graph has one node for each label of each mask.
    encoded_masks = [RunLengthLabels(mask) for mask in masks]
    node_offsets = np.cumsum([0, *(len(encoded.values) for encoded in encoded_masks)])
    edge_lists = [np.empty((2, 0), np.intp)]
    for first, second in combinations(range(len(masks)), 2):
        matches = zip((first, second), match_instances(masks[first], masks[second]), strict=True)
        nodes = [
            node_offsets[index] + np.searchsorted(encoded_masks[index].values, labels)
            for index, labels in matches
        ]
        edge_lists.append(np.array(nodes))
    node_labels = 1 + label_graph_components(np.concatenate(edge_lists, axis=1), node_offsets[-1])
    return [
        encoded.map_values(labels * (encoded.values != 0))
        for encoded, labels in zip(encoded_masks, np.split(node_labels, node_offsets[1:-1]), strict=True)
    ]


def restore_input_labels(fused: Array, masks: Sequence[Array]) -> Array:
    """Relabel ``fused`` with the labels of ``masks``, exceeding their maximum only if there are too few."""
    encoded = RunLengthLabels(fused)
    is_object = encoded.values != 0
    object_count = int(is_object.sum())
    input_values = np.unique(np.concatenate([find_unique_labels(mask) for mask in masks]))
    labels = input_values[input_values != 0].tolist()[:object_count]
    labels += [labels[-1] + offset for offset in range(1, object_count - len(labels) + 1)]
    fits_dtype = max(labels, default=0) <= np.iinfo(masks[0].dtype).max
    lookup_table = np.zeros(len(is_object), masks[0].dtype if fits_dtype else np.uint64)
    lookup_table[is_object] = labels
    return encoded.map_values(lookup_table)


def fuse_annotations(ground_truth: GroundTruth) -> LabelImage:
    """Return ``ground_truth.consensus``, with one label per object if any annotator labeled instances.

    The foreground is unchanged. Objects that match between annotators share a label, and each pixel gets
    the label with the most votes, so two objects stay separate if most annotators separated them.
    """
    annotations, consensus = ground_truth.annotations, ground_truth.consensus
    if len(annotations) == 1 or all(annotation.kind != "instances" for annotation in annotations):
        return consensus
    instances = [label_instances(item.labels, get_object_kind(item, None), item.axes) for item in annotations]
    # Once the labels are aligned, the vote is the same as that on classes.
    aligned = GroundTruth(tuple(LabelImage(labels, "classes") for labels in align_instance_labels(instances)))
    return replace(consensus, labels=aligned.consensus.labels, kind="instances")
