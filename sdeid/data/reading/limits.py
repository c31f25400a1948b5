"""How little and how much may be read."""

import numpy as np

from sdeid.errors import SdeidError

MIN_STEPS = 20
MAX_UNNAMED_STATES = 6  # more columns than this are as likely to be tracks
MAX_BYTES = 4 * 10**9  # on disk, and again once unpacked
MAX_FILES = 100_000
MAX_ROWS = 50_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 500_000_000
MAX_LINE = 4_000_000  # characters


def require_at_most(count: int, limit: int, what: str, name: str) -> None:
    if count > limit:
        raise SdeidError(f"{name} has more than {limit:,} {what}, the limit. Give a part of it.")


def require_shape(rows: int, columns: int, name: str) -> None:
    require_at_most(rows, MAX_ROWS, "rows", name)
    require_at_most(columns, MAX_COLUMNS, "columns", name)
    require_at_most(rows * columns, MAX_CELLS, "cells", name)


def require_steps(first: np.ndarray, name: str, for_fit: bool) -> None:
    if not for_fit and first.all():
        raise SdeidError(f"No track in {name} has two rows. Give at least two.")
    if for_fit and (steps := np.count_nonzero(~first)) < MIN_STEPS:
        raise SdeidError(
            f"Too few points: {name} has {steps} steps in {first.sum():,} track(s), and a fit "
            f"needs at least {MIN_STEPS}. Give more rows, or check layout= and columns.track=."
        )


def require_unpacked(size: int, name: str) -> None:
    require_at_most(size, MAX_BYTES, "bytes when unpacked", name)
