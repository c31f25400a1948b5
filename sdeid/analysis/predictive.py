"""Predictive simulation: a fitted model, simulated as its data were recorded."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.tracks import Tracks
from sdeid.sde.boxes import contains
from sdeid.sde.simulation import Simulator, wiener
from sdeid.statespace.measuring import measured
from sdeid.statespace.observation import FieldOfView

PATHS = 300
SHORT_PATHS = 1000  # where only a few rows of each are wanted
MOST_STEPS = 1000
FEWEST_ROWS = 10
RESOLUTION = 0.3  # the step, in the model's shortest usual time scale
NOISE_STEP = 0.015  # the variance that a step adds, over the data's
CORE = 0.25  # of the distance between stable states: how near counts as having arrived


class PredictiveSimulation(NamedTuple):
    tracks: Tracks  # with the measurement noise, but without blur
    states: Tensor  # (d, times, paths): the true ones; NaN once a path has run far off
    lost: float  # the share of such paths


def longest_step(diagnostics: ResidualDiagnostics, noise_share: float) -> float:
    """It resolves the flow, any forcing and any switching. Its noise adds at most this share of
    the data's variance."""
    model, innovations, flow = (
        diagnostics.model,
        diagnostics.innovations,
        diagnostics.discretisation,
    )
    rates = [
        flow.rate / diagnostics.tracks.usual_step,
        *(math.tau / p for p in model.structure.forcing),
    ]
    rates += [model.latent.chain.pace] if model.latent.chain else []
    reach = innovations.variances.sum(1) / innovations.duration.sum()
    limit = float((noise_share * diagnostics.visited[model.structure.unknown].var(1) / reach).min())
    step = RESOLUTION / max(*rates, 1e-9 / diagnostics.tracks.usual_step)
    # A bounce misplaces a path by a share of its step, which the density near the wall shows.
    return min(step, limit / 4 if model.structure.walls else max(step / 10, limit))


def simulate_like(
    diagnostics: ResidualDiagnostics, seed: int, rows: int | None = None
) -> PredictiveSimulation:
    """So many rows at the data's own steps; or by default for as long as the data's tracks last,
    within a budget, at a multiple of their usual step."""
    model, tracks, innovations = diagnostics.model, diagnostics.tracks, diagnostics.innovations
    generator, usual = torch.Generator().manual_seed(seed), tracks.usual_step
    step = longest_step(diagnostics, NOISE_STEP)
    counted, paths = innovations.counted.nonzero()[:, 0], SHORT_PATHS if rows else PATHS
    if rows:
        gaps = tracks.steps[torch.randint(len(tracks.steps), (rows,), generator=generator)]
        step = min(step, usual) / 4
        gaps = gaps[: max(FEWEST_ROWS, int(MOST_STEPS * step / usual))]
    else:
        duration = float(tracks.steps.sum()) / tracks.starts
        step = min(step, max(duration / 200, usual))
        gap = usual * max(1, math.floor(step / usual))
        budget = MOST_STEPS // math.ceil(gap / step - 1e-9)
        gaps = torch.full([max(1, min(round(duration / gap), budget))], gap, dtype=torch.float64)
        if duration / gap <= budget:  # whole tracks begin where the data's did
            counted = counted[counted.diff(prepend=counted[:1] - 2) > 1]
    if model.structure.timed:  # the model holds only over the times that the data cover
        ends = innovations.origin[-1, counted] + gaps.sum()
        counted = counted[ends <= ends.min().maximum(model.box[1, -1])]
    starts = innovations.origin[
        :, counted[torch.randint(len(counted), (paths,), generator=generator)]
    ]
    times = torch.cat([gaps.new_zeros(1), gaps.cumsum(0)])
    noise = wiener(model.structure.noises, starts, seed)
    walk = Simulator(model.default_method, step).walk(model, starts, times.tolist(), noise)
    states = torch.stack(list(walk), dim=1)

    d, recorded = len(states), len(tracks.states)
    near = contains(model.box[:, :d], model.structure.wrapped(states).flatten(1), slack=3)
    near = near.view(len(times), paths).cumprod(0).bool()
    states = states.where(near, math.nan)
    observation, lost = diagnostics.state_space.observation, ~near[-1]
    if view := observation.get(FieldOfView):
        shown = view.shows(states[:recorded].flatten(1)).view_as(near)
        shown[0] = True
        near, lost = shown.cumprod(0).bool(), torch.zeros_like(lost)
        states = states.where(near, math.nan)
    true, stated = states[:recorded].mT.flatten(1), tracks.errors
    if stated is not None:
        stated = stated[:, torch.randint(len(tracks.times), true.shape[1:], generator=generator)]
    seen = measured(observation, true, generator, stated)
    kept = near.T.flatten()
    begins = starts[-1] if model.structure.timed else times.new_zeros(paths)
    simulation = Tracks(
        (times + begins[:, None]).flatten()[kept],
        seen[:, kept],
        starts[d : d + len(tracks.inputs)].repeat_interleave(len(times), dim=1)[:, kept],
        (torch.arange(len(times)) == 0).repeat(paths)[kept],
        errors=None if stated is None else stated[:, kept],
    )
    return PredictiveSimulation(simulation, states, float(lost.double().mean()))


def autocorrelation(tracks: Tracks, values: Tensor, lags: Tensor) -> Tensor:
    """Of values, (k, rows), as (k, lags). A row is paired with the one nearest to a lag later."""
    usual = tracks.usual_step
    clock = (
        tracks.times.diff(prepend=tracks.times[:1])
        .where(~tracks.first, 2 * lags[-1] + 2 * usual)
        .cumsum(0)
    )
    centred = values - values.nanmean(1, keepdim=True)
    rows, result = torch.arange(0, len(clock), 1 + len(clock) // 30_000), []
    for lag in lags:
        later = torch.searchsorted(clock, clock[rows] + lag - usual / 2).clamp_max(len(clock) - 1)
        later = later if lag else rows
        paired = (clock[later] - clock[rows] - lag).abs() <= usual / 2
        a, b = centred[:, rows[paired]], centred[:, later[paired]]
        result.append((a * b).nanmean(1) / (a.square().nanmean(1) * b.square().nanmean(1)).sqrt())
    return torch.stack(result, dim=1)


def residence_times(states: Tensor, gap: float, stable: Tensor, width: Tensor) -> list[float]:
    """The mean time from arriving near each stable state, (d, k), to arriving near another.

    It is the time spent over the exits seen, so a stay that is cut short still counts.
    """
    scaled, centres = states / width[:, None, None], stable / width[:, None]
    apart = torch.cdist(centres.T, centres.T).fill_diagonal_(math.inf).amin(1)
    distances = torch.cdist(scaled.flatten(1).T.nan_to_num(1e9), centres.T).view(
        *states.shape[1:], -1
    )
    inside, which = (distances < CORE * apart).max(2)
    times = torch.arange(len(inside))[:, None]
    last = times.where(inside, -1).cummax(0).values
    home = which.gather(0, last.clamp_min(0)).where((last >= 0) & states[0].isfinite(), -1)
    stays = [(home[:-1] == k) & (home[1:] >= 0) for k in range(len(apart))]
    return [gap * float(s.sum() / (s & (home[1:] != k)).sum()) for k, s in enumerate(stays)]
