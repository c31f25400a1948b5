"""A view of tracks that share their starts and times, for the learners that match moments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.moments import Moments, summarised
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.sde.structure import advanced


@dataclass(frozen=True)
class Ensemble:
    times: tuple[float, ...]
    horizon: float  # of the design, which may end earlier
    states: Tensor  # (times, d, starts, paths)
    inputs: Tensor  # (inputs, starts), and then each start's time if `timed`
    gaps: Tensor  # (starts, intervals): whether any path hit a wall or had diverged
    timed: bool = False
    lengths: Tensor | None = None  # (starts,): what each one's times are multiplied by, if graded
    paired: bool = False  # whether the two halves of the starts have the same Wiener paths

    @classmethod
    def of(cls, tracks: Tracks, timed: bool) -> Ensemble:
        """A view of a simulation's tracks. It shares their states."""
        design = tracks.design
        assert design is not None
        shape = (design.paths, -1, len(design.times))
        states = tracks.states.unflatten(1, shape).permute(3, 0, 2, 1)
        gaps = tracks.first.view(shape)[0, :, 1:]
        beginnings = slice(0, len(gaps) * len(design.times), len(design.times))
        inputs = tracks.points(beginnings, timed)[len(tracks.states) :]
        clock = tracks.times.view(shape)[0]
        lengths = (clock[:, -1] - clock[:, 0]) / design.times[-1] if design.graded else None
        if paired := design.common_noise:  # a pair is lost together
            gaps = gaps | gaps.roll(len(gaps) // 2, 0)
        times = tuple(design.times)
        return cls(times, design.horizon, states, inputs, gaps, timed, lengths, paired)

    @property
    def starts(self) -> int:
        return self.states.shape[2]

    @property
    def paths(self) -> int:
        return self.states.shape[3]

    def at(self, times: Sequence[float], axis: int = 0) -> Tensor:
        """A copy of the states at the given times: (d, starts, paths), with the times on `axis`."""
        return torch.stack([self.states[k] for k in time_indices(self.times, times)], dim=axis)

    def with_inputs(self, states: Tensor, elapsed: float | Tensor = 0.0) -> Tensor:
        """Turn states, (d, starts, ...), into points by appending each start's inputs, and the time
        if the SDE is timed. `elapsed` is the time since the start, and broadcasts over `...`."""
        if not len(self.inputs):
            return states
        inputs = self.inputs.reshape(*self.inputs.shape, *[1] * (states.ndim - 2))
        inputs = advanced(inputs.expand(-1, *states.shape[1:]), elapsed, self.timed)
        return torch.cat([states, inputs])

    def without_gaps(self) -> Ensemble:
        """Whole starts are dropped. Dropping only the paths concerned would bias the rest."""
        if not self.gaps.any():
            return self
        keep = ~self.gaps.any(1)
        states, inputs = self.states[:, :, keep], self.inputs[:, keep]
        lengths = None if self.lengths is None else self.lengths[keep]
        return replace(self, states=states, inputs=inputs, gaps=self.gaps[keep], lengths=lengths)

    def reduced(self) -> Moments:
        summaries = summarised(self.states.permute(1, 2, 0, 3))
        return Moments.of(self.times, summaries, self.inputs, self.gaps, self.paths)


def time_indices(observed: Sequence[float], wanted: Sequence[float]) -> list[int]:
    indices = []
    for time in wanted:
        index = min(range(len(observed)), key=lambda i: abs(observed[i] - time))
        if not math.isclose(observed[index], time, rel_tol=1e-6):
            raise SdeidError(
                f"The learner needs an observation at t = {time:.7g}, and the design has none. "
                "Add it to design.fractions, as a share of the horizon, or set that to null."
            )
        indices.append(index)
    return indices
