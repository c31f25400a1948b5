"""Times as users give them: numbers on a model's own clock, or dates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError

# Months and years are missing because they have no fixed length.
SECONDS = {
    "ns": 1e-9,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "seconds": 1.0,
    "min": 60.0,
    "h": 3600.0,
    "days": 86400.0,
    "weeks": 604800.0,
}


def calendar_periods(unit: str) -> dict[str, float]:
    """The lengths of a day and of a mean year, where the unit is one of the calendar's."""
    seconds = {"day": SECONDS["days"], "year": 365.2425 * SECONDS["days"]}
    return {name: length / SECONDS[unit] for name, length in seconds.items() if unit in SECONDS}


def as_times(values: Any, unit: str) -> Tensor:
    """Numbers stay as given. Dates count from 1970 in `unit`, in UTC if they name no zone."""
    try:
        if not isinstance(values, Tensor):
            array = np.asarray(values)
            values = torch.tensor(
                _numbers(array, unit) if array.dtype.kind != "f" else array.copy()
            )
    except SdeidError:
        raise
    except (TypeError, ValueError):
        raise SdeidError(
            "The times are neither numbers nor dates. Give numbers, or dates such as '2024-01-31'."
        ) from None
    if not values.isfinite().all():
        raise SdeidError("A time is missing or infinite. Give finite times.")
    return values.double()


def _numbers(array: np.ndarray, unit: str) -> np.ndarray:
    if array.dtype.kind == "m":
        raise TypeError  # a duration is not a point on the clock
    if array.dtype.kind != "M" and not any(
        isinstance(value, str) or hasattr(value, "year") for value in array.flat[:1]
    ):
        return array.astype(float)
    import pandas as pd  # late: only dates need it

    dates = pd.to_datetime(array.ravel(), utc=True, format="ISO8601")
    if unit not in SECONDS:
        clock = f"counts {unit}" if unit else "has no unit"
        raise SdeidError(f"This SDE's clock {clock}, so it cannot take dates. Give numbers.")
    seconds = (dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(seconds=1)
    return np.array(np.asarray(seconds) / SECONDS[unit]).reshape(array.shape)
