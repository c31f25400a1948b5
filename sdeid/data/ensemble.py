"""Bundles of paths that share their observation times, one bundle for each start."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.errors import SdeidError
from sdeid.resources import require_memory
from sdeid.sde.base import SDE
from sdeid.sde.simulation import Simulator


@dataclass(frozen=True)
class Ensemble:
    times: tuple[float, ...]
    horizon: float  # of the design, which may end earlier
    states: Tensor  # (times, d, starts, paths)
    inputs: Tensor  # (inputs, starts)

    @property
    def starts(self) -> int:
        return self.states.shape[2]

    @property
    def paths(self) -> int:
        return self.states.shape[3]

    @property
    def observations(self) -> int:
        """The number of states recorded after the starts themselves."""
        return (len(self.times) - 1) * self.starts * self.paths

    def at(self, times: Sequence[float]) -> Tensor:
        """The states at the given times, (times, d, starts, paths)."""
        return self.states[time_indices(self.times, times)]

    def with_inputs(self, states: Tensor) -> Tensor:
        """Turn states, (d, starts, ...), into points by appending each start's inputs."""
        if not len(self.inputs):
            return states
        inputs = self.inputs.reshape(*self.inputs.shape, *[1] * (states.ndim - 2))
        return torch.cat([states, inputs.expand(-1, *states.shape[1:])])

    def select(self, starts: slice | Tensor) -> Ensemble:
        return replace(self, states=self.states[:, :, starts], inputs=self.inputs[:, starts])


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


def require_room(design: Design, dimension: int, device: torch.device) -> None:
    working_copies = 3
    require_memory(
        8 * working_copies * len(design.times) * dimension * design.starts * design.paths,
        device,
        f"{design.starts:,} starts with {design.paths:,} paths each",
        "Lower sampler.budget or design.paths.",
    )


def observe(sde: SDE, starts: Tensor, design: Design, simulator: Simulator, seed: int) -> Ensemble:
    """Simulate the design's paths from each of `starts`, (variables, n)."""
    states = simulator.run(sde, starts.repeat_interleave(design.paths, dim=1), design.times, seed)
    inputs = starts[sde.structure.dimension :]
    states = states.unflatten(2, (-1, design.paths))
    return Ensemble(tuple(design.times), design.horizon, states, inputs)
