"""Carry many paths from one observation time to the next: seeded, in chunks, on all cores."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError, require_count, require_positive, unknown
from sdeid.resources import chunks, parallel_map, require_memory
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.integrators import METHODS, RESOLUTION
from sdeid.sde.latent_paths import LatentPaths
from sdeid.sde.segments import in_segments, suits_segments
from sdeid.sde.structure import advanced
from sdeid.sde.time_scale import pace, with_frequency

CHUNK = 65536  # state components a chunk
MIN_STEPS = 16  # so that even a linear system shows the roughness of its paths
MAX_STEPS = 10_000_000
LARGEST = 1e100  # a state beyond this has diverged: its powers would overflow
PROBE_TIMES, PROBE_STARTS = 32, 4  # at which a run's time dependence is judged

Noise = Callable[[float], Tensor]  # the Wiener increments, (noises, n), over the next step h
# Makes inputs vary along the paths. It takes the rows after the states, (rows, starts, 1), the
# starts that they belong to, the index of the last observation time, and the time itself.
Forcing = Callable[[Tensor, slice, int, float], Tensor]
# Receives some starts, the index of a time, the states there, (d, starts, paths), and which of the
# paths hit a wall since the last time.
Keep = Callable[[slice, int, Tensor, Tensor | None], None]


def seeded(seed: int | Sequence[int], device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(
        int(np.random.SeedSequence(seed).generate_state(1)[0])
    )


def wiener(noises: int, like: Tensor, seed: int | Sequence[int]) -> Noise:
    """A source of increments for as many paths as `like` has points."""
    generator = seeded(seed, like.device)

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

    def suited_to(
        self, sde: Dynamics, starts: Tensor, times: Sequence[float], forcing: Forcing | None = None
    ) -> Simulator:
        """Fill in the method, and a step that resolves the motion."""
        if not np.all(np.diff(times) > 0):
            raise SdeidError("The times do not increase. List them in order, after the start.")
        method, duration = self.method or sde.default_method, times[-1] - times[0]
        step = self.step
        if not step:
            rates = [_pace_over(regime, starts, times, forcing) for regime in sde.regimes]
            rates += [sde.latent.chain.pace] if sde.latent.chain else []
            step = min(RESOLUTION[method] / max(rates), duration / MIN_STEPS or 1)
        if not duration <= MAX_STEPS * step:
            raise SdeidError(
                f"Reaching t = {times[-1]:g} in steps of {step:.3g} takes over {MAX_STEPS:,} "
                "steps. Shorten the time, or raise simulation.step if the system allows it."
            )
        return Simulator(method, step)

    def walk(
        self,
        sde: Dynamics,
        points: Tensor,
        times: Sequence[float],
        noise: Noise,
        latent: LatentPaths | None = None,
    ) -> Iterator[Tensor]:
        """Yield the states at each of `times`. Steps are shortened to land on them exactly.

        A timed SDE's clock starts from the points' last row, and advances as `times` do. To go
        on from an earlier walk, pass the same `latent` again.
        """
        x, u = points.tensor_split([sde.structure.dimension])
        conditions = functools.partial(_conditions, sde, u, times, None, slice(None))
        if sde.latent and not latent:  # seeded by the noise, so that each walk has its own
            seed = noise(1.0).flatten()[:2].float().view(torch.int32).abs().tolist()
            latent = LatentPaths(sde, seeded([0, *seed], x.device))
        return (x for x, _ in self._steps(sde, x, conditions, times, noise, latent))

    def spread(
        self,
        sde: Dynamics,
        starts: Tensor,
        times: Sequence[float],
        seed: Sequence[int],
        keep: Keep,
        paths: int = 1,
        perturbation: float = 0.0,
        forcing: Forcing | None = None,
    ) -> None:
        """Walk so many paths from each start, (variables, n), a chunk of starts on each core."""
        d = sde.structure.dimension

        def simulate(part: slice) -> None:
            points = starts[:, part, None].detach()
            x = points[:d].expand(-1, -1, paths)
            if perturbation:
                x = x + wiener(d, x, (*seed, part.start, 1))(perturbation**2)
            noise = wiener(sde.structure.noises, x, (*seed, part.start))
            conditions = functools.partial(_conditions, sde, points[d:], times, forcing, part)
            latent = (
                LatentPaths(sde, seeded((*seed, part.start, 2), x.device)) if sde.latent else None
            )
            steps = self._steps(sde, x, conditions, times, noise, latent)
            if self.step and not forcing and suits_segments(sde, x, times, self.step):
                steps = ((x, None) for x in self._in_segments(sde, x, conditions, times, noise))
            for index, (cloud, hit) in enumerate(steps):
                keep(part, index, cloud, hit)

        size = CHUNK * (3 if starts.dtype == torch.float32 else 1) // (d * paths)
        parallel_map(simulate, chunks(starts.shape[1], size, starts.device), starts.device)

    def run(
        self,
        sde: Dynamics,
        starts: Tensor,
        times: Sequence[float],
        seed: int,
        forcing: Forcing | None = None,
    ) -> Tensor:
        """One path from each start, (variables, n), as (times, d, n)."""
        require_count("seed", seed, least=0)
        if any(wall.behind(starts).any() for wall in sde.structure.walls):
            raise SdeidError("A start is behind a wall. Move it to the allowed side.")
        simulator = self.suited_to(sde, starts, times, forcing)
        shape = (len(times), sde.structure.dimension, starts.shape[1])
        remedy = "Simulate fewer paths or times."
        require_memory(8 * math.prod(shape), starts.device, "The paths", remedy)
        paths = starts.new_empty(shape)

        def keep(part: slice, index: int, cloud: Tensor, hit: Tensor | None) -> None:
            paths[index, :, part] = cloud[..., 0]

        simulator.spread(sde, starts, times, (seed,), keep, forcing=forcing)
        end_diverged(paths)
        require_survivors(float(paths[-1, 0].isnan().double().mean()))
        return paths

    def _in_segments(
        self,
        sde: Dynamics,
        x: Tensor,
        conditions: Callable[[int, float], Tensor],
        times: Sequence[float],
        noise: Noise,
    ) -> list[Tensor]:
        """The same states as `_steps` gives, from the same draws."""

        def walk(x: Tensor, drawn: Tensor) -> Tensor:
            draws, span = iter(drawn.flatten(0, 1)), times[: len(drawn) + 1]
            steps = self._steps(sde, x, conditions, span, lambda h: next(draws), None)
            return torch.stack([x for x, _ in steps][1:])

        count, h = self._substeps(times[1] - times[0])
        variances = self._variances(h) * count
        drawn = torch.stack([torch.stack([noise(v) for v in variances]) for _ in times[1:]])
        states = in_segments(walk, x, drawn)
        return [x, *(walk(x, drawn) if states is None else states)]

    def _substeps(self, interval: float) -> tuple[int, float]:
        assert self.step
        count = max(1, math.ceil(interval / self.step - 1e-9))
        return count, interval / count

    def _variances(self, h: float) -> list[float]:
        """Of what a step draws: ΔW, and any space-time Lévy area."""
        return [h, h / 12] if self.method == "rk4_levy" else [h]

    def _steps(
        self,
        sde: Dynamics,
        x: Tensor,
        conditions: Callable[[int, float], Tensor],
        times: Sequence[float],
        noise: Noise,
        latent: LatentPaths | None,
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The states at each time, and which paths hit a wall since the last one."""
        assert self.method is not None
        scheme = METHODS[self.method]

        def increment(row: int, t: float, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
            return (latent or sde).increment(x, conditions(row, t), h, dw, ito)

        yield x, None
        for row, (start, end) in enumerate(itertools.pairwise(times)):
            count, h = self._substeps(end - start)
            a, hit = functools.partial(increment, row), None
            for k in range(count):
                first, *area = map(noise, self._variances(h))
                dw = torch.cat([first, *area]) if area else first
                elapsed = start - times[0] + k * h
                if latent:
                    x = latent.advance(x, conditions(row, elapsed + h / 2), h)
                x = scheme(a, elapsed, x, h, dw)
                x = latent.jumped(x, h / 2) if latent else x
                for wall in sde.structure.walls:
                    hit = wall.bounce(x) if hit is None else hit | wall.bounce(x)
            yield x, hit


def _conditions(
    sde: Dynamics,
    u: Tensor,
    times: Sequence[float],
    forcing: Forcing | None,
    part: slice,
    row: int,
    elapsed: float,
) -> Tensor:
    """The inputs and the time, so long after they were `u`."""
    u = advanced(u, elapsed, sde.structure.timed)
    return forcing(u, part, row, times[0] + elapsed) if forcing else u


def _pace_over(
    sde: Dynamics, starts: Tensor, times: Sequence[float], forcing: Forcing | None
) -> float:
    """The pace at the starts, under the inputs and at the times that the run will pass through."""
    duration = times[-1] - times[0]
    if not duration or not (sde.structure.timed or forcing):
        return pace(sde, starts)
    d, part = sde.structure.dimension, slice(None, None, max(1, starts.shape[1] // PROBE_STARTS))
    x, u = starts[:, part, None].tensor_split([d])
    # The squares are unevenly spaced, so that no period falls in step with the probes.
    instants = (duration * np.linspace(0.05, 0.99, PROBE_TIMES) ** 2).tolist()
    rows = [bisect.bisect(times, times[0] + elapsed) - 1 for elapsed in instants]

    def conditions(shift: float) -> Tensor:
        columns = [
            _conditions(sde, u, times, forcing, part, row, elapsed + shift)
            for row, elapsed in zip(rows, instants, strict=True)
        ]
        return torch.cat(columns, dim=2).flatten(1)

    probes = torch.cat([x.expand(-1, -1, PROBE_TIMES).flatten(1), conditions(0.0)])
    rate = max(pace(sde, starts), pace(sde, probes))
    if not forcing or not sde.structure.inputs:
        return rate
    # With this least rate, the shifted probes stay within the times.
    rate = max(rate, 5 / duration)
    return with_frequency(rate, lambda shift: conditions(shift)[: len(sde.structure.inputs)])


def diverged(states: Tensor) -> Tensor:
    """Which of the states, (d, ...), have overflowed or left their formulas' range."""
    return ~(states.abs() < min(LARGEST, torch.finfo(states.dtype).max)).all(0)


def end_diverged(paths: Tensor) -> None:
    """In place, make each path in (times, d, ...) NaN from where it first diverged."""
    if not paths.sum().abs() < LARGEST:
        ended = diverged(paths.transpose(0, 1)).cumsum(0) > 0
        paths.masked_fill_(ended[:, None], math.nan)


def divergence_warning(share: float) -> str:
    return (
        f"{100 * share:.3g}% of the paths diverged, or left the formulas' range, and end early. "
        "If the SDE does not explode, lower simulation.step (in Python, step=)."
    )


def require_survivors(share_diverged: float) -> None:
    if share_diverged == 1:
        raise SdeidError(
            "Every path of the simulation diverged, or left the formulas' range. Check the "
            "formulas and the domain, shorten the time, or lower simulation.step (in Python, "
            "step=). A fitted model may also throw out paths beyond its data."
        )
