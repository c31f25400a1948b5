"""How the filter's predictions respond to the parameters, at the cost of a few evaluations.

These responses only weigh the residuals, and are known before each residual is. So their errors
cost a little efficiency and add no bias. They leave out how f changes a covariance, and how G
changes a mean, which keeps the drift right even where G is modelled wrongly.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.filtering import Step
from sdeid.sde.matrices import (
    clipped_cholesky,
    congruence,
    identity,
    lower_triangle,
    product,
    symmetric,
)
from sdeid.sde.rules import named_rule

_rule = functools.cache(named_rule)

Pair = tuple[Tensor, Tensor]


class Row(NamedTuple):
    kind: int  # 0 in f, 1 in G
    place: int  # there
    span: slice  # the parameters
    values: Tensor  # (parameters, n)


class Sensitivity:
    """Follows one chunk of windows. For each step it gives, whitened, the responses of the
    predicted observation's mean, (recorded, parameters from the first, n), and of its covariance's
    lower triangle, (entries, parameters from the first of the noise, n)."""

    def __init__(self, estimate: Estimate, remembers: bool) -> None:
        self._model, self._remembers = estimate.model, remembers
        self._spans, self._noisy = estimate.spans(), estimate.instrument.noisy
        self._drift = len(estimate.model.theta("drift"))
        self._all = self._spans[-1].stop + len(self._noisy)
        self._state: tuple[Tensor, Tensor] | None = None  # the responses of the filter's estimate

    def of(self, step: Step) -> tuple[Tensor, Tensor]:
        if not self._remembers:
            return self._injected(step, step.whitener)
        d, recorded = len(step.mean), step.recorded
        mean, covariance = self._injected(step, None)
        if self._state:
            transfer = step.transfer(0)
            mean += product(transfer, self._state[0])
            covariance += product(congruence(transfer), self._state[1])

        # With the gain K, and H picking the recorded entries, the update keeps I − K H.
        whole = identity(len(mean), mean).expand(-1, -1, mean.shape[2])
        kept, gain = whole[:d] - product(step.gain, whole[recorded]), step.gain
        seen = product(step.whitener, whole[recorded])
        shown = product(seen, mean), product(congruence(seen), covariance)
        pull = product(step.precision, step.innovation * step.trust)
        # A change of gain moves the estimate in proportion to this innovation.
        mean[:, self._drift :] += (
            symmetric(covariance, len(mean))[recorded] * pull[:, None, None]
        ).sum(0)
        mean, covariance = product(kept, mean), product(congruence(kept), covariance)
        for column, j in enumerate(self._noisy, -len(self._noisy)):
            shown[1][:, column] += lower_triangle(step.whitener[:, j, None] * step.whitener[:, j])
            covariance[:, column] += lower_triangle(gain[:, j, None] * gain[:, j])
            mean[:, column] -= gain[:, j] * pull[j]
        self._state = mean, covariance
        return shown

    def pulled(self, step: Step, residuals: tuple[Tensor, Tensor]) -> Tensor:
        """The responses times the residuals, summed: (2, parameters). Where the filter has nothing
        to remember this needs no responses, and is far cheaper."""
        total = step.mean.new_zeros(2, self._all)
        for by, blocks in self._nodes(step, step.whitener):
            pulls = [(factor * r[:, None]).sum(0) for factor, r in zip(by, residuals, strict=True)]
            for kind, row, span, values in blocks:
                total[kind, span].addmv_(values, pulls[kind][row])
        return total

    def _injected(self, step: Step, left: Tensor | None) -> tuple[Tensor, Tensor]:
        """∫ U E[δf] dt and ∫ U E[δG] Uᵀ dt, where U = left · ∂end / ∂state."""
        size, count = len(step.end.mean if left is None else left), len(step.duration)
        coupled = self._remembers or self._model.structure.hamiltonian
        mean = step.mean.new_zeros(size, self._all if coupled else self._drift, count)
        covariance = mean.new_zeros(size * (size + 1) // 2, self._all - self._drift, count)
        for by, blocks in self._nodes(step, left):
            for kind, row, span, values in blocks:
                columns = slice(span.start - kind * self._drift, span.stop - kind * self._drift)
                (mean, covariance)[kind][:, columns].addcmul_(by[kind][:, row, None], values)
        return mean, covariance

    def _nodes(self, step: Step, left: Tensor | None) -> Iterator[tuple[Pair, list[Row]]]:
        """At each node of Gauss's rule: what f and G there add to the end's mean and covariance,
        and each rate's response to the parameters."""
        model, free, resolution = self._model, self._model.structure.unknown, step.resolution
        nodes = 1 + (resolution.turn > 0.4 or step.exposure is not None) + (resolution.rate > 2)
        for share, weight in zip(*(v.tolist() for v in _rule(f"gauss{nodes}")), strict=True):
            transfer = step.transfer(share)[:, free]
            transfer = transfer if left is None else product(left, transfer)
            time, points = weight * step.duration, self._cloud(step, share)
            blocks = model.jacobian(
                points.mT, points.new_ones(points.shape[1]) / points.shape[1], "both"
            )
            yield (
                (transfer * time, congruence(transfer).mul_(time)),
                [
                    Row(int(row >= len(free)), row - len(free) * (row >= len(free)), span, values)
                    for block, span in zip(blocks, self._spans, strict=True)
                    for row, values in enumerate(block.values.permute(1, 2, 0), block.rows.start)
                ],
            )

    def _cloud(self, step: Step, share: float) -> Tensor:
        """Points, (variables, arms, n), that stand for the paths at this share of the interval."""
        d = len(step.mean)
        points = step.midway(share)[:, None]
        if step.resolution.wide:
            arms = clipped_cholesky(d * step.covariance.lerp(step.end.covariance[:d, :d], share))
            points = points + torch.cat([arms, -arms], dim=1)
        return torch.cat([points, step.inputs[:, None].expand(-1, points.shape[1], -1)])
