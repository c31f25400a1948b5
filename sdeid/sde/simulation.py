"""Carry many paths from one observation time to the next: seeded, in chunks, on all cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError, require_count, require_positive, unknown
from sdeid.resources import chunks, parallel_map, require_memory
from sdeid.sde.integrators import METHODS, RESOLUTION, rk4_levy
from sdeid.sde.time_scale import pace

if TYPE_CHECKING:
    from sdeid.sde.base import SDE

CHUNK = 65536  # state components a chunk
MIN_STEPS = 16  # so that even a linear system shows the roughness of its paths
MAX_STEPS = 10_000_000

Noise = Callable[[float], Tensor]  # the Wiener increments, (noises, n), over the next step h


def wiener(noises: int, like: Tensor, seed: int | Sequence[int]) -> Noise:
    """A source of increments for as many paths as `like` has points."""
    state = int(np.random.SeedSequence(seed).generate_state(1)[0])
    generator = torch.Generator(like.device).manual_seed(state)

    def draw(h: float) -> Tensor:
        # Single-precision normals are vectorised, and several times faster than doubles.
        dw = torch.empty((noises, *like.shape[1:]), dtype=torch.float32, device=like.device)
        return dw.normal_(std=math.sqrt(h), generator=generator).to(like.dtype)

    return draw


@dataclass(frozen=True)
class Simulator:
    """An integration scheme and its largest step. Left empty, they are chosen for the SDE."""

    method: str | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in METHODS:
            raise unknown("simulation method", self.method, METHODS)
        if self.step is not None:
            require_positive("simulation.step", self.step)

    def suited_to(self, sde: SDE, starts: Tensor, times: Sequence[float]) -> Simulator:
        """Fill in the method, and a step that resolves the motion."""
        instants = np.asarray(times)
        if instants.ndim != 1 or not len(instants) or not np.all(np.diff(instants) > 0):
            raise SdeidError("Give the times as one increasing list, starting with that of x0.")
        method, duration = self.method or sde.default_method, times[-1] - times[0]
        step = self.step or min(RESOLUTION[method] / pace(sde, starts), duration / MIN_STEPS or 1)
        if not duration <= MAX_STEPS * step:
            raise SdeidError(
                f"Reaching t = {times[-1]:g} in steps of {step:.3g} takes over {MAX_STEPS:,} "
                "steps. Shorten the time, or raise simulation.step if the system allows it."
            )
        return Simulator(method, step)

    def walk(
        self, sde: SDE, points: Tensor, times: Sequence[float], noise: Noise
    ) -> Iterator[Tensor]:
        """Yield the states at each of `times`. Steps are shortened to land on them exactly."""
        d = sde.structure.dimension
        return (x for x, _ in self.bounce(sde, points[:d], points[d:], times, noise))

    def bounce(
        self, sde: SDE, x: Tensor, u: Tensor, times: Sequence[float], noise: Noise
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The same walk. With the states comes which paths hit a wall since the last time."""
        assert self.method is not None
        assert self.step is not None
        scheme = METHODS[self.method]

        def increment(x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
            return sde.increment(x, u, h, dw, ito)

        yield x, None
        for start, end in itertools.pairwise(times):
            count = max(1, math.ceil((end - start) / self.step - 1e-9))
            h, hit = (end - start) / count, None
            for _ in range(count):
                dw = torch.cat([noise(h), noise(h / 12)]) if scheme is rk4_levy else noise(h)
                x = scheme(increment, x, h, dw)
                for wall in sde.structure.walls:
                    hit = wall.bounce(x) if hit is None else hit | wall.bounce(x)
            yield x, hit

    def run(self, sde: SDE, starts: Tensor, times: Sequence[float], seed: int) -> Tensor:
        """One path from each start, (variables, n), as (times, d, n)."""
        require_count("seed", seed, least=0)
        if any(wall.behind(starts).any() for wall in sde.structure.walls):
            raise SdeidError("A start is behind a wall. Move it to the allowed side.")
        simulator = self.suited_to(sde, starts, times)
        shape = (len(times), sde.structure.dimension, starts.shape[1])
        remedy = "Simulate fewer paths or times."
        require_memory(8 * math.prod(shape), starts.device, "The paths", remedy)
        paths = starts.new_empty(shape)

        def fill(part: slice) -> None:
            points = starts[:, part].detach()
            noise = wiener(sde.structure.noises, points, (seed, part.start))
            for index, x in enumerate(simulator.walk(sde, points, times, noise)):
                paths[index, :, part] = x

        parallel_map(fill, chunks(shape[2], CHUNK // shape[1], starts.device), starts.device)
        simulator.check_finite(paths, times)
        return paths

    def check_finite(self, values: Tensor, times: Sequence[float]) -> None:
        """`values` holds states, or statistics of them, with time as its first axis."""
        # Beyond 1e100 squares overflow further on; NaN fails the comparison too.
        sound = values.flatten(1).sum(1).abs() < 1e100
        if not sound.all():
            raise SdeidError(
                f"The simulation diverged, or left the formulas' range, by t = "
                f"{times[int(sound.int().argmin())]:.3g}. Check the formulas and the domain, "
                f"shorten the time, or set simulation.step (in Python, step=) below "
                f"{self.step:.3g}. A fitted model may also throw out paths beyond its data."
            )
