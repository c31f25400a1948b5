"""What shows only over a long time: the growth of energy, the loss of symplecticity, and the
Poincaré section."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.paths import Aligned
from sdeid.models.hamiltonian import flow
from sdeid.sde.base import SDE
from sdeid.sde.boxes import contains, volume_points
from sdeid.sde.simulation import Noise, Simulator, wiener
from sdeid.sde.structure import advanced
from sdeid.sde.time_scale import pace

PATHS, ORBITS, TANGENT_PATHS = 400, 48, 8
# In the system's own time scale: the steps, and by default how long each experiment lasts.
STEP, FINE_STEP = 0.25, 0.05
ENERGY_TIME, SECTION_TIME, DEFECT_TIME = 100, 400, 5
OUTPUTS = 100
SLACK = 0.25  # the share of its width by which a path may leave the domain
SHIFT = 1e-5  # for central differences of the flow, as a share of the domain
PERIODS = 40  # by default, in a stroboscopic section


class Section(NamedTuple):
    axes: tuple[int, int]  # the states shown
    points: list[Tensor]  # for each SDE, (2, crossings)
    orbits: list[Tensor]  # which orbit each of those belongs to
    plane: str


@dataclass(frozen=True)
class LongTime:
    """Experiments on a true system and its models, which are all timed or all untimed.

    A model knows only the times that it saw. So under a periodic forcing every period is run on
    the first one's times, and under any other the run ends with the domain's range of times.
    """

    sdes: list[SDE]  # the true one first
    start: Tensor  # (variables,)
    duration: float | None  # by default, a number of the system's time scales
    period: float | None  # of the forcing
    seed: int

    def energy(self) -> tuple[Tensor, Tensor, Tensor]:
        """The times, and the mean of the true H0 with its standard error, each (SDEs, times).

        A path that leaves the domain, where no model has data, keeps the energy that it left with.
        """
        true, means, errors = self.sdes[0], [], []
        starts = self.start[:, None].repeat(1, PATHS if true.structure.noises else 1)
        for sde in self.sdes:
            noise = wiener(sde.structure.noises, starts, self.seed)
            times, points = self._walk(sde, starts, self._length(ENERGY_TIME), OUTPUTS, noise)
            last = (self._inside(points).sum(0) - 1).clamp_min(0)
            rows = torch.arange(len(times))[:, None].minimum(last)
            energies = true.energies(points)[0].gather(0, rows)
            means.append(energies.mean(1))
            errors.append(energies.std(1, correction=0) / math.sqrt(energies.shape[1]))
        return times, torch.stack(means), torch.stack(errors)

    def symplectic_defect(self) -> tuple[Tensor, Tensor]:
        """The times, and ‖Mᵀ J M − J‖ / ‖J‖ as (SDEs, times): the median over a few paths, where M
        is the Jacobian of the flow under one noise, and each state is in units of its range.

        It is zero for Hamiltonians without forces, up to the integrator's own error. It is taken
        over a short time, since chaos soon makes M too ill-conditioned for differences.
        """
        true = self.sdes[0]
        d, width = true.structure.dimension, true.box.diff(dim=0)[0]
        shifts = SHIFT * width.diag()[:, :d]
        starts = self.start[:, None, None] + torch.cat([shifts, -shifts], dim=1)[..., None]
        starts = starts.repeat(1, 1, TANGENT_PATHS)
        form = flow(torch.eye(d).to(width)) * width[:d] * width[:d, None]
        duration, defects = min(self._length(DEFECT_TIME), DEFECT_TIME / self._pace), []
        for sde in self._flows:
            noise = wiener(sde.structure.noises, starts[:, :1], self.seed)
            times, points = self._walk(sde, starts, duration, OUTPUTS // 2, noise, FINE_STEP)
            ahead, behind = points[:d].chunk(2, dim=2)
            m = ((ahead - behind) / (2 * SHIFT)).permute(1, 3, 0, 2) / width[:d, None]
            misses = (m.mT @ form @ m - form).flatten(2).norm(dim=2) / form.norm()
            defects.append(misses.nanmedian(1).values)
        return times, torch.stack(defects)

    def section(self) -> Section | None:
        """Of the flow without noise. Under a periodic forcing it is stroboscopic. Otherwise it
        needs a Hamiltonian of two degrees of freedom or more: a section of one is a few points."""
        structure = self.sdes[0].structure
        d = structure.dimension
        if structure.timed:
            return self._stroboscopic(self.period) if self.period and d > 1 else None
        return self._crossings() if structure.hamiltonian and d > 2 else None

    def _stroboscopic(self, period: float) -> Section:
        true = self.sdes[0]
        d, count = true.structure.dimension, math.ceil((self.duration or PERIODS * period) / period)
        starts = self.start[:, None].repeat(1, ORBITS)
        starts[:d] = volume_points(true.box[:, :d].lerp(true.box[:, :d].mean(0), 0.5), ORBITS)
        axes = (d // 2, 0) if true.structure.hamiltonian else (0, 1)
        clouds = [
            self._walk(sde, starts, count * period, count, _silent(starts))[1]
            for sde in self._flows
        ]
        kept = [self._inside(cloud)[1:] for cloud in clouds]
        points = [cloud[list(axes), 1:][:, own] for cloud, own in zip(clouds, kept, strict=True)]
        plane = f"t = {float(self.start[-1]):.4g} + {period:.4g} k"
        return Section(axes, points, [own.nonzero()[:, 1] for own in kept], plane)

    def _crossings(self) -> Section | None:
        """Where the first position rises through the middle of its range, at the start's energy."""
        true = self.sdes[0]
        d = true.structure.dimension
        cut, axes = d // 2, (d - 1, d // 2 - 1)
        level, duration = float(true.box[:, cut].mean()), self._length(SECTION_TIME)
        starts = self._on_energy_surface(cut, level)
        if not starts.numel():
            return None
        points, orbits, count = [], [], math.ceil(duration * self._pace / STEP)
        for sde in self._flows:
            path = self._walk(sde, starts, duration, count, _silent(starts))[1]
            height = path[cut] - level
            rows, own = ((height[:-1] < 0) & (height[1:] >= 0) & self._inside(path)[1:]).nonzero().T
            # Hénon's method: one midpoint step in the cut coordinate lands on the plane.
            x, gap = path[:, rows, own], -height[rows, own]
            middle = x.clone()
            for _ in range(3):
                slope = sde.stratonovich(middle)[0]
                middle[:d] = x[:d] + slope / slope[cut] * gap / 2
            points.append((2 * middle - x)[list(axes)])
            orbits.append(own)
        energy = float(true.energies(self.start[:, None])[0])
        plane = f"{true.structure.states[cut]} = {level:.4g} and rising, H0 = {energy:.4g}"
        return Section(axes, points, orbits, plane)

    def _on_energy_surface(self, cut: int, level: float) -> Tensor:
        """Points of the plane, with the first momentum set by bisection to the start's energy."""
        true = self.sdes[0]
        d, energy = true.structure.dimension, true.energies(self.start[:, None])[0]
        low = self.start[:, None].repeat(1, 64 * ORBITS)
        low[:d] = volume_points(true.box[:, :d], low.shape[1])
        low[cut], low[0] = level, true.box[:, 0].mean()
        high = low.clone()
        high[0] = true.box[1, 0] + SLACK * (true.box[1, 0] - true.box[0, 0])
        within = (true.energies(low)[0] < energy) & (true.energies(high)[0] > energy)
        low, high = low[:, within][:, :ORBITS], high[:, within][:, :ORBITS]
        for _ in range(40):
            middle = (low + high) / 2
            below = true.energies(middle)[0] < energy
            low, high = middle.where(below, low), high.where(below, middle)
        return low

    @functools.cached_property
    def _flows(self) -> list[SDE]:
        """A flow depends on g, and a plain model has only G, so it takes the g nearest the true."""
        true, *models = self.sdes
        return [true, *(m if m.structure.hamiltonian else Aligned(m, true) for m in models)]

    @functools.cached_property
    def _pace(self) -> float:
        return pace(self.sdes[0], self.start[:, None])

    def _length(self, time_scales: float) -> float:
        true, duration = self.sdes[0], self.duration or time_scales / self._pace
        if true.structure.timed and not self.period:
            return min(duration, float(true.box[1, -1] - self.start[-1]))
        return duration

    def _inside(self, points: Tensor) -> Tensor:
        """For points (variables, times, n): whether each path has stayed near the domain so far."""
        box = self.sdes[0].box[:, : self.sdes[0].structure.dimension]
        near = contains(box, points[: box.shape[1]].flatten(1), SLACK).view(points.shape[1:])
        return near.cumprod(0) > 0

    def _walk(
        self,
        sde: SDE,
        starts: Tensor,
        duration: float,
        count: int,
        noise: Noise,
        step: float = STEP,
    ) -> tuple[Tensor, Tensor]:
        """About so many even times after the start, and the points then: (variables, times, ...).
        Without noise it is the Stratonovich drift that is followed."""
        d, timed = sde.structure.dimension, sde.structure.timed
        leg = min(self.period or duration, duration)
        legs = max(1, round(duration / leg))
        times = torch.linspace(0, leg, max(1, count // legs) + 1, dtype=torch.float64)
        simulator, points = Simulator(sde.default_method, step / self._pace), [starts]
        with torch.inference_mode():
            for _ in range(legs):
                begin = torch.cat([points[-1][:d], starts[d:]])
                states = list(simulator.walk(sde, begin, times.tolist(), noise))
                pairs = zip(states[1:], times[1:], strict=True)
                points += [torch.cat([x, advanced(starts[d:], t, timed)]) for x, t in pairs]
        origin = float(self.start[-1]) if timed else 0.0
        return origin + times[1] * torch.arange(len(points)), torch.stack(points, dim=1)


def _silent(like: Tensor) -> Noise:
    return lambda h: like.new_zeros(0, *like.shape[1:])
