"""A row that gives only an interval, as the Gaussian observation that has the same effect."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.rules import named_rule

LEAST_PRECISION = 1e-6  # a share of the prediction's
REACH = 30.0  # deviations, beyond which an interval's end makes no difference
BULK = 4.0  # deviations of a distribution that its points span
NODES = 10  # points in a grain
LEAST_SMOOTHING = 0.05  # the share of a variance that is normal, or the points would show through
_RULE = named_rule(f"gauss{NODES}")


class Shape(NamedTuple):
    """How each recorded state lies about its mean: weighted points, (points, recorded, n).

    A state that takes many steps to cross a grain is spread over it, or lies against the edge by
    which it came in. A normal density with the same two moments leaks out of the grain too slowly
    in the one case and too fast in the other, and G would make up for it.
    """

    offsets: Tensor
    weights: Tensor

    @classmethod
    def even(cls, widths: Tensor) -> Shape:
        """Over intervals of these widths; a single point for one that has no end."""
        nodes, weights = (widths.new_tensor(values)[:, None, None] for values in _RULE)
        offsets = (nodes - 0.5) * widths.nan_to_num(0, 0)
        return cls(offsets, weights.expand_as(offsets))

    def scaled(self, factor: Tensor) -> Shape:
        return Shape(self.offsets * factor, self.weights)

    def variance(self) -> Tensor:
        return (self.weights * self.offsets.square()).sum(0)


class PseudoObservation(NamedTuple):
    innovation: Tensor
    variance: Tensor  # its own, which is added to the prediction's
    loss: Tensor  # what the interval's −log probability exceeds the Gaussian row's by
    normal_score: Tensor  # standard normal under the model, by the randomised quantile transform


def pseudo_observation(
    low: Tensor, high: Tensor, variance: Tensor, chance: Tensor, shape: Shape | None
) -> tuple[PseudoObservation, Shape | None]:
    """For intervals around a prediction of mean zero and variance S, and the shape within them.

    The prediction is the `shape` that the last row left, plus a normal step. The interval cuts it
    to a mean μ √S and a variance (1 − β) S. A Gaussian observation does the same if its innovation
    is μ √S / β and the innovation's variance is S / β. The score equations are then those of μ and
    μ² − β, whose means are zero whatever the shape. `chance` is uniform between 0 and 1.
    """
    deviation = variance.sqrt()
    prior = shape or Shape(torch.zeros_like(low)[None], torch.ones_like(low)[None])
    taken = prior.variance() / variance
    kept = ((1 - LEAST_SMOOTHING) / taken).clamp_max(1)
    centres, step = prior.offsets * (kept.sqrt() / deviation), (1 - kept * taken).sqrt()
    # Mirrored into the lower tail, where the distribution function keeps its digits.
    sign = torch.where(low + high > 0, -1.0, 1.0).to(low)
    ends = sign * low / deviation, sign * high / deviation
    first, last, centres = torch.minimum(*ends), torch.maximum(*ends), centres * sign

    log_below, log_masses, means, squares = _cut_normal(
        (first - centres) / step, (last - centres) / step
    )
    joint = prior.weights.log() + log_masses
    log_mass, weights = joint.logsumexp(0), joint.softmax(0)
    mean = (weights * (centres + step * means)).sum(0)
    apart = centres - mean
    spread = (weights * (apart * (apart + 2 * step * means) + step.square() * squares)).sum(0)
    # A row that hardly narrows the prediction must not pass for an outlier.
    share = (1 - spread).maximum((mean / BULK).square()).clamp(LEAST_PRECISION, 1)
    gaussian = ((variance / share).log() + mean.square() / share) / 2
    quantile = (prior.weights * log_below.exp()).sum(0) + chance * log_mass.exp()
    pseudo = PseudoObservation(
        sign * mean * deviation / share,
        variance / share - variance,
        (-log_mass - gaussian).clamp_max(REACH),
        sign * torch.special.ndtri(quantile.clamp(1e-300, 1 - 1e-16)),
    )
    if not shape:
        return pseudo, None
    reach = BULK * spread.clamp_min(0).sqrt()
    within = _sampled(
        first.maximum(mean - reach), last.minimum(mean + reach), Shape(centres, prior.weights), step
    )
    return pseudo, within.scaled(sign * deviation)


def _cut_normal(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of a standard normal z: log P(z < a), log P(a < z < b), and E z and E z² in between."""
    b = b.clamp_max(REACH)
    a = a.clamp(b.clamp_max(0) - REACH, b - 1e-9)
    log_a, log_b = torch.special.log_ndtr(a), torch.special.log_ndtr(b)
    log_mass = log_b + torch.log(-torch.expm1(log_a - log_b)).clamp_min(-(REACH**2))
    at_a, at_b = ((-x.square() / 2 - log_mass).exp() / math.sqrt(math.tau) for x in (a, b))
    return log_a, log_mass, at_a - at_b, 1 + a * at_a - b * at_b


def _sampled(first: Tensor, last: Tensor, centres: Shape, step: Tensor) -> Shape:
    """A mixture of normals with this deviation, at the nodes of Gauss's rule in an interval."""
    even = Shape.even((last - first).clamp_min(0))
    points = ((first + last) / 2 + even.offsets) / step
    density = torch.full_like(points, 1e-300)
    for centre, weight in zip(centres.offsets / step, centres.weights, strict=True):
        density.addcmul_((points - centre).square_().clamp_max_(1200).mul_(-0.5).exp_(), weight)
    weights = density.mul_(even.weights).nan_to_num_(1)
    weights /= weights.sum(0)
    return Shape(even.offsets - (weights * even.offsets).sum(0), weights)
