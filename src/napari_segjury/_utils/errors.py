"""User-facing errors. Each message names the cause and the remedy."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Self

OptionNameGetter = Callable[[str], str | None]
"""Maps an option's API name to its name in a front end, or to None if the front end has no such option."""

_MAX_LISTED_NAMES = 12


class ErrorMessage(str):
    """An error text together with the API names of the options that resolve the error.

    The string value is the rendering for the Python API, such as ``"Specify the value (background=)."``.

    Attributes
    ----------
    text
        The message without option names. ``ErrorMessage(text, parameters)`` rebuilds an equal message.
    parameters
        The API names of the options.
    """

    text: str
    parameters: tuple[str, ...]

    def __new__(cls, text: str, parameters: str | Iterable[str] | None = None) -> Self:
        """Create a message. If ``text`` is an `ErrorMessage`, ``parameters`` defaults to its own."""
        if isinstance(text, ErrorMessage):
            parameters = parameters or text.parameters
            text = text.text
        names = (parameters,) if isinstance(parameters, str) else tuple(parameters or ())
        message = super().__new__(cls, _append_option_names(text, [f"{name}=" for name in names]))
        message.text, message.parameters = text, names
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str, tuple[str, ...]]]:
        return type(self), (self.text, self.parameters)

    def render(self, get_option_name: OptionNameGetter) -> str:
        """Return ``text`` with the options named by ``get_option_name``."""
        return _append_option_names(self.text, filter(None, map(get_option_name, self.parameters)))

    def add_prefix(self, prefix: str) -> ErrorMessage:
        """Return this message preceded by ``prefix``, such as ``f"{path}: "``."""
        return ErrorMessage(prefix + self.text, self.parameters)


def render_message(message: str, get_option_name: OptionNameGetter) -> str:
    """Return `ErrorMessage.render` of ``message``; a plain string is returned unchanged."""
    return ErrorMessage(message).render(get_option_name)


def _append_option_names(text: str, option_names: Iterable[str]) -> str:
    """Insert ``option_names`` in parentheses at the end of the last sentence of ``text``."""
    names = ", ".join(dict.fromkeys(option_names))
    if not names:
        return text
    return f"{text[:-1]} ({names})." if text.endswith(".") else f"{text} ({names})"


class InputError(ValueError):
    """An invalid file, array or option. Front ends show it as one line, without a traceback.

    ``parameter`` is the API name of each option that resolves the error. ``message`` does not spell it:
    every front end appends its own name for the option to the last sentence.
    """

    def __init__(self, message: str, parameter: str | tuple[str, ...] | None = None) -> None:
        self.message = ErrorMessage(message, parameter)
        super().__init__(self.message)

    def __str__(self) -> str:
        return str(self.message)


class MethodFailed(InputError):
    """A segmentation method produced no result for this image."""


def make_unknown_name_error(
    category: str, name: object, valid_names: Iterable[str], parameter: str | None = None
) -> InputError:
    """Return the error for an unknown ``name``, suggesting the closest of ``valid_names``."""
    names_by_key = {valid_name.upper(): valid_name for valid_name in valid_names}
    requested_key = str(name).upper()
    closest_keys = [key for key in names_by_key if requested_key in key.split("_")][:3]
    closest_keys = closest_keys or get_close_matches(requested_key, names_by_key, n=1, cutoff=0.5)
    message = f"Unknown {category} {name!r}."
    if closest_keys:
        message += f" Did you mean {' or '.join(repr(names_by_key[key]) for key in closest_keys)}?"
    if len(names_by_key) <= _MAX_LISTED_NAMES or not closest_keys:
        message += f" Choose from: {', '.join(names_by_key.values()) or 'none'}."
    return InputError(message, parameter)


def look_up_name[Value](category: str, name: str, table: Mapping[str, Value]) -> Value:
    """Return ``table[name]``, or raise the error of `make_unknown_name_error`."""
    if not isinstance(name, str) or name not in table:
        raise make_unknown_name_error(category, name, table)
    return table[name]
