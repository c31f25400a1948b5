"""One pass over the data: the Gaussian likelihood's score, and Fisher's information."""

from __future__ import annotations

import copy
import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.filtering import Filter
from sdeid.learners.transition.resolution import Resolution
from sdeid.learners.transition.sums import Summer, Sums
from sdeid.learners.transition.windows import Windows, scattered
from sdeid.optim.levenberg_marquardt import Quadratic
from sdeid.resources import chunks, parallel_sum, require_memory
from sdeid.sde.matrices import lower_triangle

CHUNK_VALUES = 3_000_000  # in the responses of one step of a chunk
FEWEST_WINDOWS, MOST_WINDOWS = 1000, 12_000
MOST_VALUES = 16_000_000  # even if that leaves fewer windows
CURVATURE_WORK = 1e9  # multiplications a pass; beyond it, the information is taken on a share
PROBES = 256
STRAY = 5.0  # added to the loss for a value whose prediction ran off


@dataclass(frozen=True)
class Point:
    """The likelihood around an estimate."""

    estimate: Estimate
    resolution: Resolution
    local: Quadratic  # its loss is −log likelihood, up to a constant
    count: int
    misfit: float  # the whitened innovations' mean square
    lost: float  # the share of the values whose prediction ran off
    dispersions: Tensor  # of the two kinds of equation, over what Gaussian innovations would give
    scatter: Tensor
    probes: tuple[Tensor, Tensor]  # where a few intervals begin, and their durations

    @property
    def finite(self) -> bool:
        loss, gradient, curvature = self.local
        return bool((loss + gradient.sum() + curvature.sum()).isfinite())


