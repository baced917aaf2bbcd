"""Encoding of float arrays in saved models, and the error for a corrupt model."""

import base64
import binascii
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, Field

from .._utils.errors import InputError
from .._utils.types import Array


def encode_floats(values: ArrayLike) -> str:
    """Return `values` as base64-encoded little-endian float32."""
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode("ascii")


def decode_floats(text: str) -> Array:
    """Invert `encode_floats`, returning a flat float32 array."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float32)


def make_corrupt_model_error(cause: str) -> InputError:
    """Return the error for a saved model that fails validation because of `cause`."""
    return InputError(f"The trained model is corrupt: {cause}. Save the recipe again from its study.")


def _validate_encoded_floats(text: str) -> str:
    try:
        values = decode_floats(text)
    except binascii.Error, ValueError:
        raise make_corrupt_model_error("an array is not base64-encoded float32") from None
    if not np.isfinite(values).all():
        raise make_corrupt_model_error("an array contains NaN or infinity")
    return text


ModelFloat = Annotated[float, Field(ge=-1e18, le=1e18)]
"""A parameter whose square is finite in float32."""

EncodedFloats = Annotated[str, AfterValidator(_validate_encoded_floats)]
"""The output of `encode_floats` for finite values."""
