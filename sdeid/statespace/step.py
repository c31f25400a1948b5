"""One step of the filter: a prediction set against its row, and Kalman's update."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sde.matrices import (
    clipped_cholesky,
    diagonal,
    exponential,
    identity,
    inverse_lower,
    outer,
    product,
    stiffness,
)
from sdeid.statespace.boundaries import Confined
from sdeid.statespace.censoring import PseudoObservation, Shape
from sdeid.statespace.discretisation import FASTEST, weight_factor
from sdeid.statespace.propagation import Carried, standardised_cumulants

OUTLIER = 7.0  # deviations, beyond which an innovation's weight is lowered
EDGEWORTH = 3.0  # deviations, beyond which a cumulant series no longer describes a density


@dataclass(frozen=True)
class Step:
    """One interval of every window. Under blur, the exposure's means follow the states in `end`."""

    rows: Tensor  # at which it ends
    scored: Tensor  # whether the row belongs to the likelihood
    followed: Tensor  # whether the model predicted it; the others get the marginal distribution
    counted: Tensor  # whether it belongs to the score equations too
    duration: Tensor
    exposure: Tensor | None
    inputs: Tensor
    mean: Tensor  # of the states, at its beginning
    covariance: Tensor
    end: Carried
    seen: Tensor  # (recorded, n): 1 where a component is present
    innovation: Tensor  # v: observed less predicted; 0 where missing
    innovation_covariance: Tensor  # S
    least: Tensor  # (recorded, n): the deviation below which an innovation is rounding error
    censored: PseudoObservation | None  # where rows give only intervals
    shape: Shape | None  # of the states within those, where they were rounded
    confined: Confined | None  # where the model has walls or exits

    @property
    def free(self) -> Carried:
        """`end`, as it would be without boundaries."""
        return self.confined.free if self.confined else self.end

    @property
    def recorded(self) -> slice:
        """The entries of `end` that are observed."""
        return slice(len(self.seen)) if self.exposure is None else slice(len(self.mean), None)

    @functools.cached_property
    def _factor(self) -> Tensor:
        return weight_factor(self.innovation_covariance, self.least)

    @functools.cached_property
    def _inverse_factor(self) -> Tensor:
        return inverse_lower(self._factor).mul_(self.seen)

    @functools.cached_property
    def _standardised(self) -> Tensor:
        return product(self._inverse_factor, self.innovation)

    @functools.cached_property
    def whitener(self) -> Tensor:
        """L⁻¹, where L Lᵀ = S; zero for what is missing or not counted."""
        return self._inverse_factor * self.counted

    @functools.cached_property
    def whitened(self) -> Tensor:
        return self._standardised * self.counted

    @property
    def normal_scores(self) -> Tensor:
        """Residuals that are standard normal under the model."""
        if not self.censored:
            return self.whitened
        scores = self.censored.normal_score
        return self.whitened.where(scores.isnan(), scores * self.seen * self.counted)

    @functools.cached_property
    def robust_weight(self) -> Tensor:
        """1, except for an outlier, which it shrinks to the limit."""
        limit = OUTLIER + len(self.seen) ** 0.5
        return (limit**2 / self._standardised.square().sum(0)).clamp_max_(1).sqrt_()

    def negative_log_likelihood(self) -> Tensor:
        """Of the rows that are scored, and 0 for the others."""
        return self.negative_log_density().where(self.scored, 0)

    def negative_log_density(self) -> Tensor:
        """Less ½ log 2π for each component. Past the outliers' limit it grows as a logarithm."""
        squares = (self._standardised * self.robust_weight).square_().sum(0)
        logs = (diagonal(self._factor).log() * self.seen).sum(0)
        logs = logs + (self.censored.loss * self.seen).sum(0) if self.censored else logs
        if self.confined and not self.censored and self.exposure is None:
            noise = (
                diagonal(self.innovation_covariance) - diagonal(self.end.covariance)[self.recorded]
            )
            logs = logs + self.confined.excess(self.innovation, noise.clamp_min(0), self.seen)
        return logs + squares * (0.5 - self.robust_weight.log())

    @functools.cached_property
    def precision(self) -> Tensor:
        """S⁻¹ for the gain. The weights' floors would act as measurement noise here."""
        factor = clipped_cholesky(self.innovation_covariance, 1e-3 * self.least)
        return outer(inverse_lower(factor).mul_(self.seen).transpose(0, 1))

    @functools.cached_property
    def gain(self) -> Tensor:
        return product(self.end.covariance[: len(self.mean), self.recorded], self.precision)

    @functools.cached_property
    def score(self) -> Tensor:
        """S⁻¹ v, with the robust weight."""
        return product(self.precision, self.innovation * self.robust_weight)

    def updated(self) -> tuple[Tensor, Tensor]:
        """The states' mean and covariance, given this row too."""
        d, (mean, covariance, _, cumulants) = len(self.mean), self.end
        mean = mean[:d] + product(self.gain, self.innovation)
        rest = covariance[:d, :d] - product(self.gain, covariance[self.recorded, :d])
        if len(cumulants) and self.exposure is None:
            shift, widening = self._edgeworth_terms()
            mean, rest = mean + shift, rest + widening
        return mean, (rest + rest.transpose(0, 1)) / 2

    def _edgeworth_terms(self) -> tuple[Tensor, Tensor]:
        """What a skewed or peaked prediction adds to Kalman's update, to first order.

        The prediction is m + Σⱼ lⱼ sⱼ, for independent sⱼ with cumulants γ₃ and γ₄. With
        a = lᵀHᵀS⁻¹v, c = lᵀHᵀS⁻¹H l and k = (I − K H) l, each column adds
        k (γ₃ (a² − c) / 2 + γ₄ (a³ − 3 a c) / 6) to the mean, and k kᵀ (γ₃ a + γ₄ (a² − c) / 2) to
        the covariance. Without these, measurement noise biases a nonlinear drift at long steps.
        """
        d, root = len(self.mean), clipped_cholesky(self.end.covariance)
        skew, kurtosis = (
            standardised_cumulants(root, values, order).nan_to_num_(0)
            for order, values in enumerate(self.end.cumulants.split(d), 3)
        )
        seen = root[self.recorded]
        weighed = product(self.precision, seen)
        a = (weighed * self.innovation[:, None]).sum(0).clamp_(-EDGEWORTH, EDGEWORTH)
        c, kept = (weighed * seen).sum(0), root - product(self.gain, seen)
        second = (a.square() - c) / 2
        shift = product(kept, skew * second + kurtosis * a * (second - c) / 3)
        spread = (skew * a + kurtosis * second).clamp_(-0.5, 1)  # a variance must stay positive
        return shift, product(kept * spread, kept.transpose(0, 1))

    def update_maps(self) -> tuple[Tensor, Tensor]:
        """H, which picks the observed entries of `end`, and I − K H, which the update keeps."""
        whole = identity(len(self.end.mean), self.mean).expand(-1, -1, len(self.rows))
        picks = whole[self.recorded]
        return picks, whole[: len(self.mean)] - product(self.gain, picks)

    def midway(self, share: float) -> Tensor:
        """About the states' mean at this share of the interval, from m″ = A m′."""
        jacobian, move = self._capped_jacobian[0], self.end.mean[: len(self.mean)] - self.mean
        bend = product(jacobian, move) * (1 + stiffness(jacobian).square() / 16).rsqrt()
        return self.mean + (share * move - share * (1 - share) / 2 * bend) * self.followed

    def transfer(self, share: float) -> Tensor:
        """About ∂end / ∂state, for the state at this share of the interval."""
        free = self.free_transfer(share)
        return product(self.confined.transfer, free) if self.confined else free

    def free_transfer(self, share: float) -> Tensor:
        """The same as it would be without boundaries."""
        jacobian, largest = self._capped_jacobian
        states = exponential(jacobian * (1 - share), largest) * self.followed
        if self.exposure is None:
            return states
        exposed = (self.exposure / self.duration.clamp_min(1e-300)).clamp_min(1e-9)
        ahead = exposed.clamp_max(1 - share)  # the part of the exposure that is still to come
        blurred = exponential(jacobian * (1 - share - ahead / 2), largest)[: len(self.seen)]
        return torch.cat([states, blurred * (ahead / exposed * self.followed)])

    @functools.cached_property
    def stiffness(self) -> Tensor:
        """About how many of the flow's time scales each interval lasts."""
        return stiffness(self.end.integrated_jacobian[: len(self.mean)])

    @functools.cached_property
    def _capped_jacobian(self) -> tuple[Tensor, float]:
        """∫ A dt, capped so that no extreme interval swamps the rest; and its largest size."""
        jacobian, size = self.end.integrated_jacobian[: len(self.mean)], self.stiffness
        largest = float(size.nan_to_num(0).max())
        if largest < FASTEST:
            return jacobian, largest
        return jacobian * (FASTEST / size).clamp_max(1), FASTEST
