"""The fit of interacting particles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.chance import critical_gain
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.equations import Progress
from sdeid.learners.estimate import Estimate
from sdeid.learners.transition.penalty import FURTHER, PART, PARTNER, TERM_LEVEL
from sdeid.learners.units.regression import (
    FEWEST_STEPS,
    Regression,
    random_walk,
    selected,
    two_stage,
    with_noise,
)
from sdeid.learners.units.steps import Residuals, Steps
from sdeid.models.particles import Neighbours, PairForce, ParticleModel
from sdeid.models.sparse import Sparse, degrees
from sdeid.models.terms import Terms
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import Quadratic
from sdeid.sde.batch import Batch
from sdeid.sde.structure import Structure

SPLINES = 24
FIRST_NEIGHBOURS, FIRST_PAIRS = 32, 4e6  # the first cut-off holds so many, whichever is more
MARGIN = 1.5, 3.0  # the least and the most that the cut-off may be, over the force's extent
MOST_PAIRS = 1e8
MOST_ROUNDS = 8
INNER = 0.1  # the least share of the steps that is kept in a cropped field of view
BARRED = 1e12  # a penalty that no gain reaches
VAGUE = 1e4  # standard errors: the prior deviation of a term of the outer field


def fit_particles(
    tracks: Tracks, structure: Structure, family: Sparse, report: Callable[[Progress], None]
) -> Progress:
    """One regression for all particles, on the splines of the pair force and the outer field's
    terms. The cut-off of the neighbour lists grows or shrinks until it lies a little beyond the
    force. A round costs O(pairs within the cut-off), and two or three are needed."""
    steps = Steps.of(tracks, structure)
    assert steps.frames is not None
    walk, neighbours = (
        random_walk(structure, steps),
        Neighbours(steps.points, steps.frames, structure),
    )
    residuals, outer = Residuals.of(walk, steps), family.drift(structure, walk.box)[0]
    deepest = _deepest(steps, residuals)
    pair, widest = _first_pair_force(neighbours, structure, deepest or math.inf)
    model = ParticleModel(
        structure, walk.box, walk.drift_functions, walk.noise_functions, pair=pair
    )
    terms = steps.ends(Batch.of(outer.library, structure.variables))
    least = critical_gain(TERM_LEVEL / (structure.dimension * len(outer.library)))
    least = max(least, math.log(len(steps.lengths)) / 2)
    penalties = [least + (degree - 1) / 2 for degree in degrees(outer, structure)]
    fit = functools.partial(_refitted, outer, penalties, terms, steps)
    model, usable = replace(model, longest=walk.longest), residuals.usable
    for _ in range(MOST_ROUNDS):
        features = pair.features(neighbours)
        if steps.view and deepest:  # so that every particle within the cut-off is seen
            margin = max(steps.view.escape, pair.reach)
            model = replace(model, margin=margin, is_cramped=pair.reach >= deepest)
            residuals = replace(residuals, usable=usable & (steps.view.depths >= margin))
        model = fit(replace(model, pair=pair), features, residuals)
        if settled := (reach := _next_reach(model.pair, widest)) == pair.reach:
            break
        pair = replace(pair, reach=reach)
    model, residuals, blocks = with_noise(
        model, steps, Residuals.of(model, steps), family.noise_degree
    )
    model = fit(model, features, residuals)
    assert model.posterior is not None
    model = replace(model, posterior=torch.block_diag(model.posterior, *blocks))
    report(
        progress := Progress("final", residuals.loss, model, estimate=Estimate(converged=settled))
    )
    return progress


def _deepest(steps: Steps, residuals: Residuals) -> float:
    """The widest margin that a cropped view can spare, or 0 if steps can leave even from there."""
    if not steps.view:
        return 0.0
    depths = steps.view.depths[residuals.usable.all(0)].sort(descending=True).values
    spared = depths[max(FEWEST_STEPS, int(INNER * len(depths))) :]
    # What remains must be wider than a step, or no field can be fitted in it.
    deepest = float(min(spared[0], depths[0] - steps.view.escape)) if len(spared) else 0.0
    return deepest if deepest > steps.view.escape else 0.0


def _first_pair_force(
    neighbours: Neighbours, structure: Structure, deepest: float
) -> tuple[PairForce, float]:
    """One of zero; and the widest cut-off that the box, the view and the cost allow."""
    nearest, further = (neighbours.nearest(k)[1].norm(dim=0) for k in (1, FIRST_NEIGHBOURS))
    positions, nearest = neighbours.positions, nearest[nearest > 0]
    if not len(nearest):
        raise SdeidError("No two particles are ever seen apart at one time. Check columns.track.")
    widest = MARGIN[0] * float((positions.amax(1) - positions.amin(1)).norm())
    widest = min([widest, deepest, *(structure.period(name) / 2 for name in structure.angles)])
    reach, spacing = float(further.median()), float(nearest.median())
    if reach:  # the number of pairs grows at most as the volume
        growths = (
            max(1, 2 * n / (FIRST_NEIGHBOURS * len(further))) for n in (FIRST_PAIRS, MOST_PAIRS)
        )
        reach, widest = (min(widest, reach * g ** (1 / structure.dimension)) for g in growths)
    zeros = torch.zeros(SPLINES, dtype=torch.float64)
    least = min(float(nearest.min()), widest / 2)
    return PairForce(least, spacing, reach or widest, zeros, zeros.diag()), widest


def _next_reach(pair: PairForce, widest: float) -> float:
    ratio = (pair.reach - pair.least) / (pair.extent - pair.least) if pair.extent else MARGIN[0]
    if MARGIN[0] <= ratio <= MARGIN[1]:
        return pair.reach
    return min(widest, pair.least + 2 * (pair.extent - pair.least))


def _refitted(
    outer: Terms,
    penalties: list[float],
    terms: tuple[Tensor, Tensor],
    steps: Steps,
    model: ParticleModel,
    features: Tensor,
    residuals: Residuals,
) -> ParticleModel:
    """The parameters are the splines' second differences, and then each component's terms.

    The differences have a Gaussian prior whose log variance is a parabola in the distance, set by
    the evidence. So the force may be steep at short range, and fades where the data show none.
    That prior would also fade a force that never ends, and with a narrow band, wherever pairs are
    few. So two last parameters, a constant force and a spring, give a rival fit, whose distance
    from this one widens the band.
    """
    d, size = len(features), len(penalties)
    count, precisions = SPLINES + d * size, residuals.precisions / residuals.dispersions[:, None]
    moments, places = torch.zeros(count, 2 * count + 1).double(), torch.arange(count)
    for i, own in enumerate(features):
        ends = torch.cat([own[:, :-1], terms[0]]), torch.cat([own[:, 1:], terms[1]])
        rows = torch.cat([places[:SPLINES], places[SPLINES + i * size :][:size]])
        columns = torch.cat([rows, rows + count, rows.new_tensor([2 * count])])
        regression = Regression(*ends, residuals.targets[i], steps.lengths, precisions[i])
        moments[rows[:, None], columns] += regression.moments().cpu()
    # The differences are in units of the force that moves a particle as far as its noise does.
    unit = float((residuals.usable.sum() / (residuals.precisions * steps.lengths**2).sum()).sqrt())
    sums = unit * (places[:SPLINES] - places[:SPLINES, None] + 1).clamp_min(0).double()
    scales = VAGUE * moments.diagonal()[SPLINES:].clamp_min(1e-200).rsqrt()
    # A cubic B-spline peaks one knot before its number.
    peaks = torch.tensor([model.pair.distance(k - 1) for k in range(SPLINES)]).double()
    tails = unit * torch.stack([peaks**0, peaks / model.pair.spacing], 1)
    basis = torch.cat([torch.block_diag(sums, scales.diag()), pad(tails, (0, 0, 0, d * size))], 1)
    local, along = two_stage(moments).along(basis), places.double() / SPLINES
    traits = torch.stack([along**0, 3 * along, 3 * along**2], 1) * (places < SPLINES)[:, None]
    traits, tail = torch.block_diag(traits, torch.eye(2).double()), [count, count + 1]
    prior = evidence.Prior(traits, torch.zeros(5).double(), torch.full((5,), -math.inf).double())

    def part(kept: list[int], prior: evidence.Prior) -> tuple[Quadratic, Tensor, evidence.Prior]:
        own = Quadratic(0.0, local.gradient[kept], local.curvature[kept][:, kept])
        return own, torch.zeros_like(own.gradient), replace(prior, features=traits[kept])

    def best(loss: Quadratic, costs: list[float]) -> list[int]:
        costs = [*costs, BARRED, BARRED]
        return [k for k in selected(loss, costs, [not c for c in costs])[0] if SPLINES <= k < count]

    def tuned(kept: list[int], prior: evidence.Prior) -> evidence.Prior:
        own, origin, start = part(kept, prior)
        return replace(evidence.tune(start, own, origin, 20)[0], features=traits)

    def cost(kept: list[int]) -> float:
        return evidence.posterior(*part(kept, prior)).cost

    # A trap and a long-range attraction look alike. The trap is the plainer, so the force must add
    # to the field that free particles would get, whose linear terms it cannot cheaply replace.
    costs, splines = [0.0] * SPLINES + d * penalties, list(range(SPLINES))
    free, chosen = best(local, [BARRED] * SPLINES + d * penalties), list(range(SPLINES, count))
    linear = [k for k in free if degrees(outer, model.structure)[(k - SPLINES) % size] <= 1]
    costs = [PARTNER if k in linear else c for k, c in enumerate(costs)]
    for _ in range(2):
        prior = tuned(splines + chosen, prior)
        chosen = best(local._replace(curvature=local.curvature + prior.precision.diag()), costs)
    costs, both = [cost(splines[:k] + chosen) for k in range(SPLINES + 1)], sorted({*free, *chosen})
    hyperprior = evidence.HYPERPRECISION * float(prior.settings.square().sum()) / 2
    needed = next(k for k, own in enumerate(costs) if own < min(costs) + FURTHER)
    if not (needed and cost(both) - hyperprior > cost(splines + both) + PART):
        needed, chosen = 0, free
    kept = splines + chosen if needed else chosen
    fit = evidence.posterior(*part(kept, prior))
    theta, covariance = (
        basis[:, kept] @ fit.mean,
        basis[:, kept] @ fit.covariance @ basis[:, kept].T,
    )
    band = covariance[:SPLINES, :SPLINES]
    if needed:  # the band also holds an endless force, where that fits the data as well
        endless = splines + both + tail
        rival = evidence.posterior(*part(endless, tuned(endless, prior)))
        apart = basis[:SPLINES, endless] @ rival.mean - theta[:SPLINES]
        band = band + apart.outer(apart)
    else:  # the band then shows what the data rule out
        vague = evidence.posterior(
            *part(splines + chosen, replace(prior, settings=0 * prior.settings))
        )
        band = sums @ vague.covariance[:SPLINES, :SPLINES] @ sums.T
    extent = model.pair.distance(needed) if needed else 0.0
    pair = replace(model.pair, theta=theta[:SPLINES], covariance=band, extent=extent)
    drift = tuple(replace(outer, theta=own).pruned() for own in theta[SPLINES:].view(d, -1))
    return replace(model, drift_functions=drift, pair=pair, posterior=covariance[chosen][:, chosen])
