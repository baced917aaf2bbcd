"""DINOv2 ViT-S/14 (Oquab et al. 2024) and SAM 2.1's Hiera-T (Ravi et al. 2025), through transformers.

Importing this module takes seconds. `encoders.load_backbone` imports it on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor
from transformers import Dinov2Config, Dinov2Model, Sam2HieraDetConfig, Sam2HieraDetModel
from transformers.utils.logging import set_tqdm_hook

from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from .pretrained_weights import EncoderName
from .torch_runtime import get_device, torch_scope

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_DINO_OUTPUT_BLOCKS = (2, 5, 8, 11)
_SAM_OUTPUT_BLOCKS = (0, 2, 6, 9)
_SAM_BLOCKS_PER_STAGE = [1, 2, 7]  # the fourth stage is not used
_SAM_WEIGHT_PREFIX = "vision_encoder.backbone."

_construction_lock = Lock()  # from_pretrained patches torch globally while it runs


class Backbone(ABC):
    """A frozen network that computes feature maps. Thread-safe."""

    def __init__(self, model_class: Any, config: Any, weights: Mapping[str, Tensor]) -> None:
        with _construction_lock, torch_scope():
            previous_hook = set_tqdm_hook(
                lambda factory, arguments, options: factory(*arguments, **options | {"disable": True})
            )
            try:
                # With a configuration and weights but no repository, transformers makes no request.
                model = model_class.from_pretrained(None, config=config, state_dict=weights)
            finally:
                set_tqdm_hook(previous_hook)
            self._model = model.requires_grad_(False).to(get_device())

    def compute_feature_maps(self, rgb: Array, thread_count: int = 1) -> list[Array]:
        """Return the ``(rows, columns, features)`` output of selected blocks for `rgb` from 0 to 1."""
        standardized = ((rgb - _IMAGENET_MEAN) / _IMAGENET_STD).astype(np.float32, copy=False)
        with torch_scope(thread_count), torch.inference_mode():
            pixels = torch.from_numpy(standardized).to(self._model.device).permute(2, 0, 1)[None]
            return [feature_map.cpu().numpy() for feature_map in self._run_blocks(pixels)]

    @abstractmethod
    def _run_blocks(self, pixels: Tensor) -> list[Tensor]:
        """Run one block at a time, so that cancellation is prompt."""


class DinoBackbone(Backbone):
    """Gives four maps of 384 features at stride 14. The input's sides must be multiples of 14."""

    def __init__(self, content: bytes) -> None:
        config = Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
        super().__init__(Dinov2Model, config, load(content))

    def _run_blocks(self, pixels: Tensor) -> list[Tensor]:
        patch_shape = [size // self._model.config.patch_size for size in pixels.shape[2:]]
        tokens, feature_maps = self._model.embeddings(pixels), []
        for index, block in enumerate(self._model.encoder.layer):
            raise_if_cancelled()
            tokens = block(tokens)
            if index in _DINO_OUTPUT_BLOCKS:
                feature_maps.append(self._model.layernorm(tokens)[0, 1:].unflatten(0, patch_shape))
        return feature_maps


class SamBackbone(Backbone):
    """Gives 96, 192, 384 and 384 features at strides 4, 8, 16 and 16. Sides must be multiples of 32."""

    def __init__(self, content: bytes) -> None:
        weights = {
            key.removeprefix(_SAM_WEIGHT_PREFIX): tensor
            for key, tensor in load(content).items()
            if key.startswith(_SAM_WEIGHT_PREFIX)
        }
        used_weights = {
            key: tensor
            for key, tensor in weights.items()
            if not key.startswith("blocks.") or int(key.split(".")[1]) < sum(_SAM_BLOCKS_PER_STAGE)
        }
        config = Sam2HieraDetConfig(blocks_per_stage=[*_SAM_BLOCKS_PER_STAGE, 0])
        super().__init__(Sam2HieraDetModel, config, used_weights)

    def _run_blocks(self, pixels: Tensor) -> list[Tensor]:
        tokens, feature_maps = self._model.patch_embed(pixels), []
        tokens = tokens + self._model._get_pos_embed(tokens.shape[1:3])  # noqa: SLF001
        for index, block in enumerate(self._model.blocks):
            raise_if_cancelled()
            tokens = block(tokens)
            if index in _SAM_OUTPUT_BLOCKS:
                feature_maps.append(tokens[0])
        return feature_maps


BACKBONE_CLASSES: Mapping[EncoderName, type[DinoBackbone | SamBackbone]] = {
    "dinov2": DinoBackbone,
    "sam2": SamBackbone,
}
