"""Walls and exits propose themselves where the recorded values stop short."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.data.edges import Edge, sharp_edge
from sdeid.data.tracks import GOLDEN, Tracks
from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import PART
from sdeid.sde.structure import Structure
from sdeid.sde.walls import Wall
from sdeid.statespace.boundaries import boundaries_of, noise_along
from sdeid.statespace.bounded_step import Boundary
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.observation import Clipping, EdgeBlur, FieldOfView, MeasurementNoise, Rounding

NEAREST = 50  # rows, which show the noise at the end of a range
FEWEST_LEVELS = 5  # within a step of the end; fewer make the state a count
VANISHING = 3.0  # G grows by more within two steps of where it dies out
NUDGE = 0.05  # a finite difference: in deviations of a step, or as a share of a variance
MOST_NUDGES = 10
WORTH_MOVING = 1.0  # of log-likelihood: little, since a drift that stands in for a move hides it


def walls_and_exits(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """All the sharp ends of the states' ranges together. Measurement noise hides them until it is
    in the model, so they are then proposed anew."""
    structure, recorded = now.structure, len(fit.tracks.states)
    if now.order == 2 or structure.hamiltonian or now.observation.exposure:
        return
    clipping = now.observation.get(Clipping) or Clipping((), ())
    taken = {(b.state, b.side) for b in boundaries_of(fit.model)}
    taken |= {(j, side) for j, _, side in clipping.limits()}
    noisy, promise, names = fit.innovations.noisy().tolist(), 0.0, []
    for j, name in enumerate(structure.states[:recorded]):
        for side in (1, -1) if noisy[j] and name not in structure.angles else ():
            if (j, side) not in taken and (found := _boundary(fit, j, side)):
                boundary, edge = found
                now = _blurred(_with(now, boundary, recorded), j, edge.blur, recorded)
                promise += edge.gain
                names.append(_name(boundary, structure))
    noise = " under noise" if fit.model.observation.hides_state else ""
    yield Proposal(", ".join(names) + noise, promise, now)


def moved_boundaries(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """Newton's step in each position. Where rows are inexact, the likelihood knows it better than
    the ends of their histogram do."""
    boundaries = boundaries_of(fit.model)
    if not (boundaries and fit.model.observation.hides_state):
        return
    recorded, promise, names = len(fit.tracks.states), 0.0, []
    start = replace(now, structure=fit.model.sde.structure, observation=fit.model.observation)

    def loss(new: Specification) -> float:
        sde = replace(fit.model.sde, structure=new.structure)
        model = replace(fit.model, sde=sde, observation=new.observation)
        return float(Innovations.of(fit.likelihood, model, fit.point.discretisation).loss.sum())

    # The edges show the noise better than the fit knows it, and its error would move them.
    start = _noisier(start, _newton([loss(_noisier(start, k)) for k in (-1, 0, 1)])[0])
    middle = loss(start)
    for boundary in boundaries:
        nudge = NUDGE * float(fit.point.variances[boundary.state].sqrt())
        nearby = (boundary._replace(position=boundary.position + k * nudge) for k in (-1, 1))
        lower, upper = (loss(_with(start, other, recorded)) for other in nearby)
        nudges, gain = _newton([lower, middle, upper])
        if gain > WORTH_MOVING:
            position = round(boundary.position + nudges * nudge, 2 - math.floor(math.log10(nudge)))
            now = _with(now, moved := boundary._replace(position=position), recorded)
            promise += gain
            names.append(_name(moved, now.structure))
    yield Proposal(", ".join(names), promise, now)


def _newton(losses: list[float]) -> tuple[float, float]:
    """From the losses at −1, 0 and 1 nudges: the best number of nudges, and its gain."""
    lower, middle, upper = losses
    slope, curvature = (upper - lower) / 2, max(upper + lower - 2 * middle, 1e-9)
    nudges = max(-MOST_NUDGES, min(MOST_NUDGES, -slope / curvature))
    return nudges, -nudges * (slope + nudges * curvature / 2)


def _noisier(now: Specification, nudges: float) -> Specification:
    if not (noise := now.observation.get(MeasurementNoise)):
        return now
    noise = noise.with_parameters([v * (1 + NUDGE * nudges) for v in noise.parameters])
    return replace(now, observation=now.observation.with_part(noise))


def _boundary(fit: Fit, j: int, side: int) -> tuple[Boundary, Edge] | None:
    tracks, observation, innovations = fit.fitter.tracks, fit.model.observation, fit.innovations
    values, rounding = side * tracks.states[j], observation.get(Rounding)
    grain = rounding.grains[j] if rounding else 0.0
    if grain:  # normal errors of half a grain smooth the histogram's stairs away
        shares = torch.arange(1, len(values) + 1).to(values) * GOLDEN % 1
        values = values + grain / 2 * torch.special.ndtri(shares)
    last = float(values.nan_to_num(math.inf).min())
    depths = values - last

    nearness = (side * innovations.origin[j]).where(innovations.counted, math.inf)
    nearest = nearness.topk(min(NEAREST, int(innovations.counted.sum())), largest=False).indices
    points, free = innovations.origin[:, nearest], fit.model.sde.structure.unknown.index(j)
    noise = float(observation.variance(points[: len(tracks.states)])[j].mean()) + grain**2 / 3
    variance = float(innovations.variances[free, nearest].median())
    if fit.model.sde.latent.chain:  # that variance is then mostly the quietest regime's
        moves = innovations.tracks.states[j].diff()[nearest - 1]
        variance = max(variance, float(moves.square().nanmean()))
    step = math.sqrt(variance + noise)
    # Tracks may all begin on a line that is no boundary.
    edge = sharp_edge(depths[~tracks.first], step, math.sqrt(noise))
    # Under noise the histogram can hardly tell sharp from soft, which is left to the selector.
    if not edge or edge.gain < 3 * PART or edge.sharpness < (0 if noise else PART):
        return None
    if len(depths[depths < step].unique()) < FEWEST_LEVELS:
        return None
    if grain and not observation.without(Rounding).hides_state:
        edge = edge._replace(depth=_within_cell(side * tracks.states[j], grain) - last)
    points[j] = position = side * _roundest(last, edge) + 0.0
    shifts = points.new_tensor([[0], [2 * side * step]])
    there, within = noise_along(fit.model.sde, points, j, shifts).mean(1)
    # Where G falls to zero, as a square root's does, a state turns back with no wall.
    if within > VANISHING * there and (noise or _steps_shrink(tracks, depths, step)):
        return None
    return Boundary(j, position, side, not _tracks_end(tracks, depths - edge.depth, step)), edge


def _within_cell(values: Tensor, grain: float) -> float:
    """A lower edge lies as far into its cell as that is filled, compared with the next."""
    last = float(values.nan_to_num(math.inf).min())
    first, second = (int((((values - last) / grain).round() == k).sum()) for k in (0, 1))
    return last + grain * (0.5 - min(1, first / max(1, second)))


def _steps_shrink(tracks: Tracks, depths: Tensor, step: float) -> bool:
    """Whether the steps from an edge are far smaller than those further in. A fit that lacks a
    boundary can say so wrongly."""
    squares, starts = depths.diff().square().where(~tracks.first[1:], math.nan), depths[:-1] / step
    there, within = squares[starts < 0.5].nanmean(), squares[(starts - 3).abs() < 1].nanmean()
    return bool(there < 2 / VANISHING * within)


def _tracks_end(tracks: Tracks, depths: Tensor, step: float) -> bool:
    """Whether the tracks near an edge break off, or pause, nearly as often as a free step would
    cross it; and not just as often as elsewhere."""
    paused = tracks.times.diff(append=tracks.times[-1:]) > 1.5 * tracks.usual_step
    ends = (tracks.first.roll(-1) | paused | depths.roll(-1).isnan()).to(depths)
    near = depths < step
    usual, crossing = ends[depths >= step].mean(), torch.special.ndtr(-depths[near] / step).mean()
    return bool(ends[near].mean() > usual + (1 - usual) * crossing / 3)


def _roundest(last: float, edge: Edge) -> float:
    """The roundest number that a lower edge may be at. No value is behind one without blur."""
    middle = last + edge.depth
    low, high = (
        (middle - edge.error, middle + edge.error) if edge.blur else (last - 6 * edge.error, last)
    )
    if not low < high:
        return middle
    digits = -math.ceil(math.log10(high - low)) - 1
    while not low <= round((low + high) / 2, digits) <= high:
        digits += 1
    return round((low + high) / 2, digits)


def _name(boundary: Boundary, structure: Structure) -> str:
    kind = "wall" if boundary.reflects else "exit"
    return f"{kind} at {structure.states[boundary.state]} = {boundary.position:.7g}"


def _with(now: Specification, boundary: Boundary, recorded: int) -> Specification:
    """In place of any on the same side."""
    j, position, side, reflects = boundary
    if reflects:
        others = (wall for wall in now.structure.walls if (wall.state, wall.side) != (j, side))
        walls = *others, Wall(j, position, side)
        return replace(now, structure=replace(now.structure, walls=walls))
    view = now.observation.get(FieldOfView) or FieldOfView((None,) * recorded, (None,) * recorded)
    return replace(now, observation=now.observation.with_part(view.with_limit(j, position, side)))


def _blurred(now: Specification, j: int, blur: float, recorded: int) -> Specification:
    """With the edge's blur, unless the model has errors that account for it."""
    if not blur or now.observation.without(EdgeBlur).hides_state:
        return now
    variances = list((now.observation.get(EdgeBlur) or EdgeBlur((0.0,) * recorded)).variances)
    variances[j] = max(variances[j], blur**2)
    return replace(now, observation=now.observation.with_part(EdgeBlur(tuple(variances))))
