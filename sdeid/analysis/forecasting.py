"""Forecasts: draws of a track's future measurements, given its past."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis.individuals import draw_parameters
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.uncertainty import covariance_root
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, require_count
from sdeid.learners.estimate import Estimate
from sdeid.models.extrapolation import continued, holds_far_away
from sdeid.models.fitted import FittedSDE
from sdeid.resources import require_memory
from sdeid.sde.inputs import InputPath, input_columns
from sdeid.sde.latent import drawn
from sdeid.sde.latent_paths import LatentPaths
from sdeid.sde.matrices import clipped_cholesky
from sdeid.sde.simulation import Simulator, require_survivors, seeded, wiener
from sdeid.statespace.marginals import LONG_STEP, Marginals
from sdeid.statespace.measuring import measured
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.present import FilterSettings, Present

RESOLUTION = 0.4  # the step, in the model's shortest usual time scale
FIRST_STEPS = 4  # in the first usual step, over which a position's spread is still growing as t³
EXPOSURE_POINTS = 4
FEW_SURVIVORS = 0.05
REACH = 0.5  # of the data's range, beyond which a path has run off
ENOUGH_STEPS, MOST_STEPS = 500, 100_000


@dataclass(frozen=True)
class Forecaster:
    """Each path sets out from a draw of the filtered state, and has parameters of its own."""

    fitted: StateSpaceModel
    estimate: Estimate

    def draws(self, past: Tracks, times: Tensor, paths: int, seed: int, u: Any = None) -> Tensor:
        """(times, paths, recorded states). The times are on the data's own clock."""
        require_count("paths", paths, most=10**7)
        require_count("seed", seed, least=0)
        generator, now = seeded([seed, 1], past.times.device), past.origin + float(past.times[-1])
        model, sde = self._with_own_parameters(past, paths, generator)
        model = _around(model, past)
        leads, exposure = self._leads(times, now, past), model.observation.exposure
        recorded, d = len(past.states), sde.structure.dimension
        size = 8 * (len(leads) + 40) * paths * d * EXPOSURE_POINTS
        require_memory(size, leads.device, "The forecast", "Ask for fewer paths or times.")
        normals = torch.randn(d, paths, generator=generator, dtype=torch.float64)
        x, chances, usual, rate = self.start(model, past, normals)
        for wall in sde.structure.walls:
            wall.bounce(x)
        latent = LatentPaths(sde, generator) if sde.latent else None
        if latent and chances is not None:
            latent.states = drawn(chances.expand(paths, -1), generator)

        points = EXPOSURE_POINTS if exposure else 1
        wanted = (leads[:, None] - exposure * (torch.arange(points) + 0.5) / points).clamp_min(0)
        grid = self._grid(wanted.flatten(), usual, rate, now)
        places = torch.searchsorted(grid, wanted)
        needed, walk = (
            set(places.flatten().tolist()),
            _walk(sde, x, past, grid, leads, u, seed, latent),
        )
        kept = {k: states[:recorded] for k, states in enumerate(walk) if k in needed}
        means = [torch.stack([kept[k] for k in own]).mean(0) for own in places.tolist()]
        true = torch.stack(means, dim=1)
        true = true[..., self._survivors(true, model.sde.box, generator)]
        seen = measured(model.observation, true.flatten(1), generator)
        return seen.view_as(true).permute(1, 2, 0)

    def start(
        self, model: StateSpaceModel, past: Tracks, normals: Tensor
    ) -> tuple[Tensor, Tensor | None, float, float]:
        """Draws of the present state, the chain's chances, the usual step and the flow's rate."""
        settings = self._settings(model, past)
        present = Present.of(model, past, settings)
        x = present.mean + clipped_cholesky(present.covariance)[..., 0] @ normals
        usual = Marginals(*settings.marginals).long_step / LONG_STEP
        return x, present.chain, usual, settings.discretisation.rate / usual

    def _survivors(self, true: Tensor, box: Tensor, generator: torch.Generator) -> Tensor:
        """The paths, with a copy of another in place of each that ran off. A selected drift may
        turn outward beyond the data, which never went there. If nearly all do, they stand."""
        points = self.fitted.sde.structure.wrapped(true)
        low, high = box[:, : len(true), None, None]
        good = true.isfinite().all(1).all(0)
        near = (
            ((points >= low.lerp(high, -REACH)) & (points <= low.lerp(high, 1 + REACH)))
            .all(1)
            .all(0)
        )
        if not self._holds_far_away and near.double().mean() > FEW_SURVIVORS:
            good = near
        require_survivors(1 - float(good.double().mean()))
        others = good.nonzero()[:, 0][
            torch.randint(int(good.sum()), good.shape, generator=generator)
        ]
        return torch.arange(len(good)).where(good, others)

    @functools.cached_property
    def _holds_far_away(self) -> bool:
        return holds_far_away(self.fitted.sde)

    def _leads(self, times: Tensor, now: float, past: Tracks) -> Tensor:
        leads = times.flatten() - now
        if not len(leads) or not (leads.diff() > 0).all():
            raise SdeidError("Give the times as one increasing list.")
        if leads[0] < -1e-9 * max(abs(now), float(past.times[-1])):
            raise SdeidError(
                f"The past ends at t = {now:.10g}, after the time {float(times.min()):.10g}. "
                "Give later times, on the past's own clock."
            )
        return leads.clamp_min(0)

    @functools.cached_property
    def _model(self) -> StateSpaceModel:
        return replace(self.fitted, sde=continued(self.fitted.sde))

    def _settings(self, model: StateSpaceModel, past: Tracks) -> FilterSettings:
        if self.estimate.filter:
            return self.estimate.filter
        diagnostics = ResidualDiagnostics.of(model, past)
        return FilterSettings.of(diagnostics.likelihood, diagnostics.discretisation)

    def _grid(self, wanted: Tensor, usual: float, rate: float, now: float) -> Tensor:
        """The integrator's times, counted from the last row. They hold the wanted ones."""
        sde, horizon = self._model.sde, float(wanted.max())
        rates = [rate, *(math.tau / p for p in sde.structure.forcing)]
        rates += [2 * sde.latent.chain.pace] if sde.latent.chain else []
        # A G that varies needs short steps even where the drift is slow.
        step = min(RESOLUTION / (max(rates) + 1e-300), max(usual, horizon / ENOUGH_STEPS))
        if horizon > MOST_STEPS * step:
            raise SdeidError(
                f"A forecast {horizon:.6g} past t = {now:.10g} takes over {MOST_STEPS:,} steps. "
                "Give nearer times, on the past's own clock."
            )
        first = torch.linspace(0, min(usual, horizon), FIRST_STEPS + 1, dtype=torch.float64)
        marks = torch.cat([wanted, first[:-1]]).unique()
        counts = (marks.diff() / step - 1e-6).ceil().clamp_min(1).long().tolist()
        pieces = zip(itertools.pairwise(marks.tolist()), counts, strict=True)
        inner = [a + (b - a) * k / count for (a, b), count in pieces for k in range(1, count)]
        return torch.cat([marks, marks.new_tensor(inner)]).unique()

    def _with_own_parameters(
        self, past: Tracks, paths: int, generator: torch.Generator
    ) -> tuple[StateSpaceModel, FittedSDE]:
        """The model to filter the past with, and the SDE in which each path has its own θ."""
        sde, root, averaged = self._uncertain
        if root is None:
            return self._model, sde
        size, model = len(self.fitted.sde.theta()), self.fitted
        errors = root @ torch.randn(root.shape[1], paths, generator=generator, dtype=root.dtype)
        if model.individuals:
            model, own = draw_parameters(model, past, model.theta() + errors.T, generator)
            shifts, sde = [(own - model.theta()).T[: len(model.sde.theta())]], continued(model.sde)
            return replace(model, sde=sde), replace(sde, shifts=tuple(shifts))
        offsets = errors[model.offsets_span()].split(size) if sde.offsets is not None else ()
        shifts = [errors[:size], *(errors[:size] + offset for offset in offsets)]
        if (omitted := self.estimate.omitted) and averaged is not None:
            own = averaged[:, torch.randint(averaged.shape[1], (paths,), generator=generator)]
            shifts = [omitted.merged(model.sde, s + omitted.links @ own, own) for s in shifts]
        return self._model, replace(sde, shifts=tuple(shifts))

    @functools.cached_property
    def _uncertain(self) -> tuple[FittedSDE, Tensor | None, Tensor | None]:
        """The SDE with room for the dropped terms, a root of the parameters' covariance, and draws
        of those terms' coefficients."""
        sde, omitted, averaged = self.fitted.sde, self.estimate.omitted, None
        covariance = sde.posterior if self.estimate.covariance is None else self.estimate.covariance
        if omitted:
            sde, averaged = omitted.added_to(sde, 0 * omitted.mean), omitted.averaged()
        return continued(sde), None if covariance is None else covariance_root(covariance), averaged


