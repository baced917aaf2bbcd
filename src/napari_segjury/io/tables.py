"""Writing CSV tables that spreadsheet programs open safely."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._utils.atomic_write import atomic_write

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(table: pd.DataFrame, path: str | PathLike[str], *, index: bool = True) -> None:
    """Write ``table`` atomically as UTF-8. Text that starts like a formula gets a leading ``'``."""
    table = table.reset_index() if index else table.copy()
    for column_index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biufmM":
            table.isetitem(column_index, table.iloc[:, column_index].map(_escape_formula))
    table = table.rename(columns=_escape_formula)
    text = table.to_csv(index=False, lineterminator="\r\n")
    with atomic_write(Path(path)) as temporary_path:
        # Excel needs a byte-order mark for non-ASCII text, but other readers may not accept one.
        temporary_path.write_bytes(
            text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="backslashreplace")
        )


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
