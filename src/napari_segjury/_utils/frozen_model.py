"""The base class of options and of all settings that a recipe stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import ErrorMessage, InputError


class FrozenModel(BaseModel):
    """An immutable, validated value that round-trips through JSON and rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Validate ``fields``; an invalid value raises a one-line `InputError`."""
        with convert_validation_errors():
            return cls(**fields)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in ``changes`` replaced."""
        return self.from_fields(**{**dict(self), **changes})


@contextmanager
def convert_validation_errors(prefix: str = "") -> Iterator[None]:
    """Convert a pydantic `ValidationError` to an `InputError` with ``prefix`` and its first error."""
    try:
        yield
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"]))
        if details["type"] == "value_error":
            cause = details["ctx"]["error"]
            message = cause.message if isinstance(cause, InputError) else str(cause)
        elif details["type"] == "extra_forbidden":
            message = f"Unknown key {location!r}."
        else:
            message = f"{location}: {details['msg']}." if location else f"{details['msg']}."
        raise InputError(ErrorMessage(message).add_prefix(prefix)) from None