def _walk(
    sde: FittedSDE,
    x: Tensor,
    past: Tracks,
    grid: Tensor,
    leads: Tensor,
    u: Any,
    seed: int,
    latent: LatentPaths | None,
) -> Iterator[Tensor]:
    """The states at each time of the grid. Any inputs that `u` lacks keep their last values."""
    structure, now = sde.structure, past.origin + float(past.times[-1])
    inputs, noise = InputPath(u, len(leads)), wiener(structure.noises, x, seed)
    held = dict(zip(structure.inputs, past.inputs[:, -1].tolist(), strict=True))
    rows = torch.bucketize(grid[1:], leads).clamp_max(len(leads) - 1).tolist()
    yield x
    for row, (start, end) in zip(rows, itertools.pairwise(grid.tolist()), strict=True):
        given = inputs.at(row, now + (start + end) / 2)
        clock = [torch.full_like(x[:1], now + start)] if structure.timed else []
        points = torch.cat([x, input_columns(given, held, x.T).T, *clock])
        simulator = Simulator(sde.default_method, end - start)
        *_, x = simulator.walk(sde, points, [0, end - start], noise, latent)
        yield x


def _around(model: StateSpaceModel, past: Tracks) -> StateSpaceModel:
    """The filter follows a model only near its box, so that must hold the past too."""
    box, values = model.sde.box.clone(), past.states
    box[0, : len(values)].clamp_max_(values.nan_to_num(math.inf).amin(1))
    box[1, : len(values)].clamp_min_(values.nan_to_num(-math.inf).amax(1))
    return model if box.equal(model.sde.box) else replace(model, sde=replace(model.sde, box=box))
