"""Training one decoder on random crops of the encoded views. Imports torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._utils.parallel import map_parallel, raise_if_cancelled
from ..._utils.types import Array
from ..pretrained_weights import EncoderName
from ..torch_runtime import get_device, torch_scope
from .inputs import NetworkInput
from .network import (
    MAX_STRIDE,
    Decoder,
    FeatureMaps,
    FeatureProjection,
    compute_encoder_features,
    move_to_device,
)
from .views import OUTPUT_STRIDE, TrainingView

_BATCH_SIZE = 8
_LEARNING_RATE = 0.008
_WEIGHT_DECAY = 0.05
_MOMENTUM = 0.9
_WARMUP_FRACTION, _DECAY_FRACTION = 0.1, 0.7
_FEATURE_DROPOUT = 0.1
_FLOW_WEIGHT, _DISTANCE_WEIGHT = 3.0, 4.0
_PROJECTION_SAMPLE_COUNT = 6000
_NEWTON_SCHULZ_STEPS = 3
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


@dataclass(frozen=True, eq=False)
class EncodedViews:
    """The views of all folds, as ``(views, Y, X, ...)`` tensors on the device.

    `object_targets` has the resolution of the prediction, and `features` have passed through `projection`.
    """

    pixels: Tensor
    classes: Tensor
    fold_maps: Tensor
    object_targets: Tensor
    features: FeatureMaps
    projection: FeatureProjection

    @classmethod
    def from_views(
        cls,
        views: Sequence[TrainingView],
        network_input: NetworkInput,
        encoders: Sequence[EncoderName],
        report_view: Callable[[], None],
    ) -> Self:
        """Run `encoders` on each view, calling `report_view` after each, and fit the projection."""

        def encode_view(view: TrainingView) -> FeatureMaps:
            maps = compute_encoder_features(network_input.convert_to_rgb(view.values), encoders)
            with torch_scope():
                maps = {stride: values.half() for stride, values in maps.items()}
            report_view()
            return maps

        def project_view(maps: FeatureMaps) -> FeatureMaps:
            with torch_scope():
                return {stride: values.half() for stride, values in projection(maps).items()}

        def stack_views(arrays: list[Array]) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(device)

        device, projection, rng = get_device(), FeatureProjection(encoders), np.random.default_rng(0)
        view_features = map_parallel(encode_view, views)
        is_image = np.stack([view.fold_map >= 0 for view in views])
        for stride in view_features[0]:
            weights = is_image[:, stride // 2 :: stride, stride // 2 :: stride] + 0.01
            indices = np.sort(
                rng.choice(weights.size, _PROJECTION_SAMPLE_COUNT, p=weights.ravel() / weights.sum())
            )
            with torch_scope():
                samples = torch.cat([maps[stride] for maps in view_features]).flatten(0, 2)[indices]
                projection.fit_components(stride, samples.float())
        view_features = map_parallel(project_view, view_features)
        with torch_scope():
            return cls(
                pixels=stack_views([view.values for view in views]),
                classes=stack_views([view.classes for view in views]),
                fold_maps=stack_views([view.fold_map for view in views]),
                object_targets=stack_views([_pool_targets(view.object_targets) for view in views]),
                features={
                    stride: torch.cat([maps[stride] for maps in view_features]).to(device)
                    for stride in view_features[0]
                },
                projection=projection,
            )

    def select_classes(self, held_out_fold: int | None) -> Tensor:
        """Return `classes` with -1 in `held_out_fold`."""
        return (
            self.classes if held_out_fold is None else self.classes.where(self.fold_maps != held_out_fold, -1)
        )


def _pool_targets(targets: Array) -> Array:
    return (targets[::2, ::2] + targets[1::2, ::2] + targets[::2, 1::2] + targets[1::2, 1::2]) / 4


def train_decoder(
    decoder: Decoder,
    views: EncodedViews,
    held_out_fold: int | None,
    step_count: int,
    max_crop_size: int,
    seed: int,
    report_step: Callable[[], None],
) -> Decoder:
    """Train `decoder` in place without the labels of `held_out_fold`. Deterministic on a CPU."""
    rng, device = np.random.default_rng(seed), get_device()
    crop_size = min(max_crop_size, views.pixels.shape[1] // (3 * MAX_STRIDE) * 2 * MAX_STRIDE)
    with torch_scope():
        move_to_device(decoder, device).train()
        classes = views.select_classes(held_out_fold)
        crops = _sample_crops(classes.cpu().numpy(), crop_size, step_count, rng)
        optimizer = _MuonOptimizer(decoder)
        for step, batch in enumerate(crops.tolist()):
            raise_if_cancelled()
            features = {
                stride: _drop_features(_stack_crops(maps, batch, crop_size, stride), rng)
                for stride, maps in views.features.items()
            }
            loss = _compute_loss(
                decoder(_stack_crops(views.pixels, batch, crop_size), features),
                _stack_crops(classes, batch, crop_size),
                _stack_crops(views.object_targets, batch, crop_size, OUTPUT_STRIDE),
            )
            decoder.zero_grad()
            loss.backward()
            fraction = (step + 1) / step_count
            optimizer.update_weights(
                _LEARNING_RATE * min(fraction / _WARMUP_FRACTION, 1, (1.01 - fraction) / _DECAY_FRACTION)
            )
            report_step()
        decoder.zero_grad()
        return decoder.eval()


def _sample_crops(classes: Array, crop_size: int, step_count: int, rng: np.random.Generator) -> Array:
    """Return the ``(steps, batch, 3)`` view, top and left of crops, drawn in favor of rare classes."""
    view_count, cell_count = len(classes), classes.shape[1] // MAX_STRIDE
    frequencies = np.bincount(classes.ravel() + 1)[1:]
    class_weights = np.append(np.maximum(frequencies, 1) ** -0.5, 0).astype(np.float32)
    cell_weights = class_weights[classes].reshape(view_count, cell_count, MAX_STRIDE, cell_count, MAX_STRIDE)
    weights = (
        np.lib.stride_tricks.sliding_window_view(
            cell_weights.sum(axis=(2, 4), dtype=np.float64), (crop_size // MAX_STRIDE,) * 2, axis=(1, 2)
        ).sum(axis=(3, 4))
        + 1e-12
    )
    indices = rng.choice(weights.size, (step_count, _BATCH_SIZE), p=weights.ravel() / weights.sum())
    return np.stack(np.unravel_index(indices, weights.shape), axis=-1) * [1, MAX_STRIDE, MAX_STRIDE]


def _stack_crops(maps: Tensor, crops: list[list[int]], crop_size: int, stride: int = 1) -> Tensor:
    size = crop_size // stride
    return torch.stack(
        [
            maps[view].narrow(0, top // stride, size).narrow(1, left // stride, size)
            for view, top, left in crops
        ]
    )


def _drop_features(features: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply channel dropout with `rng`, because threads would share torch's generator."""
    is_kept = rng.random((len(features), 1, 1, features.shape[-1])) >= _FEATURE_DROPOUT
    gains = torch.from_numpy((is_kept / (1 - _FEATURE_DROPOUT)).astype(np.float32))
    return features.float().mul_(gains.to(features.device))


