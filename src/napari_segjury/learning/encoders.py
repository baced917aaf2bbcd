"""Loading the pretrained encoders on first use, and the DINOv2 patch embeddings of an image of any size."""

import math
from typing import TYPE_CHECKING

import numpy as np

from .._utils.hub import block_conflicting_triton
from .._utils.parallel import OnceCache, map_parallel, reserve_idle_threads
from .._utils.types import Array
from ..image.tiling import PaddedTile, list_balanced_tiles
from .pretrained_weights import CHECKPOINTS, EncoderName, fetch_weights_file, read_verified_weights

if TYPE_CHECKING:
    from .backbones import Backbone

PATCH_SIZE = 14
EMBEDDING_SIZE = 4 * 384

# In patches.
_MAX_UNTILED_PATCHES = 1500
_MAX_TILE_SIZE = 36
_TILE_HALO = 2

_backbone_cache = OnceCache()


def load_backbone(name: EncoderName) -> Backbone:
    """Return the network, which is built once per process. Downloads its weights if necessary."""
    path = fetch_weights_file(CHECKPOINTS[name])

    def build_backbone() -> Backbone:
        content = read_verified_weights(CHECKPOINTS[name], path)
        block_conflicting_triton()
        from .backbones import BACKBONE_CLASSES

        return BACKBONE_CLASSES[name](content)

    return _backbone_cache.get_or_compute((name, path), build_backbone)


def load_encoder() -> DinoEncoder:
    """Return the DINOv2 encoder, or raise `InputError` if its weights are unavailable."""
    return DinoEncoder(load_backbone("dinov2"))


class DinoEncoder:
    """Computes an embedding for each 14 × 14 patch of an image. Thread-safe."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def encode_image(self, rgb: Array) -> Array:
        """Return ``(rows, columns, EMBEDDING_SIZE)`` embeddings of `rgb`, whose values are from 0 to 1.

        Its height and width must be multiples of `PATCH_SIZE`. The cost of attention is quadratic in the
        area, so a large image is encoded in overlapping tiles.
        """
        shape = rgb.shape[0] // PATCH_SIZE, rgb.shape[1] // PATCH_SIZE
        if math.prod(shape) <= _MAX_UNTILED_PATCHES:
            return self._encode_tile(rgb)
        embeddings = np.empty((*shape, EMBEDDING_SIZE), np.float32)

        def fill_tile(tile: PaddedTile) -> None:
            tile_rgb = rgb[tile.padded.scale(PATCH_SIZE).slices]
            embeddings[tile.core.slices] = self._encode_tile(tile_rgb)[tile.inner_slices]

        map_parallel(fill_tile, list_balanced_tiles(shape, _MAX_TILE_SIZE, _TILE_HALO))
        return embeddings

    def _encode_tile(self, rgb: Array) -> Array:
        with reserve_idle_threads() as thread_count:
            return np.concatenate(self._backbone.compute_feature_maps(rgb, thread_count), axis=-1)
