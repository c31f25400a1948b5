"""Replicates of a recording: stretches of it, each simulated several times from where it began.

A stretch and its replicates share their start, their clock and their inputs. Under a right model
they are exchangeable whether or not the process is stationary, and the stretches' differences from
their replicates are uncorrelated. So the cost does not grow with the length of the recording.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.predictive import longest_step
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.sde.latent import drawn
from sdeid.sde.latent_paths import LatentPaths
from sdeid.sde.simulation import Simulator, diverged, seeded, wiener
from sdeid.statespace.boundaries import noise_along
from sdeid.statespace.measuring import measured
from sdeid.statespace.observation import FieldOfView

REPLICATES = 12
FEWEST_STRETCHES, MOST_STRETCHES = 48, 128
MOST_TIMES, MOST_STEPS = 64, 160  # in a stretch
MOST_STATES = 4  # that are compared
NOISE_STEP = 0.15  # the variance that a step adds, over the data's
SHARES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)  # of the data, at which densities are compared
LAGS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32)
VANISHING = 20.0  # G has died out where it is so many times below its mean
MARGIN = 0.25  # of the data's range, by which a path may leave it


class Difference(NamedTuple):
    """Between a mean over the recording and over its replicates."""

    state: int
    place: float  # a value, or a lag
    recorded: float
    simulated: float
    z: float


class Excursions(NamedTuple):
    state: int
    side: int  # 1 below the data's range, −1 above it
    paths: float  # in one replicate of the stretches


@dataclass(frozen=True)
class Replicates:
    states: list[int]  # the recorded ones that are compared
    gap: float  # between the times
    shortest_lag: float  # that an exposure leaves sharp
    recorded: Tensor  # (states, times, stretches, 1): NaN where there is no row
    simulated: Tensor  # (states, times, stretches, replicates): NaN once a path has ended
    limits: Tensor  # (2, states): of all the data; infinite for an angle
    overshoot: float  # the share of the simulated values that the integrator misplaced

    @classmethod
    def of(cls, diagnostics: ResidualDiagnostics, seed: int) -> Replicates:
        model, tracks = diagnostics.state_space, diagnostics.tracks
        structure, recorded = model.sde.structure, len(tracks.states)
        step, gap, count = _grid(diagnostics)
        heads = _heads(diagnostics, gap * count)
        rows, present = _rows(diagnostics, heads, gap, count)
        generator = seeded([seed, 2], heads.device)
        true = _paths(diagnostics, heads, rows, step, gap, generator, seed)[:recorded]
        stated = tracks.errors
        if stated is not None:
            stated = stated[:, rows].repeat_interleave(REPLICATES, dim=2).flatten(1)
        values = measured(model.observation, true.flatten(1), generator, stated).view_as(true)
        states = torch.linspace(0, recorded - 1, min(recorded, MOST_STATES)).long().tolist()
        data = structure.wrapped(tracks.states[:, rows].where(present, math.nan))[states, ..., None]
        values = structure.wrapped(values)[states].unflatten(2, (-1, REPLICATES))
        whole = tracks.states[states]
        limits = torch.stack(
            [whole.nan_to_num(math.inf).amin(1), whole.nan_to_num(-math.inf).amax(1)]
        )
        angles = [structure.states[j] in structure.angles for j in states]
        limits[:, angles] = limits.new_tensor([[-math.inf], [math.inf]])
        shortest = 2 * model.observation.exposure
        overshoot = max(_overshoot(diagnostics, j, true[j]) for j in states)
        values = values.where(data.isfinite(), math.nan)
        return cls(states, gap, shortest, data, values, limits, overshoot)

    def densities(self) -> list[Difference]:
        """In the shares of the values that lie below each of some levels."""
        found = []
        for j, data, copies in zip(self.states, self.recorded, self.simulated, strict=True):
            for level in data.nanquantile(data.new_tensor(SHARES)).tolist():
                below = (
                    (x <= level).float().masked_fill_(x.isnan(), math.nan) for x in (data, copies)
                )
                found.append(Difference(j, level, *_compared(*below)))
        return found

    def correlations(self) -> list[Difference]:
        """In 1 − 6 E[(u − u′)²], for the ranks u and u′ of two values a lag apart. In a steady
        state that is Spearman's correlation, which heavy tails leave alone."""
        found = []
        lags = [k for k in LAGS if self.shortest_lag <= k * self.gap and k < self.recorded.shape[1]]
        for j, data, copies in zip(self.states, self.recorded, self.simulated, strict=True):
            knots = data.nanquantile(torch.linspace(0, 1, 65, dtype=data.dtype))
            ranks = [
                (torch.searchsorted(knots, x.contiguous()) / len(knots)).masked_fill_(
                    x.isnan(), math.nan
                )
                for x in (data, copies)
            ]
            for k in lags:
                products = (1 - 6 * (u[k:] - u[:-k]).square_() for u in ranks)
                found.append(Difference(j, k * self.gap, *_compared(*products)))
        return found

    def excursions(self) -> Excursions:
        """At the end of the data's range that most paths go far beyond. The recording did not, and
        the chance of that is about exp(−paths)."""
        low, high = self.limits[..., None, None, None]
        room = MARGIN * (high - low)
        beyond = torch.stack([self.simulated < low - room, self.simulated > high + room])
        counts = beyond.any(2).sum((2, 3)) / REPLICATES
        end, place = divmod(int(counts.argmax()), len(self.states))
        return Excursions(self.states[place], 1 - 2 * end, float(counts.max()))


