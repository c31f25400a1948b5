"""From the covariance of a fit's parameters to the models that it allows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.analysis.uncertainty import Uncertainty
from sdeid.learners.estimate import Estimate
from sdeid.sde.base import SDE
from sdeid.statespace.model import StateSpaceModel

MOST_LOGARITHM = 5.0  # of the factor by which a drawn rate or variance may differ from the fit's


def parameter_uncertainty(
    model: StateSpaceModel, estimate: Estimate, finish: Callable[[StateSpaceModel], SDE]
) -> Uncertainty:
    """The parameters are Gaussian, with the dropped terms among them. One that must stay positive,
    such as a rate, is Gaussian in its logarithm."""
    theta, omitted = model.theta(), estimate.omitted
    covariance = model.sde.posterior if estimate.covariance is None else estimate.covariance
    assert covariance is not None
    fixed = len(theta) - len(covariance)  # earlier files know only the covariance of f and G
    covariance = torch.nn.functional.pad(covariance, (0, fixed, 0, fixed))
    low, high = torch.full_like(theta, -torch.inf), torch.full_like(theta, torch.inf)
    for place, least, most in model.bounds():
        low[place], high[place] = least, most
    positive = (low >= 0) & (theta > 0)

    def build(values: Tensor) -> SDE:
        own = values[: len(theta)]
        scaled = theta * (own / theta - 1).clamp(-MOST_LOGARITHM, MOST_LOGARITHM).exp()
        drawn = model.with_theta(scaled.where(positive, own.maximum(low)).minimum(high))
        if omitted:
            drawn = replace(drawn, sde=omitted.added_to(drawn.sde, values[len(theta) :]))
        return finish(drawn)

    if not omitted:
        return Uncertainty.of(build, theta, covariance)
    whole = torch.block_diag(covariance, omitted.covariance)
    return Uncertainty.of(build, torch.cat([theta, omitted.mean]), whole)
