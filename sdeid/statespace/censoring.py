"""A row that gives only an interval, as the Gaussian observation that has the same effect."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_PRECISION = 1e-6  # a share of the prediction's
REACH = 30.0  # deviations, beyond which an interval's end makes no difference


class PseudoObservation(NamedTuple):
    innovation: Tensor
    variance: Tensor  # its own, which is added to the prediction's
    loss: Tensor  # what the interval's −log probability exceeds the Gaussian row's by
    normal_score: Tensor  # standard normal under the model, by the randomised quantile transform


def pseudo_observation(
    low: Tensor, high: Tensor, variance: Tensor, chance: Tensor
) -> PseudoObservation:
    """For intervals around a prediction of mean zero, as in assumed density filtering.

    The interval cuts N(0, S) to a mean μ √S and a variance (1 − β) S. A Gaussian observation does
    the same if its innovation is μ √S / β and the innovation's variance is S / β. Its score in the
    prediction's mean and variance is then the interval's too. `chance` is uniform between 0 and 1.
    """
    deviation = variance.sqrt()
    # Mirrored into the lower tail, where the distribution function keeps its digits.
    sign = torch.where(low + high > 0, -1.0, 1.0).to(low)
    a, b = (sign * low / deviation, sign * high / deviation)
    a, b = a.minimum(b), a.maximum(b).clamp_max(REACH)
    a = a.maximum(b.clamp_max(0) - REACH)
    log_a, log_b = torch.special.log_ndtr(a), torch.special.log_ndtr(b)
    log_mass = log_b + torch.log(-torch.expm1(log_a - log_b))
    at_a, at_b = ((-x.square() / 2 - log_mass).exp() / math.sqrt(math.tau) for x in (a, b))
    mean = at_a - at_b
    share = (mean.square() - a * at_a + b * at_b).clamp(LEAST_PRECISION, 1)
    gaussian = ((variance / share).log() + mean.square() / share) / 2
    quantile = (log_a.exp() + chance * log_mass.exp()).clamp(1e-300, 1 - 1e-16)
    return PseudoObservation(
        sign * mean * deviation / share,
        variance / share - variance,
        -log_mass - gaussian,
        sign * torch.special.ndtri(quantile),
    )