def _compared(recorded: Tensor, simulated: Tensor) -> tuple[float, float, float]:
    """The two means, and their difference in standard errors. The variance is the replicates', or
    the differences' own if that is more, so that no one stretch can raise an alarm."""
    expected = simulated.nanmean(2, keepdim=True)
    differences = (recorded - expected).nansum(0)
    scatter = (
        (simulated - expected).nansum(0).square().sum()
        * (REPLICATES + 1)
        / (REPLICATES * (REPLICATES - 1))
    )
    error = scatter.maximum(differences.square().sum()).sqrt()
    both = (recorded + expected).isfinite()
    means = float(recorded[both].mean()), float(expected[both].mean())
    return *means, float(differences.sum() / (error + 1e-30))


def _overshoot(diagnostics: ResidualDiagnostics, state: int, paths: Tensor) -> float:
    """Where G dies out at an end of the range, as a square root's does, no affordable step keeps a
    path from passing that end. Their share shows how far the simulation is to be trusted."""
    points = diagnostics.visited
    points = points[:, :: 1 + points.shape[1] // 100]
    ends = torch.stack(diagnostics.visited[state].aminmax())
    shifts = torch.cat([ends[:, None] - points[state], torch.zeros_like(points[:1])])
    *at_ends, usual = noise_along(diagnostics.model, points, state, shifts).mean(1)
    beyond = zip(at_ends, (paths < ends[0], paths > ends[1]), strict=True)
    return sum(float(out.double().mean()) for noise, out in beyond if noise < usual / VANISHING)


def _grid(diagnostics: ResidualDiagnostics) -> tuple[float, float, int]:
    """The integrator's step, the gap between the times that are compared, and their number."""
    tracks, model = diagnostics.tracks, diagnostics.state_space
    usual, total = tracks.usual_step, float(diagnostics.innovations.duration.sum())
    step = longest_step(diagnostics, NOISE_STEP)
    length = min(MOST_STEPS * step, total / FEWEST_STRETCHES, 2 * total / tracks.starts)
    # Exits and changing inputs act at every row.
    every_row = tracks.inputs_vary or model.observation.get(FieldOfView)
    gap = usual * (1 if every_row else math.ceil(length / usual / MOST_TIMES))
    steps = min(MOST_STEPS // 2, math.ceil(gap / step))
    return gap / steps, gap, max(1, min(round(length / gap), MOST_TIMES, MOST_STEPS // steps))


def _heads(diagnostics: ResidualDiagnostics, length: float) -> Tensor:
    """The rows that end each stretch's first interval. Stretches follow each other in a track."""
    tracks, counted = diagnostics.tracks, diagnostics.innovations.counted.nonzero()[:, 0]
    owners = tracks.first.cumsum(0)[counted] - 1
    since = tracks.times[counted - 1] - tracks.times[tracks.first][owners]
    places = ((since + tracks.usual_step / 2) / length).floor()
    new = (places.diff(prepend=places[:1] - 1) != 0) | (owners.diff(prepend=owners[:1]) != 0)
    heads = counted[new]
    most = max(
        FEWEST_STRETCHES, min(MOST_STRETCHES, MOST_STRETCHES * MOST_STATES // len(tracks.states))
    )
    return heads[torch.linspace(0, len(heads) - 1, min(most, len(heads))).round().long()]


def _rows(
    diagnostics: ResidualDiagnostics, heads: Tensor, gap: float, count: int
) -> tuple[Tensor, Tensor]:
    """(times, stretches): the row of the same track that is nearest to each time, and whether it
    is near enough to stand for it."""
    tracks, apart = diagnostics.tracks, gap * (count + 1)
    clock = tracks.times.diff(prepend=tracks.times[:1]).where(~tracks.first, apart).cumsum(0)
    wanted = clock[heads - 1] + gap * torch.arange(1, count + 1).to(clock)[:, None]
    later = torch.searchsorted(clock, wanted.contiguous()).clamp(1, len(clock) - 1)
    rows = later - (wanted - clock[later - 1] < clock[later] - wanted).long()
    return rows, (clock[rows] - wanted).abs() <= tracks.usual_step / 2


def _paths(
    diagnostics: ResidualDiagnostics,
    heads: Tensor,
    rows: Tensor,
    step: float,
    gap: float,
    generator: torch.Generator,
    seed: int,
) -> Tensor:
    """(states, times, stretches × replicates). Each sets out from the filter's estimate."""
    model, tracks = diagnostics.state_space, diagnostics.tracks
    sde, view, d = model.sde, model.observation.get(FieldOfView), model.sde.structure.dimension
    points = diagnostics.innovations.origin[:, heads].repeat_interleave(REPLICATES, dim=1)
    latent = LatentPaths(sde, generator) if sde.latent else None
    if latent and sde.latent.chain:
        posterior = diagnostics.likelihood.mixture(model, diagnostics.discretisation).posterior
        chances = posterior.filtered[heads - 1].repeat_interleave(REPLICATES, dim=0)
        latent.states = drawn(chances, generator)
    simulator = Simulator(sde.default_method, step)
    noise, paths = wiener(sde.structure.noises, points, [seed, 3]), []
    ended = torch.zeros_like(points[0], dtype=torch.bool)
    for own in rows:
        *_, x = simulator.walk(sde, points, [0, gap], noise, latent)
        if view:
            ended |= ~view.shows(x[: len(tracks.states)])
        # A path that blew up stays where it was last seen, so that it counts as out of range.
        x = x.where(~diverged(x), points[:d])
        paths.append(x.masked_fill(ended, math.nan))
        inputs = tracks.inputs[:, own].repeat_interleave(REPLICATES, dim=1)
        points = torch.cat([x, inputs, points[d + len(inputs) :] + gap])
    return torch.stack(paths, dim=1)