class Likelihood:
    """½ Σ (log det S + vᵀ S⁻¹ v) over the innovations v, whose covariances are S.

    Its score is linear in v and in v vᵀ − S, so it is unbiased whenever the first two moments are
    right, Gaussian or not. Each of the two parts is weighed by its observed dispersion.
    """

    def __init__(self, tracks: Tracks, estimate: Estimate, usual: Tensor) -> None:
        """The estimate and the innovations' `usual` variances only decide the windows."""
        self.tracks, self._given, instrument = tracks, (estimate, usual), estimate.instrument
        hidden = estimate.model.structure.dimension > len(tracks.states)
        self.prior = None
        if instrument.perfect and not hidden and not tracks.states.isnan().any():
            self.windows = Windows.of(tracks, 1, 1, 1)
        else:
            self.prior = _prior(tracks, hidden, instrument.noise)
            # The filter forgets its start in about 1 / gain steps.
            gain = float((1 - instrument.noise / usual).clamp(0.08, 1).min())
            lead = 2 + math.ceil(4 / gain)
            # With few rows, short windows save more steps in sequence than their overlap costs.
            length = min(3 * lead, max(4, tracks.observations // 1000))
            self.windows = Windows.of(tracks, length, lead, 1 + hidden + bool(instrument.exposure))
        if self.count < 10:
            raise SdeidError("The tracks are too short for this model. Record longer ones.")
        present = tracks.states.isfinite().sum(0).cumsum(0)
        self._values = int(
            (present[self.windows.end - 1] - present[self.windows.first_counted - 1]).sum()
        )
        self._least = (1e-3 * tracks.changes().abs().nanmean(1)).square()

    @property
    def count(self) -> int:
        return self.windows.count

    def sample(self, share: float, skipped: float = 0) -> Likelihood:
        """For the sums over a share of the windows."""
        return self._among(scattered(self.windows.begin, share, skipped))

    def on(self, tracks: Tracks) -> Likelihood:
        """The same for other tracks."""
        return self if tracks is self.tracks else Likelihood(tracks, *self._given)

    def noisy(self, resolution: Resolution) -> Tensor:
        """Whether each recorded state's innovations are more than the errors of computing them."""
        return resolution.usual > 4 * self._least

    def filter(self, estimate: Estimate, resolution: Resolution) -> Filter:
        return Filter(self.tracks, estimate, resolution, self.prior)

    def chunks(self, values: int) -> list[Windows]:
        """Of the windows, for work that holds so many values for each."""
        windows, device = self.windows, self.tracks.times.device
        size = max(FEWEST_WINDOWS, min(MOST_WINDOWS, CHUNK_VALUES // values))
        parts = chunks(len(windows), min(size, MOST_VALUES // values), device)
        return [windows.among(part) for part in parts]

    def at(
        self,
        estimate: Estimate,
        resolution: Resolution,
        weights: Tensor | None = None,
        informative: bool = True,
    ) -> Point:
        """With the `weights` of the two kinds of equation, it gives the scores' scatter too. Unless
        it is `informative`, its gradient and curvature are not to be used."""
        size, recorded = len(estimate.theta()), len(self.tracks.states)
        what, remedy = f"A fit of {size:,} parameters", "Use a smaller model."
        require_memory(400 * size**2, self.tracks.times.device, what, remedy)
        summer = Summer(
            self.filter(estimate, resolution), PROBES / self.count, informative, weights
        )
        # The information only scales the steps, so a share of the data gives it well enough.
        enough = max(2000, 25 * max(len(f.theta) for f in estimate.model.functions()))
        stride = min(int(self.count * recorded * size**2 / CURVATURE_WORK), self.count // enough)
        if stride < 2 or self.prior or weights is not None or not informative:
            total = self._total(summer)
        else:
            total = self._total(replace(summer, informative=False))
            total = total._replace(curvature=self._sampled_curvature(summer, 1 / stride))

        lost, probes = self._values - float(total.sizes[0].sum()), torch.cat(total.probes, dim=1)
        counts, sizes = total.sizes[0].clamp_min(1), total.sizes[1]
        levels = total.squares[:recorded] / counts
        second = total.squares[recorded:] / lower_triangle(counts.minimum(counts[:, None]))
        dispersions = torch.stack([levels.max(), second.max()]).clamp_min(1)
        weights = 1 / dispersions if weights is None else weights
        loss = float(total.surprise / counts.sum()) * self._values + STRAY * lost
        curvature = (weights[:, None, None] * total.curvature).sum(0)
        usual = (math.pi / 2 * (sizes / counts).square()).maximum(self._least)
        # It sets the weights' floor, which must hold still for losses to be compared.
        usual = usual.where((usual / resolution.usual).log().abs() > 0.5, resolution.usual)
        return Point(
            estimate=estimate,
            resolution=replace(resolution, usual=usual, roughness=float(dispersions[1])),
            local=Quadratic(loss, weights @ total.gradient, curvature),
            count=self.count,
            misfit=float(levels.mean()),
            lost=lost / self._values,
            dispersions=dispersions,
            scatter=total.scatter,
            probes=(probes[:-1], probes[-1]),
        )

    def score(self, estimate: Estimate, resolution: Resolution) -> Tensor:
        """The gradient alone, for each kind of equation: (2, parameters)."""
        summer = Summer(self.filter(estimate, resolution), 0, informative=bool(self.prior))
        return self._total(summer).gradient

    def _sampled_curvature(self, summer: Summer, share: float) -> Tensor:
        """The remotest rows are all taken, since terms of high degree are felt nowhere else. With a
        score but no information, such terms would seem both needed and free."""
        remoteness = self._remoteness[self.windows.begin]
        limit = remoteness[:: 1 + len(remoteness) // 100_000].quantile(1 - share / 2)
        remote = remoteness > limit
        others = ~remote & scattered(self.windows.begin, share)
        curvature = self._among(others)._total(summer).curvature * (~remote).sum() / others.sum()
        return curvature + (self._among(remote)._total(summer).curvature if remote.any() else 0)

    @functools.cached_property
    def _remoteness(self) -> Tensor:
        """Of each row, the sum of its standard scores' fourth powers."""
        variables = *self.tracks.states, *self.tracks.inputs
        scores = (((x - x.mean()) / (x.std() + 1e-300)).float().pow_(4) for x in variables)
        return functools.reduce(torch.add, scores)

    def _among(self, chosen: Tensor) -> Likelihood:
        some = copy.copy(self)
        some.windows = self.windows.among(chosen)
        return some

    def _total(self, summer: Summer) -> Sums:
        estimate = summer.filter.estimate
        d, size = estimate.model.structure.dimension, len(estimate.theta())
        values = d * (d + 3) // 2 * ((size if summer.informative else d * d // 2) + 8)
        return Sums(*parallel_sum(summer, self.chunks(values), self.tracks.times.device))


def _prior(tracks: Tracks, hidden: bool, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each recorded state, and of its velocity if that is hidden."""
    values = [tracks.states, *[tracks.changes() / tracks.steps.median()] * hidden]
    means = [v.nanmean(1) for v in values]
    variances = [(v - m[:, None]).square().nanmean(1) for v, m in zip(values, means, strict=True)]
    if hidden:  # much of a differenced velocity may be measurement noise
        variances[1] = (variances[1] - 2 * noise / tracks.steps.median() ** 2).maximum(
            variances[1] / 20
        )
    return torch.cat(means), torch.cat(variances)
