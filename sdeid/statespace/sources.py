"""Where the parameters enter one step of the filter: f, G, the errors and the exposure.

These slopes only weigh the residuals, and are known before each residual is. So their errors cost
a little efficiency and add no bias. They leave out how f changes a covariance, and how G changes a
mean, which keeps the drift right even where G is modelled wrongly. Where states are hidden, their
covariance sets the filter's gain, and how f changes it is kept.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.models.fitted import Part
from sdeid.sde.matrices import clipped_cholesky, identity, outer, product, triangle_places
from sdeid.sde.rules import named_rule
from sdeid.sde.sigma_points import cubature_points
from sdeid.sde.structure import advanced
from sdeid.statespace.filter import Filter
from sdeid.statespace.observation import MotionBlur, Observation, VaryingNoise
from sdeid.statespace.step import Step

PARTS: tuple[Part, ...] = ("drift", "noise")
_rule = functools.cache(named_rule)


class Slope(NamedTuple):
    """Of one entry of a mean or of a covariance, in some of the parameters."""

    entry: tuple[int, ...]  # one index in the mean, or two in the covariance
    span: slice
    values: Tensor  # (parameters, n)


class Source(NamedTuple):
    """Variables whose moments depend on the parameters, and which act linearly on others."""

    transfer: Tensor  # (others, variables, n)
    slopes: list[Slope]
    weight: Tensor | None = None  # (n,): a factor on all the slopes

    def through(self, matrix: Tensor) -> "Source":
        return self._replace(transfer=product(matrix, self.transfer))


@dataclass(frozen=True)
class Sources:
    filter: Filter

    def of_prediction(self, step: Step) -> Iterator[Source]:
        """They act on `step.end`. With U = ∂end / ∂state, f adds ∫ U E[δf] dt to its mean, and G
        adds ∫ U E[δG] Uᵀ dt to its covariance. Gauss's rule takes the integrals."""
        flow = self.filter.discretisation
        nodes = 1 + (flow.rotation > 0.4 or step.exposure is not None) + (flow.rate > 2)
        node = self._hidden_node if len(step.mean) > len(step.seen) else self._node
        for share, weight in zip(*(v.tolist() for v in _rule(f"gauss{nodes}")), strict=True):
            yield node(step, share)._replace(weight=weight * step.duration)
        for part, span in self._parts:
            if isinstance(part, MotionBlur):
                yield self._exposure(step, part.exposure, span)

    def of_errors(self, step: Step) -> list[Slope]:
        """Of the covariance of the row's errors."""
        observation, predicted = self.filter.model.observation, step.end.mean[step.recorded]
        found = []
        for part, span in self._parts:
            if (slopes := part.variance_slopes(predicted)) is not None:
                if observation.get(VaryingNoise):  # where it would be negative, it is zero
                    slopes = slopes * (observation.variance(predicted) > 0)
                slopes = slopes.expand(-1, *predicted.shape)
                found += [Slope((j, j), span, slopes[:, j]) for j in range(len(predicted))]
        return found

    def _node(self, step: Step, share: float) -> Source:
        d, middle = len(step.mean), step.midway(share)
        points = middle[:, None]
        if self.filter.discretisation.wide:
            covariance = step.covariance.lerp(step.end.covariance[:d, :d], share)
            points = cubature_points(middle, clipped_cholesky(covariance * step.followed))
        slopes = self._slopes(self._with_inputs(points, step, share).mT)
        return Source(step.transfer(share)[:, self.filter.model.sde.structure.unknown], slopes)

    def _hidden_node(self, step: Step, share: float) -> Source:
        """With the drift's share of the covariance, U (E[δf zᵀ] + E[z δfᵀ]) Uᵀ for z = x − m = L s.
        The independent s follow the states among the source's variables."""
        (d, count), free = step.mean.shape, self.filter.model.sde.structure.unknown
        transfer = step.transfer(share)
        root = clipped_cholesky(_covariance_at(step, share) * step.followed)
        arms = self._with_inputs(cubature_points(step.midway(share), root), step, share)
        slopes = []
        for entry, span, values in self._slopes(arms.flatten(1)[..., None]):
            values = values.unflatten(1, (2, d, count))
            slopes.append(Slope(entry, span, values.mean((1, 2))))
            if len(entry) == 1:
                along = (values[:, 0] - values[:, 1]).unbind(1)
                slopes += [Slope((*entry, k), span, own) for k, own in enumerate(along, len(free))]
        carried = product(transfer, root) / (2 * d**0.5)
        return Source(torch.cat([transfer[:, free], carried], dim=1), slopes)

    def _exposure(self, step: Step, exposure: float, span: slice) -> Source:
        """A longer exposure e moves the blurred value by (x(T − e) − y) / e. On a smooth path that
        is (y − x(T)) / e. The noise within the exposure takes G / 3 more from y's variance."""
        (mean, covariance, *_), seen, blurred = step.end, slice(len(step.seen)), step.recorded
        points = self._with_inputs(mean[: len(step.mean), None], step, 1.0)[:, 0]
        noise = outer(self.filter.model.sde.coefficients(points)[1][seen])
        own = identity(len(mean), mean)[:, blurred].expand(-1, -1, len(step.rows))
        others = (covariance[:, blurred] - covariance[:, seen]) / exposure - product(own, noise) / 6
        slopes = []
        for j, shift in enumerate((mean[blurred] - mean[seen])[:, None] / exposure):
            slopes.append(Slope((j,), span, shift))
            slopes.append(Slope((j, len(step.seen) + j), span, torch.ones_like(shift)))
        lengthens = step.followed & (step.duration > (1 - 1e-6) * exposure)
        return Source(torch.cat([own, others], dim=1), slopes, lengthens.to(mean))

    def _slopes(self, points: Tensor) -> list[Slope]:
        """Of f and G, averaged over the last axis of the points, (variables, n, arms)."""
        sde, arms = self.filter.model.sde, points.shape[2]
        d = len(sde.structure.unknown)
        entries: dict[Part, Sequence[tuple[int, ...]]]
        entries = {"drift": [(j,) for j in range(d)], "noise": triangle_places(d)}
        weights = points.new_ones(arms) / arms
        blocks = [(part, b) for part in PARTS for b in sde.jacobian(points, weights, part)]
        return [
            Slope(entries[part][row], span, values)
            for (part, block), span in zip(blocks, self._spans, strict=True)
            for row, values in enumerate(block.values.permute(1, 2, 0), block.rows.start)
            if len(values)
        ]

    def _with_inputs(self, points: Tensor, step: Step, share: float) -> Tensor:
        timed = self.filter.model.sde.structure.timed
        inputs = advanced(step.inputs, share * step.duration, timed)
        return torch.cat([points, inputs[:, None].expand(-1, points.shape[1], -1)])

    @functools.cached_property
    def _spans(self) -> list[slice]:
        return [span for _, span in self.filter.model.spans()]

    @functools.cached_property
    def _parts(self) -> list[tuple[Observation, slice]]:
        """Those of the observation model that have parameters."""
        spans = self.filter.model.observation.spans(self._spans[-1].stop)
        return [(part, span) for part, span in spans if part.parameters]


def _covariance_at(step: Step, share: float) -> Tensor:
    """About the states' covariance at this share of the interval: what the flow makes of the first
    one, and that share of what the noise adds."""
    d = len(step.mean)

    def carried(flow: Tensor) -> Tensor:
        return product(product(flow[:d], step.covariance), flow[:d].transpose(0, 1))

    added = step.end.covariance[:d, :d] - carried(step.transfer(0))
    return carried(step.transfer(1 - share)) + share * added
