"""What one chunk of windows adds to the likelihood, its score and its information."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sdeid.sde.matrices import lower_triangle, product
from sdeid.statespace.boundaries import boundaries_of
from sdeid.statespace.discretisation import FASTEST
from sdeid.statespace.filter import Filter
from sdeid.statespace.sensitivity import Pair, Sensitivity
from sdeid.statespace.step import Step
from sdeid.statespace.windows import Windows, scattered

MANY_STATES = 4  # from which the information of exact rows is cheaper without their responses

Wanted = Literal["loss", "score", "information", "responses"]  # each includes those before it


class Sums(NamedTuple):
    """The mean's equations and the covariance's are kept apart, as (2, ...)."""

    gradient: Tensor
    information: Tensor
    score_covariance: Tensor  # Σ score scoreᵀ
    squares: Tensor  # of each equation's whitened residual
    sizes: Tensor  # (2, recorded): Σ 1 and Σ |v|
    loss: Tensor
    strayed: Tensor  # the rows whose prediction ran off
    stiff: Tensor  # the rows over which a state forgot its past
    probes: list[Tensor]  # of the kept intervals: their first points, with their durations below

    @property
    def variances(self) -> Tensor:
        """The usual variance of each state's innovation, from its mean size."""
        return math.pi / 2 * (self.sizes[1] / self.sizes[0].clamp_min(1)).square()

    def add_tally(self, other: Sums) -> None:
        """All but the loss and its derivatives."""
        self.squares.add_(other.squares)
        self.sizes.add_(other.sizes)
        self.strayed.add_(other.strayed)
        self.stiff.add_(other.stiff)
        self.probes.extend(other.probes)


@dataclass(frozen=True)
class Summer:
    filter: Filter
    wanted: Wanted
    probed: float = 0.0  # the share of the intervals whose beginnings are kept
    weights: Tensor | None = None  # of the two kinds of equation, for the score's covariance

    def empty(self) -> Sums:
        theta, recorded = self.filter.model.theta(), len(self.filter.tracks.states)
        size, equations = len(theta), recorded * (recorded + 3) // 2
        informed = size if self.responds or self.wanted == "information" else 0
        weighed = size if self.weights is not None else 0
        shapes = (2, size), (2, informed, informed), (weighed, weighed), (equations,), (2, recorded)
        return Sums._make([*map(theta.new_zeros, (*shapes, (), (), ())), []])

    def __call__(self, windows: Windows) -> Sums:
        sums, recorded = self.empty(), len(self.filter.tracks.states)
        sensitivity, responds, weighted = Sensitivity(self.filter), self.responds, []
        # A variance's residual varies twice as much as a covariance's.
        halves = lower_triangle(1 - torch.eye(recorded).to(sums.loss) / 2).sqrt()[:, None]
        for step in self.filter.steps(windows):
            whitened, half = step.whitened * step.robust_weight, step.innovation_covariance
            expected = product(step.whitener, product(step.whitener, half).transpose(0, 1))
            excess = whitened[:, None] * whitened - expected
            residuals = whitened, lower_triangle(excess) * halves
            if responds:
                responses = sensitivity.of(step)
                responses[1].mul_(halves[:, None])
                if step.confined and not self.filter.recursive:
                    drift = len(self.filter.model.sde.theta("drift"))
                    residuals, responses = step.confined.efficient(residuals, responses, drift)
                if step.counted.any():
                    self._add(sums, residuals, responses)
            elif self.wanted != "loss":
                weighted.append((step, (whitened, excess / 2)))
                if self.wanted == "information":
                    sums.information.add_(sensitivity.information(step, halves))
            sums.squares.add_(torch.cat(residuals).square_().sum(1))
            sums.loss.add_(step.negative_log_likelihood().sum())
            self.tally(sums, step)
        if weighted:
            sums.gradient.sub_(sensitivity.score(weighted))
        return sums

    def tally(self, sums: Sums, step: Step) -> None:
        """Count the rows of each kind, and keep some as probes."""
        present = step.seen * step.counted
        sizes = present * step.robust_weight * step.innovation.abs()
        sums.sizes.add_(torch.stack([present, sizes]).sum(2))
        sums.strayed.add_((step.scored & ~step.followed & (step.duration > 0)).sum())
        sums.stiff.add_((step.counted & (step.stiffness > FASTEST * len(step.mean) ** 0.5)).sum())
        kept = (step.counted & (step.duration > 0) & scattered(step.rows, self.probed)).nonzero()
        parts = step.mean, step.inputs, step.duration[None]
        sums.probes.append(torch.cat([values[:, kept[:, 0]] for values in parts]))

    @property
    def responds(self) -> bool:
        """Whether each row's responses are formed. The adjoint gives the score without them,
        except where boundaries change an exact row's equations."""
        model, recursive = self.filter.model, self.filter.recursive
        if self.wanted in ("loss", "responses"):
            return self.wanted == "responses"
        if model.mixing_parts or (boundaries_of(model) and not recursive):
            return True
        structure = model.sde.structure
        factored = structure.dimension >= MANY_STATES and structure == structure.plain
        return self.wanted == "information" and (recursive or not factored)

    def _add(self, sums: Sums, residuals: Pair, responses: Pair) -> None:
        scores = sums.gradient.new_zeros(len(sums.score_covariance), residuals[0].shape[1])
        for kind, (residual, response) in enumerate(zip(residuals, responses, strict=True)):
            span = (
                slice(-response.shape[1], None)
                if kind and response.shape[1]
                else slice(response.shape[1])
            )
            for values, slopes in zip(residual, response, strict=True):
                sums.gradient[kind, span].addmv_(slopes, values, alpha=-1)
                sums.information[kind, span, span].addmm_(slopes, slopes.T)
                if self.weights is not None:
                    scores[span].addcmul_(slopes, self.weights[kind] * values)
        if self.weights is not None:
            sums.score_covariance.addmm_(scores, scores.T)
