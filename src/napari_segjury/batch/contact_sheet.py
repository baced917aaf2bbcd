"""The contact sheet: one HTML page with the outlines of every image in a batch."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape, unescape
from pathlib import Path
from typing import NamedTuple

from .._utils.atomic_write import atomic_write
from .._utils.types import Array
from ..evaluation.overlays import Thumbnail, encode_jpeg, find_largest_plane
from ..image.image import Image

THUMBNAIL_SIZE = 320

_OUTLINE_COLOR = (0, 215, 60)
_HTML_START = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="outputs" content="{}">\n'
_MANIFEST_PATTERN = re.compile(_HTML_START.format('([^"]*)'))
_HTML_HEAD = """<meta name="viewport" content="width=device-width">
<title>Contact sheet</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5em; color: #1c1c1c; overflow-wrap: anywhere }
section { display: grid; grid-template-columns: repeat(auto-fill, 328px); gap: 14px }
figure { margin: 0; padding: 2px; border: 2px solid #ddd; content-visibility: auto;
  contain-intrinsic-size: auto 320px }
figure.flagged { border-color: #c2410c }
img { display: block; margin: auto }
figcaption { padding: 4px 6px }
strong { color: #c2410c }
</style>
<h1>Contact sheet</h1>
"""


class ContactSheetEntry(NamedTuple):
    name: str
    caption: str
    flags: Sequence[str]
    read_thumbnail: Callable[[], bytes]


def render_jpeg_thumbnail(image: Image, labels: Array) -> bytes:
    """Return a JPEG of ``image`` with the outlines of ``labels``, at the plane with most foreground."""
    thumbnail = Thumbnail.from_image(
        image, labels.shape, THUMBNAIL_SIZE, plane_index=find_largest_plane(labels), antialias=False
    )
    return encode_jpeg(thumbnail.draw_outlines(labels, _OUTLINE_COLOR, width=1), 80, subsample_chroma=True)


def write_contact_sheet(
    path: Path,
    recipe_description: str,
    manifest: str,
    entries: Sequence[ContactSheetEntry],
    failures: Mapping[Path, str],
) -> None:
    """Write a self-contained HTML page to ``path``, with flagged images first. It embeds ``manifest``."""
    flagged = sorted((entry for entry in entries if entry.flags), key=lambda entry: -len(entry.flags))
    unflagged = [entry for entry in entries if not entry.flags]
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(_HTML_START.format(escape(manifest)))
        file.write(f"{_HTML_HEAD}<p>{escape(recipe_description)} The foreground is green.</p>\n")
        if failures:
            items = "".join(f"<li>{escape(message)}</li>" for message in failures.values())
            file.write(f"<h2>No result ({len(failures)})</h2><ul>{items}</ul>\n")
        file.writelines(_render_section("With warnings: check these first", flagged))
        file.writelines(_render_section("The other images" if flagged else "Images", unflagged))


def read_manifest(path: Path) -> str:
    """Return the manifest of the contact sheet at ``path``, or "" if it has none."""
    with path.open(encoding="utf-8") as file:
        match = _MANIFEST_PATTERN.fullmatch(file.readline())
    return unescape(match[1]) if match else ""


def _render_section(title: str, entries: Sequence[ContactSheetEntry]) -> Iterable[str]:
    if not entries:
        return
    yield f"<h2>{title} ({len(entries)})</h2><section>\n"
    for entry in entries:
        warning = f"<br><strong>{escape(', '.join(entry.flags))}</strong>" if entry.flags else ""
        yield (
            f'<figure class="{"flagged" if entry.flags else "usual"}"><img alt="Outlines" '
            f'src="data:image/jpeg;base64,{base64.b64encode(entry.read_thumbnail()).decode()}">'
            f"<figcaption><b>{escape(entry.name)}</b><br>{escape(entry.caption)}{warning}</figcaption></figure>\n"
        )
    yield "</section>\n"
