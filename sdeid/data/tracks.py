"""Tracks of any lengths and steps, laid end to end: measured or simulated."""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdeid.data.design import Design

GOLDEN = 0.6180339887  # its multiples, modulo 1, are spread evenly and never repeat


@dataclass(frozen=True)
class Tracks:
    times: Tensor  # (n,): since `origin`, in order within a track; repeated measurements share one
    states: Tensor  # (d, n): NaN where a component is missing, but never in all of a row
    inputs: Tensor  # (inputs, n): each holds from its row until the next
    first: Tensor  # (n,): whether the row begins a track
    ids: np.ndarray | None = None  # (tracks,): each one's name in the file, if it came from one
    origin: float = 0.0  # on the file's own clock; kept apart so that short steps keep their digits
    # Of a simulation. Its rows form a full (paths, starts, times) array, in which a path that
    # diverged is NaN from there on; see `without_diverged`.
    design: Design | None = None
    errors: Tensor | None = None  # (d, n): each value's error deviation, where the file gives it
    # Each row's 0-based place among the `source_length` rows of the table that it was read from.
    # Several files count on, and a wide table counts its cells, track by track.
    source_rows: Tensor | None = None  # (n,), in 32 bits
    source_length: int = 0
    groups: dict[str, str] = field(default_factory=dict)  # each track's condition, by its id

    @property
    def starts(self) -> int:
        return int(self.first.sum())

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of the individuals. Stretches that were cut from one track share its name."""
        return tuple(dict.fromkeys(self._stretch_names))

    @property
    def owners(self) -> Tensor:
        """Each row's individual, as a place in `names`."""
        return self.first.new_tensor(self._places, dtype=torch.long)[self.first.cumsum(0) - 1]

    @property
    def heads(self) -> Tensor:
        """Each individual's first row."""
        return self.first.nonzero()[np.unique(self._places, return_index=True)[1], 0]

    def digest(self) -> str:
        """The same for the same times and states, to single precision, whatever the inputs."""
        digest = hashlib.sha256()
        for values in (self.first, self.times, self.states):
            digest.update(values.float().nan_to_num(math.inf).contiguous().cpu().numpy().data)
        return digest.hexdigest()

    def means(self) -> Tensor:
        """Of each individual's states: (d, individuals)."""
        both = torch.stack([self.states.nan_to_num(), self.states.isfinite().to(self.states)])
        sums = both.new_zeros(2, len(self.states), len(self.names)).index_add_(2, self.owners, both)
        return sums[0] / sums[1]

    @property
    def _stretch_names(self) -> list[str]:
        return [*map(str, range(self.starts) if self.ids is None else self.ids)]

    @functools.cached_property
    def _places(self) -> np.ndarray:
        places = {name: k for k, name in enumerate(self.names)}
        return np.array([places[name] for name in self._stretch_names])

    @property
    def observations(self) -> int:
        """The number of rows that follow another."""
        return len(self.times) - self.starts

    @property
    def steps(self) -> Tensor:
        """The time from each row that has a successor to that successor. It may be zero."""
        return self.times.diff()[~self.first[1:]]

    @functools.cached_property
    def usual_step(self) -> float:
        """The median, without the steps between repeated measurements."""
        steps = self.steps
        return float(steps[steps > 0].median())

    @property
    def inputs_vary(self) -> bool:
        """Whether any input changes along a track."""
        return bool(self.inputs.diff()[:, ~self.first[1:]].any())

    def points(self, rows: Tensor | slice, timed: bool) -> Tensor:
        """The states and inputs at some rows, and their times if `timed`: (variables, ...)."""
        clock = [self.origin + self.times[None, rows]] if timed else []
        return torch.cat([self.states[:, rows], self.inputs[:, rows], *clock])

    def beginnings(self, timed: bool = False) -> Tensor:
        """Each track's first point, (variables, tracks)."""
        return self.points(self.first, timed)

    def changes(self) -> Tensor:
        """The states' changes over those steps, (d, steps).

        After missing values, the change since the last present one is scaled to the step, as a
        random walk's would be. A channel that is sampled slowly has no others.
        """
        present = self.states.isfinite()
        if present.all():
            return self.states.diff()[:, ~self.first[1:]]
        rows = torch.arange(len(self.times), device=self.times.device)
        last = rows.where(present | self.first, 0).cummax(1).values[:, :-1]
        shares = (self.times.diff() / (self.times[1:] - self.times[last])).nan_to_num(1)
        changes = (self.states[:, 1:] - self.states.gather(1, last)) * shares.sqrt()
        return changes[:, ~self.first[1:]]

    def among(self, rows: Tensor, first: Tensor) -> Tracks:
        """Some rows, in order. A track begins at those marked, and wherever one began before."""
        owners = self.first.cumsum(0)[rows]
        first = first | (owners.diff(prepend=owners[:1] - 1) > 0)
        ids = None if self.ids is None else self.ids[owners[first].cpu().numpy() - 1]
        arrays: dict[str, Any] = {k: values[..., rows] for k, values in self._by_row().items()}
        arrays["first"] = first
        return replace(self, **arrays, ids=ids, design=None)

    def some(self, count: int, length: int = 100) -> Tracks:
        """About so many rows, in evenly spread stretches; all of them if that saves little."""
        if len(self.times) <= 1.5 * count:
            return self
        pieces, places = max(1, count // length), torch.arange(length, device=self.first.device)
        number, room = torch.arange(pieces, device=places.device), len(self.times) // pieces
        # At uneven offsets, or all could fall on the same stage of tracks of one length.
        offsets = (number * GOLDEN % 1 * (room - length)).long()
        heads = number * len(self.times) // pieces + offsets
        return self.among((heads[:, None] + places).flatten(), (places == 0).repeat(pieces))

    def worth(self, count: int, length: int = 100) -> Tracks:
        """`some`, with fewer rows where there are over three states, for sums that pool them."""
        return self.some(3 * count // max(3, len(self.states)), length)

    def repeated(self, count: int) -> Tracks:
        """So many nameless copies, end to end."""
        arrays: dict[str, Any] = {k: values.tile(count) for k, values in self._by_row().items()}
        return replace(self, **arrays, ids=None, design=None)

    def thinned(self, stride: int) -> Tracks:
        """Every so-manieth row."""
        rows = torch.arange(0, len(self.times), stride, device=self.first.device)
        return self.among(rows, rows == 0)

    def without_diverged(self) -> Tracks:
        """If a simulated path diverged, only the rows that begin or end an observed step."""
        if not self.states.isnan().all(0).any():
            return self
        rows = (~(self.first & self.first.roll(-1))).nonzero()[:, 0]
        return self.among(rows, self.first[rows])

    def to(self, device: torch.device | str) -> Tracks:
        arrays: dict[str, Any] = {k: values.to(device) for k, values in self._by_row().items()}
        return replace(self, **arrays)

    def _by_row(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
