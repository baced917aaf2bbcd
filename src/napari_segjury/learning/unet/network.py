"""The decoder network, the projection of the encoders' features, and their serialization. Imports torch."""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Self, cast

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array
from ..encoders import PATCH_SIZE, load_backbone
from ..pretrained_weights import EncoderName
from ..serialization import make_corrupt_model_error
from ..torch_runtime import get_device, torch_scope
from .inputs import PADDING_VALUE
from .objects import OBJECT_TARGET_COUNT

MAX_STRIDE = 16

FeatureMaps = dict[int, Tensor]
"""``(batch, Y, X, features)`` tensors by their stride."""

# Saved weights depend on these.
_WIDTHS = (16, 32, 64, 96)  # at strides 2 to 16
_DOWN_BLOCK_DEPTHS = (0, 1, 1, 2)
_ENCODER_FEATURE_COUNTS: Mapping[EncoderName, Mapping[int, int]] = {
    "dinov2": {16: 1536},
    "sam2": {4: 96, 8: 192, 16: 768},
}
_COMPONENT_COUNTS = {4: 48, 8: 96, 16: 320}
_INPUT_GAIN = 4.4  # gives about unit variance


def compute_encoder_features(
    rgb: Array, encoders: Sequence[EncoderName], thread_count: int = 1
) -> FeatureMaps:
    """Return the CPU feature maps of one image whose sides are multiples of 32."""
    maps: dict[int, list[Array]] = {}
    for name in encoders:
        encoder_input = rgb
        if name == "dinov2":
            size = [side // MAX_STRIDE * PATCH_SIZE for side in rgb.shape[1::-1]]
            encoder_input = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        for feature_map in load_backbone(name).compute_feature_maps(encoder_input, thread_count):
            maps.setdefault(len(rgb) // len(feature_map), []).append(feature_map)
    return {stride: torch.from_numpy(np.concatenate(maps[stride], axis=-1))[None] for stride in sorted(maps)}


def _count_encoder_features(encoders: Sequence[EncoderName]) -> dict[int, int]:
    counts = {
        stride: sum(_ENCODER_FEATURE_COUNTS[name].get(stride, 0) for name in encoders)
        for stride in _COMPONENT_COUNTS
    }
    return {stride: count for stride, count in counts.items() if count}


class FeatureProjection(nn.Module):
    """Standardizes the encoders' features and reduces them to their principal components."""

    def __init__(self, encoders: Sequence[EncoderName]) -> None:
        super().__init__()
        with torch.device("meta"):
            self.layers = nn.ModuleDict(
                {
                    str(stride): nn.Linear(count, _COMPONENT_COUNTS[stride])
                    for stride, count in _count_encoder_features(encoders).items()
                }
            )
        self.to_empty(device="cpu").requires_grad_(False)

    def fit_components(self, stride: int, samples: Tensor) -> None:
        """Fit the layer at `stride` to ``(pixels, features)`` `samples`, which need no labels."""
        layer = cast(nn.Linear, self.layers[str(stride)])
        std, mean = torch.std_mean(samples, dim=0, correction=0)
        std += 1e-2 * std.median() + 1e-3
        samples = (samples - mean) / std
        # Randomized subspace iteration (Halko et al. 2011), in steps short enough for prompt cancellation.
        basis = torch.randn(layer.weight.T.shape, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            raise_if_cancelled()
            basis = torch.linalg.qr(samples.T @ (samples @ basis)).Q
        raise_if_cancelled()
        scores = samples @ basis
        variances, rotation = torch.linalg.eigh(scores.T @ scores / len(scores))
        variances = variances.clamp(min=1e-2)
        gains = variances**-0.25  # half whitening: weak components count more, but less than strong ones
        gains /= (variances * gains**2).mean().sqrt()
        weight = ((basis @ rotation * gains).T / std).half().float()
        layer.load_state_dict({"weight": weight, "bias": -weight @ mean})

    def forward(self, features: FeatureMaps) -> FeatureMaps:
        return {stride: self.layers[str(stride)](values.float()) for stride, values in features.items()}


def _make_convolution(input_count: int, output_count: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_count, output_count, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(output_count),
        nn.ReLU(inplace=True),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(_make_convolution(width, width) for _ in range(depth)))

    def forward(self, values: Tensor) -> Tensor:
        return values + self.layers(values) if len(self.layers) else values


class Decoder(nn.Module):
    """A residual U-Net on the pixels, to whose levels the projected features are added. Output stride 2."""

    def __init__(self, channel_count: int, output_count: int, encoders: Sequence[EncoderName]) -> None:
        super().__init__()
        with torch.device("meta"):  # leaves torch's global random state alone
            self.downsampling = nn.ModuleList(
                _make_convolution(*counts, stride=2) for counts in pairwise((channel_count, *_WIDTHS))
            )
            self.injections = nn.ModuleDict()
            for stride in _count_encoder_features(encoders):
                width = _WIDTHS[stride.bit_length() - 2]
                self.injections[str(stride)] = nn.Sequential(
                    nn.Conv2d(_COMPONENT_COUNTS[stride], width, 1, bias=False), nn.BatchNorm2d(width)
                )
            self.down_blocks = nn.ModuleList(map(_ResidualBlock, _WIDTHS, _DOWN_BLOCK_DEPTHS, strict=True))
            self.upsampling = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(_WIDTHS))
            self.up_blocks = nn.ModuleList(_ResidualBlock(width, 1) for width in _WIDTHS[:-1])
            self.head = nn.Conv2d(_WIDTHS[0], output_count, 1)
        self.to_empty(device="cpu")

    def initialize_weights(self, seed: int) -> Self:
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
            elif isinstance(module, nn.Conv2d):
                nn.init.kaiming_uniform_(module.weight, a=math.sqrt(5), generator=generator)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        return self

    def forward(self, pixels: Tensor, features: FeatureMaps) -> Tensor:
        """Map ``(batch, Y, X, channels)`` `pixels` to ``(batch, outputs, Y / 2, X / 2)``."""
        values, skips = ((pixels.float() - PADDING_VALUE) * _INPUT_GAIN).permute(0, 3, 1, 2), []
        for level, (downsample, block) in enumerate(zip(self.downsampling, self.down_blocks, strict=True)):
            values, stride = downsample(values), 2 << level
            if stride in features:
                values = values + self.injections[str(stride)](features[stride].permute(0, 3, 1, 2))
            skips.append(values := block(values))
        for level in reversed(range(len(self.upsampling))):
            upsampled = functional.interpolate(
                self.upsampling[level](values), scale_factor=2, mode="bilinear"
            )
            values = self.up_blocks[level](skips[level] + upsampled)
        return self.head(values)


class DecoderEnsemble(nn.Module):
    """Decoders that share one projection of the encoders' features."""

    def __init__(self, projection: FeatureProjection, decoders: Sequence[Decoder]) -> None:
        super().__init__()
        self.projection, self.decoders = projection, nn.ModuleList(decoders)

    def encode_weights(self) -> str:
        """Return a base64-encoded safetensors file. Matrices are rounded to float16."""
        tensors = {
            name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
            for name, tensor in self.state_dict().items()
        }
        return base64.b64encode(save(tensors)).decode("ascii")

    def predict_members(
        self, values: Array, features: FeatureMaps, class_count: int, members: Sequence[int]
    ) -> list[Array]:
        """Return the ``(Y / 2, X / 2, outputs)`` prediction of each decoder in `members`, for one image."""
        device, predictions = get_device(), []
        with torch_scope(), torch.inference_mode():
            pixels = torch.from_numpy(values)[None].to(device)
            features = self.projection({stride: maps.to(device) for stride, maps in features.items()})
            for member in members:
                raise_if_cancelled()
                outputs = self.decoders[member](pixels, features)[0]
                outputs[:class_count] = outputs[:class_count].softmax(dim=0)
                if len(outputs) > class_count:
                    outputs[-1].sigmoid_()
                predictions.append(outputs.nan_to_num(0, 0, 0).permute(1, 2, 0).cpu().numpy())
        return predictions


@lru_cache(maxsize=2)
def build_ensemble(
    weights: str,
    encoders: tuple[EncoderName, ...],
    channel_count: int,
    class_count: int,
    decoder_count: int,
    has_instances: bool,
    device: torch.device,
) -> DecoderEnsemble:
    """Invert `DecoderEnsemble.encode_weights`, or raise `InputError` if `weights` do not fit the rest."""
    output_count = class_count + OBJECT_TARGET_COUNT * has_instances
    with torch_scope():
        decoders = [Decoder(channel_count, output_count, encoders) for _ in range(decoder_count)]
        ensemble = DecoderEnsemble(FeatureProjection(encoders), decoders)
        try:
            ensemble.load_state_dict(load(base64.b64decode(weights)))
        except SafetensorError, RuntimeError:
            raise make_corrupt_model_error("its weights do not match its network") from None
        return move_to_device(ensemble.eval(), device)


def move_to_device[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """Return `module` on `device` in the channels-last layout, whose convolutions are faster."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
