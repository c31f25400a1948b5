"""Write files so that a crash or a full disk never leaves half of one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

PARTIAL = ".partial"


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` only if all goes well."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        # Otherwise a power cut could leave the new name on a file with nothing in it yet.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno:  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str) -> None:
    with whole(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write CSV in which no text, in a cell or a heading, opens as a spreadsheet formula."""
    texts = {name: table[name].map(_as_text) for name in table.select_dtypes(exclude="number")}
    with whole(path) as partial:
        table.assign(**texts).rename(columns=_as_text).to_csv(partial, index=False)  # type: ignore[arg-type]


def _as_text(value: Any) -> Any:
    if not isinstance(value, str) or not value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return value
    try:
        float(value)
    except ValueError:
        return "'" + value
    return value
