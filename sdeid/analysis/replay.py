"""A few of a recording's tracks, and the model run again from their starts under their inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.predictive import longest_step
from sdeid.analysis.residuals import MOST_ROWS, ResidualDiagnostics
from sdeid.data.tracks import Tracks
from sdeid.sde.boxes import contains
from sdeid.sde.chains import Changes, Populations
from sdeid.sde.latent import drawn
from sdeid.sde.latent_paths import LatentPaths
from sdeid.sde.simulation import Simulator, seeded, wiener
from sdeid.statespace.measuring import measured
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import FieldOfView
from sdeid.statespace.smoother import smooth

POINTS = 350  # along a track: about one for each pixel of a panel
MOST_TRACKS = 8  # unless they are so short as to have fewer steps in all than
FEWEST_STEPS = 80
NOISE_STEP = 0.5  # the variance that a step may add, over the data's
STEPS = 400  # for a steady model, which looks alike throughout
UNSTEADY_STEPS = 10_000
FAR = 3.0  # widths of the data, beyond which a path has run off


class Course(NamedTuple):
    """Tracks side by side, as (..., times, tracks). They are NaN where a track has ended."""

    times: Tensor  # on the data's clock
    seen: Tensor  # the recorded states, as measured
    states: Tensor  # all the true ones; for the data, smoothed
    deviations: Tensor
    chain: Tensor  # (chain's states, ...): the chance of each


class Replay(NamedTuple):
    data: Course
    simulation: Course
    is_whole: bool  # whether the tracks are shown to their ends


def replay(
    model: StateSpaceModel, tracks: Tracks, diagnostics: ResidualDiagnostics, seed: int
) -> Replay:
    sde, chain = model.sde, model.sde.latent.chain
    step = longest_step(diagnostics, NOISE_STEP)
    unsteady = sde.structure.timed and (sde.structure.trend or isinstance(chain, Changes))
    reach = step * (UNSTEADY_STEPS if unsteady else STEPS)
    shown, is_whole = _stretches(tracks, _chosen(model, tracks), reach)
    passes = ResidualDiagnostics.of_all(model, shown)

    heads, lengths = _extents(shown)
    longest = int(lengths.max())
    places = torch.arange(0, longest, math.ceil(longest / POINTS))[:, None]
    rows, ended = heads + places.minimum(lengths - 1), places >= lengths
    means, variances = smooth(passes.likelihood, passes.state_space, passes.discretisation)
    chances = torch.ones_like(shown.times[None])
    if chain:
        mixture = passes.likelihood.mixture(passes.state_space, passes.discretisation)
        chances = mixture.posterior.smoothed.T
    columns = shown.origin + shown.times, shown.states, means, variances.sqrt(), chances
    held = Course(*(values[..., rows] for values in columns))
    data = Course(*(values.masked_fill(ended, math.nan) for values in held))
    return Replay(data, _simulated(passes, held, rows, int(lengths.argmax()), step, seed), is_whole)


def _extents(tracks: Tracks) -> tuple[Tensor, Tensor]:
    """Each track's first row, and its number of rows."""
    heads = tracks.first.nonzero()[:, 0]
    return heads, heads.diff(append=heads.new_tensor([len(tracks.first)]))


def _chosen(model: StateSpaceModel, tracks: Tracks) -> Tensor:
    """The longest track, or several if they are short or differ in kind."""
    lengths = _extents(tracks)[1]
    usual = int(lengths[lengths > 1].median())
    count = min(MOST_TRACKS, math.ceil(POINTS / usual))
    if isinstance(model.sde.latent.chain, Populations):
        count = MOST_TRACKS
    count = max(count, math.ceil(FEWEST_STEPS / (usual - 1)))
    if count == 1:
        return lengths.argmax()[None]
    # Where tracks end by leaving the view, the long ones are not like the others.
    fair = (lengths >= (2 if model.observation.get(FieldOfView) else usual)).nonzero()[:, 0]
    return fair[:: math.ceil(len(fair) / count)]


def _stretches(tracks: Tracks, chosen: Tensor, reach: float) -> tuple[Tracks, bool]:
    """Those tracks for so long a time from their starts, and whether that is all of them."""
    heads, lengths = _extents(tracks)
    pieces = []
    for head, length in zip(heads[chosen].tolist(), lengths[chosen].tolist(), strict=True):
        times = tracks.times[head : head + min(length, MOST_ROWS // len(chosen))]
        within = max(int((times <= times[0] + reach).sum()), min(len(times), POINTS // 8))
        pieces.append(head + torch.arange(within))
    rows = torch.cat(pieces)
    return tracks.among(rows, tracks.first[rows]), len(rows) == int(lengths[chosen].sum())


def _simulated(
    passes: ResidualDiagnostics, data: Course, rows: Tensor, longest: int, step: float, seed: int
) -> Course:
    """All the paths take the steps of the longest track. They have its errors, but no blur."""
    sde, tracks, observation = passes.model, passes.tracks, passes.state_space.observation
    d, recorded, generator = len(data.states), len(data.seen), seeded([seed, 1], rows.device)
    elapsed = data.times[:, longest] - data.times[0, longest]
    times, x = data.times[0] + elapsed[:, None], data.states[:, 0].clone()
    for wall in sde.structure.walls:
        wall.bounce(x)
    noise, latent = wiener(sde.structure.noises, x, seed), LatentPaths(sde, generator)
    latent.states = drawn(data.chain[:, 0].T, generator)
    # Each path is under the inputs that its own track had by then.
    own = torch.searchsorted(data.times.T.contiguous(), times.T.contiguous(), right=True).T - 1
    conditions = tracks.inputs[:, rows.gather(0, own.clamp_min(0))]
    conditions = torch.cat([conditions, times[None]]) if sde.structure.timed else conditions
    states, chains = [x], [latent.states]
    for k, gap in enumerate(elapsed.diff().tolist()):
        if gap:
            simulator = Simulator(sde.default_method, min(step, gap))
            points = torch.cat([x, conditions[:, k]])
            *_, x = simulator.walk(sde, points, [0, gap], noise, latent if sde.latent else None)
        states.append(x)
        chains.append(latent.states)
    true = torch.stack(states, dim=1)
    flat = true.flatten(1)
    stated = None if tracks.errors is None else tracks.errors[:, rows.flatten()]
    seen = measured(observation, flat[:recorded], generator, stated)
    kept = contains(sde.box[:, :d], sde.structure.wrapped(flat), FAR)
    if view := observation.get(FieldOfView):
        kept &= view.shows(seen)
    else:
        kept &= (times <= data.times[-1] + 1e-6 * tracks.usual_step).flatten()
    ended = ~kept.view_as(times).cumprod(0).bool()
    chain = torch.eye(len(data.chain)).to(times)[:, torch.stack(chains)]
    columns = times, seen.view_as(data.seen), true, torch.zeros_like(true), chain
    return Course(*(values.masked_fill(ended, math.nan) for values in columns))
