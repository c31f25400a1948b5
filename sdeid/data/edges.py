"""Whether the recorded values stop short at one end of their range, and where."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.chance import critical_gain

FEWEST_ROWS = 20  # near the end
BINS = 40
FINEST = 1 / 256  # a blur, in deviations of a step, that counts as none
SHARP, SOFT = 1 / 6, 1 / 2  # the blurs, beside the noise's, of a boundary and of a well
NOISE_SLACK = 1.1  # a fit without the boundary knows the measurement noise only this well
FARTHEST = 4.5  # blurs, by which the last value may lie behind the edge
BLUR_LEVEL = 0.001  # the chance that an exact edge seems blurred


class Edge(NamedTuple):
    depth: float  # how far within the last value it lies
    error: float  # of that
    blur: float  # the deviation by which it is smeared
    gain: float  # in log-likelihood, over a tail with no edge
    sharpness: float  # the same over a soft edge


def sharp_edge(depths: Tensor, step: float, noise: float) -> Edge | None:
    """From the values' distances d to the last one. A step has the deviation `step`, and a
    measurement error the deviation `noise`.

    A histogram of d is fitted as exp(a quadratic) · Φ((d − depth) / blur). A smooth drift cannot
    thin the density out within much less than a step, so a blur far below that shows a boundary.
    On so fine a scale the counts are about Poisson's, although the rows are not independent.
    """
    least = max(noise / NOISE_SLACK, FINEST * step)
    most = NOISE_SLACK * max(noise, SHARP * step)
    reach = 2.5 * step + FARTHEST * most
    near = depths[depths < reach].cpu()
    if (near < FARTHEST * most).sum() < FEWEST_ROWS:
        return None
    # The range's other end must stay out of the histogram.
    histogram = _Histogram.of(near, min(reach, float(depths.nan_to_num(0).max()) * 0.6))
    blurs = torch.logspace(math.log10(least), math.log10(most), 16, dtype=near.dtype)
    places = torch.linspace(0, FARTHEST, 19, dtype=near.dtype)
    likelihoods = histogram.likelihoods(blurs, places)
    softer = math.hypot(most, SOFT * step) * near.new_tensor([1, 1.5, 2.5])
    soft = histogram.likelihoods(softer, places).max()
    tail = histogram.likelihoods(blurs[:1], near.new_tensor([-math.inf])).max()
    gains = float(likelihoods.max() - tail), float(likelihoods.max() - soft)
    if not noise and likelihoods[0].max() > likelihoods.max() - critical_gain(BLUR_LEVEL):
        gap = float(near.kthvalue(FEWEST_ROWS).values) / FEWEST_ROWS
        return Edge(-gap, gap, 0.0, *gains)

    row, column = divmod(int(likelihoods.argmax()), len(places))
    finer = torch.linspace(-1, 1, 31, dtype=near.dtype)
    blurs, places = blurs[row] * (blurs[1] / blurs[0]) ** finer[::2], places[column] + finer
    likelihoods = histogram.likelihoods(blurs, places)
    weights, candidates = likelihoods.flatten().softmax(0), blurs.outer(places).flatten()
    depth = weights @ candidates
    error = (weights @ (candidates - depth).square()).sqrt()
    blur = weights.view_as(likelihoods).sum(1) @ blurs
    return Edge(float(depth), float(error), float(blur), *gains)


class _Histogram(NamedTuple):
    centres: Tensor
    widths: Tensor
    counts: Tensor

    @classmethod
    def of(cls, depths: Tensor, reach: float) -> _Histogram:
        """The bins narrow towards the last value, and go on behind it, where they are empty."""
        shares = torch.arange(-BINS // 2, BINS + 1, dtype=depths.dtype) / BINS
        ends = reach * shares * shares.abs()
        return cls((ends[1:] + ends[:-1]) / 2, ends.diff(), torch.histogram(depths, ends).hist)

    def likelihoods(self, blurs: Tensor, places: Tensor) -> Tensor:
        """For each blur, and each depth of so many blurs, with the quadratic at its best."""
        scores = self.centres / blurs[:, None, None] - places[:, None]
        means = torch.special.ndtr(scores).clamp_min(1e-100) * self.widths
        powers = (self.centres / self.centres[-1])[:, None] ** torch.arange(3)
        pairs = (powers[:, :, None] * powers[:, None]).flatten(1)
        # A Poisson regression: least squares on the logarithms, and then Newton's method.
        weights, score = self.counts.expand_as(means), torch.xlogy(self.counts, self.counts / means)
        for _ in range(5):
            information = (weights @ pairs).unflatten(2, (3, 3)) + 1e-6 * torch.eye(3)
            change = torch.linalg.solve_ex(information, score @ powers).result @ powers.T
            weights = means = means * change.exp()
            score = self.counts - means
        likelihoods = (torch.xlogy(self.counts, means) - means).sum(2)
        return likelihoods.where(likelihoods.isfinite(), -math.inf)
