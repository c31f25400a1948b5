"""Inputs as users give them: constant, a function of time, or a value for each time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError, unknown


def as_numbers(values: Any, what: str) -> Tensor:
    try:
        return values if isinstance(values, Tensor) else torch.tensor(np.array(values, dtype=float))
    except (TypeError, ValueError):
        raise SdeidError(
            f"{what} are not an array of numbers. Give rows of equal length."
        ) from None


def input_columns(u: Any, defaults: Mapping[str, Any], rows: Tensor) -> Tensor:
    """(n, inputs) for the states `rows`, from values by name or in order, once or for each row."""
    shape = (len(rows), len(defaults))
    u = {} if u is None else u
    for name in u if isinstance(u, Mapping) else ():
        if name not in defaults:
            raise unknown("input", name, defaults)

    def tensor(values: Any) -> Tensor:
        return as_numbers(values, "The inputs").to(rows)

    try:
        if isinstance(u, Mapping):
            columns = [tensor(value).expand(len(rows)) for value in {**defaults, **u}.values()]
            return torch.stack(columns, dim=1) if columns else rows.new_empty(shape)
        if not defaults:
            raise SdeidError("This SDE has no inputs. Leave u out.")
        return (tensor(u).reshape(-1, 1) if len(defaults) == 1 else tensor(u)).expand(shape)
    except RuntimeError:
        raise SdeidError(
            f"u does not fit the states. Give {', '.join(defaults)} once, or as shape {shape}. "
            "In simulate, values for each time are (times, 1, inputs), or (times, 1) by name."
        ) from None


class InputPath:
    """The `u` of `simulate`.

    Values for each time have one axis more than constant ones can: (times, n or 1, inputs), or
    (times, n or 1) by name. So they are never mistaken for values for each path.
    """

    def __init__(self, u: Any, times: int) -> None:
        self._times, self.varies = times, False
        if u is None or isinstance(u, Mapping):
            self._u: Any = {name: self._signal(value, 2) for name, value in (u or {}).items()}
        else:
            self._u = self._signal(u, 3)

    def at(self, row: int, t: float) -> Any:
        """The constant `u` that holds at `t`, which lies between the times `row` and `row + 1`."""
        if isinstance(self._u, dict):
            return {name: signal(row, t) for name, signal in self._u.items()}
        return self._u(row, t)

    def _signal(self, value: Any, axes: int) -> Any:
        if callable(value):
            self.varies = True
            return lambda row, t: value(t)
        array = as_numbers(value, "The inputs")
        if array.ndim != axes:
            return lambda row, t: array
        if len(array) != self._times:
            raise SdeidError(
                f"u has values for {len(array)} times, and there are {self._times}. "
                "Give one for each time."
            )
        self.varies = True
        return lambda row, t: array[row]
