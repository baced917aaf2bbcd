"""STAPLE (Warfield, Zou & Wells 2004): a vote weighted by the estimated reliability of each voter.

Pixels with the same vote pattern are equivalent, so expectation-maximization runs on the unique patterns,
weighted by their pixel counts.
"""

from collections.abc import Sequence

import numpy as np

from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask
from ..image.components import apply_lookup_table
from ..image.exposure import count_levels
from ..image.label_runs import factorize_values, find_constant_runs
from ..metrics.partition import sum_by_group
from .majority import encode_vote_patterns

_MAX_PATTERN_BITS = 16
_MAX_ITERATIONS = 1000
_CONVERGENCE_TOLERANCE = 1e-7
_TIE_TOLERANCE = 1e-9
_MIN_PROBABILITY = np.finfo(float).tiny


def fuse_binary_staple(masks: Sequence[Array]) -> Mask:
    """Return the pixels at which the foreground is more probable than the background."""
    if len(masks) > _MAX_PATTERN_BITS:
        return fuse_label_staple([mask != 0 for mask in masks])
    patterns = encode_vote_patterns(masks)
    pixel_counts = count_levels(patterns.ravel(), 2 ** len(masks))
    unique_patterns = np.flatnonzero(pixel_counts)
    votes = unique_patterns >> np.arange(len(masks))[::-1, None] & 1
    lookup_table = np.zeros(len(pixel_counts), np.uint8)
    lookup_table[unique_patterns] = _select_most_probable_labels(votes, pixel_counts[unique_patterns])
    return apply_lookup_table(lookup_table, patterns).view(bool)


def fuse_label_staple(masks: Sequence[Array]) -> Array:
    """Return the most probable label of each pixel, or 0 for a tie. ``masks`` must have one dtype."""
    flat_masks = [mask.ravel() for mask in masks]
    run_starts, run_lengths = find_constant_runs(*flat_masks)
    run_patterns = _index_vote_patterns([mask[run_starts] for mask in flat_masks])
    representative_pixels = np.empty(run_patterns.max() + 1, np.intp)
    representative_pixels[run_patterns] = run_starts
    votes = np.array([mask[representative_pixels] for mask in flat_masks])
    pattern_labels = _select_most_probable_labels(votes, sum_by_group(run_patterns, run_lengths))
    return np.repeat(pattern_labels[run_patterns], run_lengths).reshape(masks[0].shape)


def _select_most_probable_labels(votes: Array, pixel_counts: Array) -> Array:
    """Return each pattern's most probable label, or 0 for a tie, from ``(voter, pattern)`` ``votes``."""
    labels, label_indices = factorize_values(votes.ravel())
    posteriors = _estimate_posteriors(label_indices.reshape(votes.shape), pixel_counts, len(labels))
    is_unique_maximum = np.count_nonzero(posteriors >= posteriors.max(axis=0) - _TIE_TOLERANCE, axis=0) == 1
    return labels[posteriors.argmax(axis=0)] * is_unique_maximum


def _index_vote_patterns(votes: list[Array]) -> Array:
    """Return sequential indices that are equal where every array in ``votes`` has equal values."""
    codes, code_count = np.zeros(len(votes[0]), np.int64), 1
    for vote in votes:
        labels, label_indices = ((0, 1), vote) if vote.dtype == bool else factorize_values(vote)
        if code_count * len(labels) >= 2**62:  # compact the codes before they overflow
            unique_codes, codes = factorize_values(codes)
            code_count = len(unique_codes)
        codes *= len(labels)
        codes += label_indices
        code_count *= len(labels)
    return factorize_values(codes)[1]


def _estimate_posteriors(votes: Array, pixel_counts: Array, label_count: int) -> Array:
    """Return ``(label, pattern)`` probabilities, from the ``(voter, pattern)`` label indices in ``votes``."""
    from scipy.sparse import csr_array

    voter_count, pattern_count = votes.shape
    # One column for each voter and label, with a 1 where that voter gave that label.
    columns = (votes + label_count * np.arange(voter_count)[:, None]).T.ravel()
    one_hot = csr_array(
        (np.ones(votes.size), columns, np.arange(0, votes.size + 1, voter_count)),
        shape=(pattern_count, voter_count * label_count),
    )
    one_hot_transposed = one_hot.T
    posteriors = np.stack([(votes == label).mean(axis=0) for label in range(label_count)])
    log_prior = np.log(posteriors @ pixel_counts / pixel_counts.sum())[:, None]
    previous_rates = np.inf
    for _ in range(_MAX_ITERATIONS):
        raise_if_cancelled()
        weights = posteriors * pixel_counts
        confusion_rates = one_hot_transposed @ weights.T / np.maximum(weights.sum(axis=1), _MIN_PROBABILITY)
        log_likelihood = one_hot @ np.log(np.maximum(confusion_rates, _MIN_PROBABILITY))
        log_joint = np.add(log_likelihood.T, log_prior, order="C")
        posteriors = np.exp(log_joint - log_joint.max(axis=0))
        posteriors /= posteriors.sum(axis=0)
        if np.abs(confusion_rates - previous_rates).max() < _CONVERGENCE_TOLERANCE:
            break
        previous_rates = confusion_rates
    return posteriors
