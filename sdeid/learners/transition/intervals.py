"""The covariance of an estimate."""

import torch
from torch import Tensor

from sdeid.learners.transition.fit import Fit
from sdeid.optim.levenberg_marquardt import RIDGE, inverse
from sdeid.statespace.boundaries import boundaries_of
from sdeid.statespace.model import StateSpaceModel

SANDWICH_ROWS = 150_000
SANDWICH_WORK, ROWS_A_PARAMETER = 2e10, 40  # rows times parameters², unless that leaves fewer
SLOPE_ROWS = 4000
MOST_SLOPES = 40  # parameters, beyond which Fisher's information stands in for the slopes
FINE = 0.05  # the rate times the step, below which the score's slope is the information


def covariance(fit: Fit) -> Tensor:
    """The sandwich A⁻¹ B A⁻ᵀ for the parameters of `fit.model.pruned()`.

    B is the score's observed covariance, so heavy tails widen the intervals. A is the score's
    true slope. Over coarse steps that differs from the information, by a factor that finite
    differences on a sample show. Priors add their precision to both.
    """
    model, whole, discretisation = fit.model.pruned(), fit.likelihood, fit.point.discretisation
    size = len(model.theta())
    rows = min(SANDWICH_ROWS, max(ROWS_A_PARAMETER * size, int(SANDWICH_WORK / (1 + size) ** 2)))
    some = whole if model.sde.latent.chain else whole.on(whole.tracks.worth(rows, 500))
    information, meat = some.sandwich(model, discretisation, 1 / fit.point.dispersions)
    more, precision = whole.count / some.count, fit.prior.precision[fit.model.kept()].diag()
    directions = model.directions(model.chosen())
    slope = directions.T @ information @ directions
    curved = discretisation.rate > FINE or boundaries_of(model) or model.observation.censors
    # Where states are hidden, the responses are all but complete, and each difference is dear.
    curved = curved and model.sde.structure.dimension == len(fit.tracks.states)
    if curved and 0 < len(slope) <= MOST_SLOPES and not model.mixing_parts:
        slope = _true_slope(fit, model, directions, slope)
    bread = inverse(more * slope + directions.T @ precision @ directions)
    bread = directions @ bread @ directions.T
    # The ridge gives a vast variance to any combination that the data leave open.
    meat = meat + RIDGE * information.diagonal().clamp_min(1e-200).diag()
    sandwich = bread @ (more * meat + precision) @ bread.T
    return (sandwich + sandwich.T) / 2


def _true_slope(
    fit: Fit, model: StateSpaceModel, directions: Tensor, information: Tensor
) -> Tensor:
    # The slopes of G's terms rest on the rare far points, so take many rows where they are cheap.
    cheap = model.sde.structure.dimension == 1 and not fit.likelihood.lead
    few = fit.likelihood.on(fit.tracks.some(5 * SLOPE_ROWS if cheap else SLOPE_ROWS, 50))
    theta, weights, discretisation = (
        model.theta(),
        1 / fit.point.dispersions,
        fit.point.discretisation,
    )
    steps, base = (
        -1e-2 / information.diagonal().clamp_min(1e-300).sqrt(),
        few.at(model, discretisation),
    )
    moved = [
        few.gradients(model.with_theta(theta + move), discretisation)
        for move in (directions * steps).T
    ]
    slopes = directions.T @ (weights @ (torch.stack(moved) - base.gradients)).T / steps
    expected = (weights[:, None, None] * base.informations).sum(0)
    ratio = inverse(directions.T @ expected @ directions) @ slopes
    size = information.diagonal().sqrt().clamp_min(1e-150)
    values = torch.linalg.eigvals((ratio * size[:, None] / size).nan_to_num(0, 0, 0).cpu()).abs()
    # A constant that the data leave open makes the ratio meaningless.
    return information @ ratio if 0.2 < values.min() <= values.max() < 5 else information
