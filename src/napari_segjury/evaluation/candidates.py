"""The title of a candidate, as the docks and studies show it."""

from ..methods.registry import METHOD_SPECS, VOTE_KEY


def get_candidate_title(name: str) -> str:
    """Return the title of the method or vote with the key ``name``. Any other name is its own title."""
    if name == VOTE_KEY:
        return "Vote of the best three"
    return METHOD_SPECS[name].title if name in METHOD_SPECS else name


def format_candidate_name(name: str, title: str | None = None) -> str:
    """Return "title [name]", or only ``name`` if they are equal. ``title`` defaults to the registered one."""
    title = title or get_candidate_title(name)
    return name if title == name else f"{title} [{name}]"
