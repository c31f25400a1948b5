"""The constraints on a step: variances stay positive, and each parameter within its bounds."""

import math

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.models.positive import PositiveModel
from sdeid.models.terms import Terms
from sdeid.optim.levenberg_marquardt import Constraints
from sdeid.statespace.likelihood import remoteness
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import MeasurementNoise, VaryingNoise

SPREAD_POINTS, REMOTE_POINTS = 1000, 200
MOST_FALL = 50.0  # the factor by which a variance may fall in one step; this keeps it above zero
SURE = 4.0  # deviations of the measurement noise, within which a state surely was


def extreme_rows(tracks: Tracks) -> Tensor:
    """Complete rows that span the data: an even sample, the remotest, and each variable's ends."""
    complete = tracks.states.isfinite().all(0)
    rows = complete.nonzero()[:, 0] if complete.any() else torch.arange(len(complete))
    values = [*tracks.states, *tracks.inputs, tracks.times]
    values = values if complete.all() else [x[rows].nan_to_num(float(x.nanmean())) for x in values]
    remote = remoteness(values).topk(min(REMOTE_POINTS, len(rows))).indices
    ends = torch.stack([end for x in values for end in (x.argmin(), x.argmax())])
    return torch.cat([rows[ends], rows[remote], rows[:: 1 + len(rows) // SPREAD_POINTS]])


def support(tracks: Tracks, rows: Tensor, model: StateSpaceModel) -> Tensor:
    """The points, (variables, n), at which the states were at these rows."""
    states, structure = tracks.states[:, rows], model.sde.structure
    states = states.where(states.isfinite(), states.nanmean(1, keepdim=True))
    noise = model.observation.variance(states).sqrt()
    if structure.known:
        later = (rows + 1).clamp_max(len(tracks.times) - 1)
        steps = tracks.times[later] - tracks.times[rows]
        steps = steps.where(~tracks.first[later] & (steps > 0), math.nan)
        velocities = (tracks.states[:, later] - states) / steps.maximum(steps.nanmedian())
        states = torch.cat([states, velocities[structure.positions].nan_to_num(0, 0, 0)])
        noise = torch.cat([noise, 2**0.5 * noise[structure.positions] / steps.nanmedian()])
    middle, (low, high) = states.median(1, keepdim=True).values, states.aminmax(dim=1, keepdim=True)
    states = states.clamp(
        (low + SURE * noise).minimum(middle), (high - SURE * noise).maximum(middle)
    )
    centres = model.sde.box.to(states).mean(0)[len(states) : structure.dimension]
    hidden = centres[:, None].expand(-1, len(rows))
    return torch.cat([states, hidden, tracks.points(rows, structure.timed)[len(tracks.states) :]])


def variance_rows(model: StateSpaceModel, points: Tensor) -> Tensor:
    """The matrix that maps θ to the variances that must be positive at each point."""
    return torch.cat([_noise_rows(model, points), _error_rows(model, points)])


def _error_rows(model: StateSpaceModel, points: Tensor) -> Tensor:
    """Each state's error variance, where that follows the states."""
    size, noise = len(model.theta()), model.observation.get(MeasurementNoise)
    if not (noise and model.observation.get(VaryingNoise)):
        return points.new_zeros(0, size)
    values = points[: len(noise.variances)]
    rows = points.new_zeros(size, *values.shape)
    for part, span in model.part_spans():
        if isinstance(part, MeasurementNoise | VaryingNoise):
            rows[span] = part.variance_slopes(values)
    return rows[:, list(noise.fitted)].flatten(1).T


def _noise_rows(model: StateSpaceModel, points: Tensor) -> Tensor:
    """Each Gⱼⱼ, where G is linear in θ. Its other forms are squares or exponentials."""
    sde, size = model.sde, len(model.theta())
    linear = not (sde.structure.hamiltonian or isinstance(sde, PositiveModel))
    if not (linear and sde.noise_functions and all(f.linear for f in sde.noise_functions)):
        return points.new_zeros(0, size)
    spans, blocks = model.spans()[len(sde.drift_functions) :], []
    for j in range(len(sde.structure.unknown)):
        function, span = spans[j * (j + 3) // 2]
        seen = sde.seen_by(type(function), points)[..., None]
        block = points.new_zeros(points.shape[1], size)
        block[:, span] = function.sensitivity(seen, (0,), points.new_ones(1))[:, 0]
        blocks.append(block)
    first, count = torch.cat(blocks), spans[-1][1].stop
    blocks = [first]
    for start in range(size)[model.offsets_span()][::count]:
        blocks.append(first.clone())
        blocks[-1][:, start : start + count] = first[:, :count]
    return torch.cat(blocks)


def negative_rows(tracks: Tracks, model: StateSpaceModel) -> Tensor:
    """The rows, among all, at which a variance is lowest below zero."""
    sde, everywhere = (
        model.pruned().sde,
        torch.arange(len(tracks.times), device=tracks.times.device),
    )
    if all(isinstance(f, Terms) and set(f.library) <= {"1"} for f in sde.noise_functions):
        return everywhere[:0]
    points, diagonal = (
        support(tracks, everywhere, model),
        sde.reported_rows[len(sde.structure.unknown) :],
    )
    pieces = points.split(sde.chunk_points(), dim=1)
    lowest = torch.cat(
        [torch.cat([r.kramers_moyal(p)[diagonal] for r in sde.regimes]).amin(0) for p in pieces]
    )
    values, rows = lowest.topk(min(REMOTE_POINTS, len(lowest)), largest=False)
    return rows[values < 0]


def step_constraints(model: StateSpaceModel, variances: Tensor) -> Constraints:
    """For a step from this model, whose `variance_rows` are given."""
    theta = model.theta()
    now = variances @ theta
    rows, least = [variances], [now.abs() / MOST_FALL - now]
    for k, *pair in model.bounds():
        for sign, bound in zip((1, -1), pair, strict=True):
            if math.isfinite(bound):
                rows.append(
                    theta.new_zeros(1, len(theta)).index_fill_(
                        1, theta.new_tensor([k]).long(), sign
                    )
                )
                least.append(sign * (bound - theta[k, None]))
    return Constraints(torch.cat(rows) if len(rows) > 1 else variances, torch.cat(least))
