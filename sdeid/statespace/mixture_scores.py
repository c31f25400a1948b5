"""The slope of a row's log density in a mixture's parameters, under each course of the chain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.sde.matrices import congruence, diagonal, identity, lower_triangle, product
from sdeid.statespace.mixture import MixedStep, MixtureFilter
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.sensitivity import Pair, Sensitivity
from sdeid.statespace.windows import Windows

DIFFERENCE = 1e-5  # of a parameter's unit


class MixtureScores:
    """Follows one chunk of windows, as `Sensitivity` does and with the same approximations. The
    scores cover θ up to the regimes' offsets, without what the chain's transitions add."""

    def __init__(self, filter: MixtureFilter, windows: Windows) -> None:
        model = filter.model
        self._filter, self._size = filter, model.offsets_span().start
        self._regimes = [Sensitivity(regime) for regime in filter.regimes]
        self._drift = len(model.sde.theta("drift"))
        self._own = len(filter.regimes[0].model.theta())  # those that a regime alone has
        self._state: Pair | None = None  # the responses of the collapsed estimate
        self._local: list[tuple[int, float, MixtureFilter]] = []
        self._rerun: list[tuple[int, float, Iterator[MixedStep]]] = []
        for part, span in model.part_spans():
            if part is model.sde.latent.chain and model.sde.latent.regimes > 1:
                continue
            is_local = part in model.sde.latent.parts or isinstance(part, Outliers)
            if not is_local and part.variance_slopes(filter.grain_variances) is not None:  # type: ignore[attr-defined]
                continue
            for place, unit in enumerate(part.units, span.start):
                theta, change = model.theta(), -DIFFERENCE * unit
                theta[place] += change
                other = MixtureFilter(replace(filter.plain, model=model.with_theta(theta)))
                if is_local:
                    self._local.append((place, change, other))
                else:
                    self._rerun.append((place, change, other.steps(windows)))

    def of(self, step: MixedStep) -> Tensor:
        """(courses, parameters, n)."""
        components, first, courses = step.components, step.regimes[0], self._filter.courses
        # The log density's slopes in the predicted row, S⁻¹ v, and in its covariance.
        back = components.whitener.transpose(0, 1)
        slope = product(back, components.whitened * components.robust_weight.square())
        curve = slope[:, None] * product(back, components.whitened) - product(
            back, back.transpose(0, 1)
        )
        slope, curve = (
            (values.unflatten(-1, step.shape) * step.event_weights).sum(-2)
            for values in (slope, curve / 2)
        )
        injected = [
            own.injected(regime, None)
            for own, regime in zip(self._regimes, step.regimes, strict=True)
        ]
        carried = self._carried(step)
        entries = lower_triangle(curve * (2 - identity(len(curve), curve))[..., None])
        picks = first.update_maps()[0][..., :1]
        scores = slope.new_zeros(len(courses.scales), self._size, len(first.rows))

        def add(responses: Pair, on_mean: Tensor, on_covariance: Tensor) -> None:
            mean, covariance = (
                responses[0][first.recorded],
                product(congruence(picks), responses[1]),
            )
            noise = slice(self._own - covariance.shape[1], self._own)
            for c in on_mean.nonzero()[:, 0].tolist():
                for weight, response in zip(slope[:, c] * on_mean[c], mean, strict=True):
                    scores[c, : len(response)].addcmul_(response, weight)
                for weight, response in zip(
                    entries[:, c] * on_covariance[c], covariance, strict=True
                ):
                    scores[c, noise].addcmul_(response, weight)

        for responses, shares in zip(injected, courses.regimes.T, strict=True):
            add(responses, shares, shares * courses.scales)
        if carried:
            add(carried, *torch.ones(2, len(scores)).to(scores))
        errors = list(self._regimes[0].error_slopes(first))
        for span, slopes in errors:
            place = slice(self._drift + span.start, self._drift + span.stop)
            scores[:, place] += (slopes[:, :, None] * diagonal(curve)).sum(1).transpose(0, 1)

        others = [(k, change, replace(step, filter=other)) for k, change, other in self._local]
        for k, change, other in others + [(k, c, next(steps)) for k, c, steps in self._rerun]:
            scores[:, k] = (other.log_densities - step.log_densities) / change * first.counted
        if self._filter.plain.recursive:
            self._update(step, injected, carried, errors)
        return scores

    def _carried(self, step: MixedStep) -> Pair | None:
        if not self._state:
            return None
        transfer = step.regimes[0].transfer(0)
        return product(transfer, self._state[0]), product(congruence(transfer), self._state[1])

    def _update(
        self,
        step: MixedStep,
        injected: list[Pair],
        carried: Pair | None,
        errors: list[tuple[slice, Tensor]],
    ) -> None:
        """Kalman's update of the responses, with the components' mean gain."""
        components, courses, weights = step.components, self._filter.courses, step.weights.sum(1)
        shares = (courses.regimes.T @ weights, (courses.regimes.T * courses.scales) @ weights)
        responses: list[Any] = [
            sum(pair[k] * share for pair, share in zip(injected, shares[k], strict=True))
            + (carried[k] if carried else 0)
            for k in range(2)
        ]
        score = product(components.precision, components.innovation * components.robust_weight)
        kept, gain = step.mean_of(components.update_maps()[1]), step.mean_of(components.gain)
        self._state = self._regimes[0].updated(
            (responses[0], responses[1]),
            step.regimes[0].recorded,
            kept,
            gain,
            step.mean_of(score),
            errors,
        )
