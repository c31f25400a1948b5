"""The slope of a row's log density in a mixture's parameters, under each course of the chain."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from sdeid.sde.matrices import identity, lower_triangle, product
from sdeid.statespace.mixture import MixedStep, MixtureFilter
from sdeid.statespace.sensitivity import Outputs, Pair, Sensitivity

DIFFERENCE = 1e-5  # of a parameter's unit


class MixtureScores:
    """Follows one chunk of windows, as `Sensitivity` does and with the same approximations. The
    scores cover θ up to the regimes' offsets, without what the chain's transitions add."""

    def __init__(self, filter: MixtureFilter) -> None:
        model = filter.model
        self._filter, self._size = filter, model.offsets_span().start
        self._regimes = [Sensitivity(regime) for regime in filter.regimes]
        self._own = len(filter.regimes[0].model.theta())  # those that a regime alone has
        # The mixture's own parameters act within a step, so a finite difference costs little.
        self._moved: list[tuple[int, float, MixtureFilter]] = []
        chain = model.sde.latent.chain if model.sde.latent.regimes > 1 else None
        for part, span in model.part_spans():
            if part is chain or part not in model.mixing_parts:
                continue
            for place, unit in enumerate(part.units, span.start):
                theta, change = model.theta(), -DIFFERENCE * unit
                theta[place] += change
                other = MixtureFilter(replace(filter.plain, model=model.with_theta(theta)))
                self._moved.append((place, change, other))

    def of(self, step: MixedStep) -> Tensor:
        """(courses, parameters, n)."""
        courses, first, leading = self._filter.courses, step.regimes[0], self._regimes[0]
        outputs, (slope, curve) = self._outputs(step), _density_slopes(step)
        # Each regime's responses count by its share of a course, and the shared ones wholly.
        responses = [
            own.responses(own.injected(regime, outputs))
            for own, regime in zip(self._regimes, step.regimes, strict=True)
        ]
        responses.append(leading.responses(leading.shared(first, outputs)))
        whole = torch.ones_like(courses.scales)[None]
        shares = [torch.cat([courses.regimes.T * scale, whole]) for scale in (1, courses.scales)]

        scores = slope.new_zeros(len(courses.scales), self._size, len(first.rows))
        for pair, on_mean, on_covariance in zip(responses, *shares, strict=True):
            mean, covariance = leading.of_row(pair)
            noise = slice(self._own - covariance.shape[1], self._own)
            for c in on_mean.nonzero()[:, 0].tolist():
                for weight, response in zip(slope[:, c] * on_mean[c], mean, strict=True):
                    scores[c, : len(response)].addcmul_(response, weight)
                for weight, response in zip(
                    curve[:, c] * on_covariance[c], covariance, strict=True
                ):
                    scores[c, noise].addcmul_(response, weight)
        for place, change, other in self._moved:
            moved = replace(step, filter=other).log_densities
            scores[:, place] = (moved - step.log_densities) / change * first.counted

        if self._filter.plain.recursive:
            weights = step.weights.sum(1)
            mean, covariance = (
                _weighted_sum([pair[kind] for pair in responses], shares[kind] @ weights)
                for kind in range(2)
            )
            leading.updated((mean, covariance))
        return scores

    def _outputs(self, step: MixedStep) -> Outputs:
        """The row as it is, and the update with the components' mean gain."""
        first, components = step.regimes[0], step.components
        row = identity(len(first.seen), first.mean).expand(-1, -1, len(first.rows))
        if not self._filter.plain.recursive:
            return Outputs(row, row)
        return Outputs.of(first, row, step.mean_of(components.gain), step.mean_of(components.score))


def _density_slopes(step: MixedStep) -> Pair:
    """Of each course's log density in the predicted row, and in its covariance's lower triangle."""
    components, back = step.components, step.components.whitener.transpose(0, 1)
    slope = product(back, components.whitened * components.robust_weight.square())
    curve = slope[:, None] * product(back, components.whitened)
    curve -= product(back, components.whitener)
    curve = lower_triangle(curve * (1 - identity(len(curve), curve) / 2))
    slope, curve = (
        (values.unflatten(-1, step.shape) * step.event_weights).sum(-2) for values in (slope, curve)
    )
    return slope, curve


def _weighted_sum(values: list[Tensor], weights: Tensor) -> Tensor:
    total = values[0] * weights[0]
    for own, weight in zip(values[1:], weights[1:], strict=True):
        total.addcmul_(own, weight)
    return total
