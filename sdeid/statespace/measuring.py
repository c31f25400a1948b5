"""Simulated rows: what an observation model makes of true values."""

import torch
from torch import Tensor

from sdeid.statespace.observation import ObservationModel
from sdeid.statespace.outliers import Outliers


def measured(
    observation: ObservationModel,
    true: Tensor,
    generator: torch.Generator,
    stated: Tensor | None = None,
) -> Tensor:
    """The values are (recorded, n), and already means over any exposure."""
    variances = observation.variance(true, stated)
    if outliers := observation.get(Outliers):
        outlying = torch.empty_like(true[0]).uniform_(generator=generator) < outliers.share
        variances = variances + true.new_tensor(outliers.variances)[:, None] * outlying
    errors = torch.empty_like(true).normal_(generator=generator)
    return observation.recorded(true + variances.sqrt() * errors)