def _compute_loss(outputs: Tensor, classes: Tensor, object_targets: Tensor) -> Tensor:
    """Return cross-entropy plus soft Dice, and the errors of the object targets, over annotated pixels."""
    outputs = outputs.contiguous()
    class_count = outputs.shape[1] - object_targets.shape[-1]
    class_indices = torch.arange(class_count, device=classes.device)[:, None, None]
    fractions = functional.avg_pool2d((classes[:, None] == class_indices).float(), OUTPUT_STRIDE)
    weights = fractions.sum(dim=1, keepdim=True)
    log_probabilities = outputs[:, :class_count].log_softmax(dim=1)
    probabilities, axes = log_probabilities.exp() * weights, (0, 2, 3)
    dice = (2 * (probabilities * fractions).sum(axes) + 1) / ((probabilities + fractions).sum(axes) + 1)
    error_sum = -(log_probabilities * fractions).sum()
    if object_targets.shape[-1]:
        targets, predictions = object_targets.permute(0, 3, 1, 2).contiguous(), outputs[:, class_count:]
        squared_errors = ((predictions[:, :3] - targets[:, :3]).square() * weights).sum(axes)
        error_sum += _FLOW_WEIGHT * squared_errors[:2].sum() + _DISTANCE_WEIGHT * squared_errors[2]
        error_sum += functional.binary_cross_entropy_with_logits(
            predictions[:, 3:], targets[:, 3:], weights, reduction="sum"
        )
    return error_sum / (weights.sum() + 1) - dice.mean()


class _MuonOptimizer:
    """Muon (Jordan et al. 2024) for the hidden convolutions, and AdamW for the other weights.

    ``torch.optim.Muon`` accepts only matrices, and computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._momenta = {
            weight: torch.zeros_like(weight)
            for weight in decoder.parameters()
            if weight.ndim == 4 and weight is not decoder.head.weight
        }
        other_weights = [weight for weight in decoder.parameters() if weight not in self._momenta]
        self._adam = torch.optim.AdamW(
            other_weights, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, foreach=True
        )

    @torch.no_grad()
    def update_weights(self, learning_rate: float) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for weight, momentum in self._momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            direction = weight.grad.lerp_(momentum, _MOMENTUM).permute(0, 2, 3, 1)
            matrix = _orthogonalize_matrix(direction.flatten(1))
            step_size = 0.2 * math.sqrt(max(matrix.shape)) * learning_rate  # about that of AdamW
            weight.mul_(1 - learning_rate * _WEIGHT_DECAY)
            weight.sub_(matrix.reshape(direction.shape).permute(0, 3, 1, 2), alpha=step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-20)
    gram = matrix @ matrix.T
    squared_norm_bound = gram.norm() + 1e-20
    matrix, gram = matrix / squared_norm_bound.sqrt(), gram / squared_norm_bound
    for step in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T if step else gram
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
