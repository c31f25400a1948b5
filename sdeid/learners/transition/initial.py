"""The initial guess, which needs no earlier fit."""

import math

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.models.build import assemble, bounding_box
from sdeid.models.sparse import Sparse
from sdeid.sde.matrices import lower_triangle
from sdeid.sde.structure import Structure
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import ModelError, ObservationModel
from sdeid.statespace.outliers import Outliers


def data_box(tracks: Tracks, structure: Structure) -> Tensor:
    """The box around the data, with any hidden velocities, and one turn of each angle."""
    ranges = [tracks.states]
    if structure.known:
        velocities = tracks.changes() / tracks.steps.clamp_min(tracks.usual_step)
        ranges.append(velocities[structure.positions])
    ranges.append(tracks.inputs)
    if structure.timed:
        ranges.append(tracks.origin + torch.stack(tracks.times.aminmax())[None])
    box = torch.cat([bounding_box(values) for values in ranges], dim=1)
    for name in () if structure.hamiltonian else structure.angles:
        box[:, structure.states.index(name)] = box.new_tensor([-0.5, 0.5]) * structure.period(name)
    return box


def initial_guess(
    tracks: Tracks, structure: Structure, box: Tensor, sparse: Sparse, observation: ObservationModel
) -> StateSpaceModel:
    """No drift, and a constant G that explains what the observation errors leave of the changes."""
    step = tracks.usual_step
    short = tracks.steps.clamp_min(step)  # the changes are scaled to the usual step
    squares = tracks.changes().square() * step / short
    if outliers := observation.get(Outliers):  # each is in two changes
        ordinary = squares.nanquantile(max(0.5, 1 - 3 * outliers.share), dim=1, keepdim=True)
        squares = squares.minimum(ordinary.where(ordinary > 0, math.inf))
    size = squares.nanmean(1)
    sde = assemble(structure, box, sparse.drift(structure, box), sparse.noise(structure, box))
    errors = observation.variance(size[:, None])[:, 0]
    variances = (size - 2 * errors).maximum(size / 5) / step  # a change has the variance G h + 2 R
    if structure.known:  # and a position's second difference ⅔ G h³ + 6 R
        bends = _second_differences(tracks).square().nanmean(1)
        driven = (bends - 6 * errors).maximum(bends / 5) / (2 / 3 * step**3)
        variances = torch.cat([variances, driven[structure.positions]])[structure.unknown]
    entries = lower_triangle(variances.diag())
    for function, entry in zip(sde.noise_functions, entries, strict=False):
        function.theta[0] = entry
    if not sde.noise_functions:
        observation = observation.with_part(ModelError(tuple(size.tolist()), (*range(len(size)),)))
    return StateSpaceModel(sde, observation)


def noise_on_positions(tracks: Tracks) -> Tensor:
    """A first guess at R. Successive second differences have the covariance ⅙ G h³ − 4 R."""
    bends = _second_differences(tracks)
    size, link = bends.square().nanmean(1), (bends[:, 1:] * bends[:, :-1]).nanmean(1)
    noise = (size / 4 - link) / 5.5
    return noise.where(noise > size / 50, 0)


def _second_differences(tracks: Tracks) -> Tensor:
    """As if the steps were even; NaN across the end of a track."""
    gaps, usual = tracks.times.diff(), tracks.usual_step
    changes = tracks.states.diff() * usual / gaps
    return changes.where(~tracks.first[1:] & (gaps > usual / 3), math.nan).diff()
