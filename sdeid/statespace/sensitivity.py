"""How the filter's predictions respond to the parameters, at the cost of a few evaluations.

These responses only weigh the residuals, and are known before each residual is. So their errors
cost a little efficiency and add no bias. They leave out how f changes a covariance, and how G
changes a mean, which keeps the drift right even where G is modelled wrongly. Where states are
hidden, their covariance sets the filter's gain, and how f changes it is kept.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.matrices import clipped_cholesky, congruence, lower_triangle, product, symmetric
from sdeid.sde.rules import named_rule
from sdeid.sde.sigma_points import cubature_points
from sdeid.sde.structure import advanced
from sdeid.statespace.filter import Filter, Step
from sdeid.statespace.observation import VaryingNoise

_rule = functools.cache(named_rule)

Pair = tuple[Tensor, Tensor]  # something of the mean, and the same of the covariance


class Row(NamedTuple):
    """One Kramers–Moyal coefficient's response to the parameters of one function."""

    kind: int  # 0 in f, 1 in G
    place: int  # there
    span: slice  # the parameters
    values: Tensor  # (parameters, n)


class Sensitivity:
    """Follows one chunk of windows. For each step it gives, whitened, the responses of the
    predicted row's mean, (recorded, parameters from the first, n), and of its covariance's lower
    triangle, (entries, parameters up to the last, n). Those begin at the noise's, or at the first
    if states are hidden."""

    def __init__(self, filter: Filter) -> None:
        self._filter, self._sde = filter, filter.model.sde
        self._spans = [span for _, span in filter.model.spans()]
        self._drift, self._all = len(self._sde.theta("drift")), len(filter.model.theta())
        self._state: Pair | None = None  # the responses of the filter's estimate

    def of(self, step: Step) -> Pair:
        if not self._filter.recursive:
            responses = self.injected(step, step.whitener)
            for span, slopes in self.error_slopes(step):
                responses[1][:, span] += _spread(step.whitener, slopes)
            return responses
        mean, covariance = self.injected(step, None)
        if self._state:
            transfer = step.transfer(0)
            mean += product(transfer, self._state[0])
            covariance += product(congruence(transfer), self._state[1])

        picks, kept = step.update_maps()
        seen = product(step.whitener, picks)
        responses = product(seen, mean), product(congruence(seen), covariance)
        errors = list(self.error_slopes(step))
        for span, slopes in errors:
            self._of_noise(responses[1])[:, span] += _spread(step.whitener, slopes)
        score = product(step.precision, step.innovation * step.robust_weight)
        self._state = self.updated(
            (mean, covariance), step.recorded, kept, step.gain, score, errors
        )
        return responses

    def updated(
        self,
        predicted: Pair,
        recorded: slice,
        kept: Tensor,
        gain: Tensor,
        score: Tensor,
        errors: list[tuple[slice, Tensor]],
    ) -> Pair:
        """The responses of the estimate after a row, from I − K H, K, S⁻¹ v and `error_slopes`."""
        mean, covariance = predicted
        # A change of the gain moves the estimate in proportion to S⁻¹ v.
        observed = symmetric(covariance, len(mean))[recorded]
        mean[:, self._all - covariance.shape[1] :] += (observed * score[:, None, None]).sum(0)
        mean, covariance = product(kept, mean), product(congruence(kept), covariance)
        for span, slopes in errors:
            self._of_noise(covariance)[:, span] += _spread(gain, slopes)
            mean[:, self._drift :][:, span] -= product(gain, (slopes * score).transpose(0, 1))
        return mean, covariance

    def _of_noise(self, covariance: Tensor) -> Tensor:
        """A view of a covariance's responses from the first parameter of the noise on."""
        return covariance[:, covariance.shape[1] - (self._all - self._drift) :]

    def score(self, step: Step, residuals: Pair) -> Tensor:
        """The responses times the residuals, summed: (2, parameters). It is only for exact rows,
        where it needs no responses and is far cheaper."""
        total = step.mean.new_zeros(2, self._all)
        for factors, rows in self._nodes(step, step.whitener):
            weights = [(f * r[:, None]).sum(0) for f, r in zip(factors, residuals, strict=True)]
            for kind, place, span, values in rows:
                total[kind, span].addmv_(values, weights[kind][place])
        return total

    def error_slopes(self, step: Step) -> Iterator[tuple[slice, Tensor]]:
        """Of the observation errors' variances, with their columns in a covariance's responses."""
        for part, span in self._filter.model.observation.spans(self._spans[-1].stop - self._drift):
            predicted = step.end.mean[step.recorded]
            slopes = part.variance_slopes(predicted)
            if slopes is not None and len(slopes):
                observation = self._filter.model.observation
                if observation.get(VaryingNoise):  # where it would be negative, it is zero
                    slopes = slopes * (observation.variance(predicted) > 0)
                yield span, slopes

    def injected(self, step: Step, left: Tensor | None) -> Pair:
        """∫ U E[δf] dt and ∫ U E[δG] Uᵀ dt, where U = left · ∂end / ∂state."""
        if len(step.mean) > len(step.seen):
            return self._injected_unseen(step)
        size, count = len(step.end.mean if left is None else left), len(step.duration)
        coupled = self._filter.recursive or self._sde.structure.hamiltonian
        mean = step.mean.new_zeros(size, self._all if coupled else self._drift, count)
        covariance = mean.new_zeros(size * (size + 1) // 2, self._all - self._drift, count)
        for factors, rows in self._nodes(step, left):
            for kind, place, span, values in rows:
                columns = slice(span.start - kind * self._drift, span.stop - kind * self._drift)
                (mean, covariance)[kind][:, columns].addcmul_(factors[kind][:, place, None], values)
        return mean, covariance

    def _injected_unseen(self, step: Step) -> Pair:
        """The same where states are hidden. Their covariance then sets the gain, so it gets the
        drift's share too, ∫ U (E[δf zᵀ] + E[z δfᵀ]) Uᵀ dt, where z = x − m."""
        (d, count), size, free = step.mean.shape, len(step.end.mean), self._sde.structure.unknown
        mean = step.mean.new_zeros(size, self._all, count)
        covariance = mean.new_zeros(size * (size + 1) // 2, self._all, count)
        for share, weight in self._rule(step):
            transfer, time = step.transfer(share), weight * step.duration
            root = clipped_cholesky(_covariance_at(step, share) * step.followed)
            arms = self._with_inputs(cubature_points(step.midway(share), root), step, share)
            carried = product(transfer, root) * (time / (2 * d**0.5))
            spreads, transfer = congruence(transfer[:, free]).mul_(time), transfer[:, free]
            for kind, place, span, values in self._rows(arms.flatten(1)[..., None]):
                values = values.unflatten(1, (2, d, count))
                average = values.mean((1, 2))
                if kind:
                    covariance[:, span].addcmul_(spreads[:, place, None], average)
                    continue
                mean[:, span].addcmul_((transfer[:, place] * time)[:, None], average)
                half, slopes = transfer[:, None, place, None] * carried, values[:, 0] - values[:, 1]
                factors = lower_triangle(half + half.transpose(0, 1))
                covariance[:, span] += product(factors, slopes.transpose(0, 1))
        return mean, covariance

    def _rule(self, step: Step) -> Iterator[tuple[float, float]]:
        """Gauss's nodes, as shares of the interval, and their weights."""
        flow = self._filter.discretisation
        nodes = 1 + (flow.rotation > 0.4 or step.exposure is not None) + (flow.rate > 2)
        return zip(*(v.tolist() for v in _rule(f"gauss{nodes}")), strict=True)

    def _rows(self, points: Tensor) -> list[Row]:
        """The responses, averaged over the last axis of the points, (variables, n, arms)."""
        d, arms = len(self._sde.structure.unknown), points.shape[2]
        blocks = self._sde.jacobian(points, points.new_ones(arms) / arms, "both")
        return [
            Row(int(row >= d), row if row < d else row - d, span, values)
            for block, span in zip(blocks, self._spans, strict=True)
            for row, values in enumerate(block.values.permute(1, 2, 0), block.rows.start)
        ]

    def _nodes(self, step: Step, left: Tensor | None) -> Iterator[tuple[Pair, list[Row]]]:
        """At each node of Gauss's rule: what f and G there add to the end's mean and covariance,
        and each coefficient's response to the parameters."""
        for share, weight in self._rule(step):
            transfer = step.transfer(share)[:, self._sde.structure.unknown]
            transfer = transfer if left is None else product(left, transfer)
            time, rows = weight * step.duration, self._rows(self._points(step, share).mT)
            yield (transfer * time, congruence(transfer).mul_(time)), rows

    def _points(self, step: Step, share: float) -> Tensor:
        """Points, (variables, arms, n), that stand for the paths at this share of the interval."""
        d, middle = len(step.mean), step.midway(share)
        points = middle[:, None]
        if self._filter.discretisation.wide:
            covariance = step.covariance.lerp(step.end.covariance[:d, :d], share)
            points = cubature_points(middle, clipped_cholesky(covariance * step.followed))
        return self._with_inputs(points, step, share)

    def _with_inputs(self, points: Tensor, step: Step, share: float) -> Tensor:
        inputs = advanced(step.inputs, share * step.duration, self._sde.structure.timed)
        return torch.cat([points, inputs[:, None].expand(-1, points.shape[1], -1)])


def _covariance_at(step: Step, share: float) -> Tensor:
    """About the states' covariance at this share of the interval: what the flow makes of the first
    one, and that share of what the noise adds."""
    d = len(step.mean)

    def carried(flow: Tensor) -> Tensor:
        return product(product(flow[:d], step.covariance), flow[:d].transpose(0, 1))

    added = step.end.covariance[:d, :d] - carried(step.transfer(0))
    return carried(step.transfer(1 - share)) + share * added


def _spread(matrix: Tensor, variances: Tensor) -> Tensor:
    """The lower triangle of U diag(r) Uᵀ for each r in `variances`: (entries, variances, n)."""
    return product(lower_triangle(matrix[:, None] * matrix), variances.transpose(0, 1))
