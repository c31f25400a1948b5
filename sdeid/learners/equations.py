"""Moment equations: the form in which every learner states its method."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.learners.estimate import Estimate
from sdeid.models.build import basis_box, bounding_box, build_model
from sdeid.models.fitted import FittedSDE, Part
from sdeid.models.function import Family
from sdeid.optim.selector import Trial
from sdeid.sde.boxes import contains
from sdeid.sde.structure import Structure

PublishedLoss = Callable[[FittedSDE, slice | Tensor], Tensor]


class Residuals(NamedTuple):
    """What the equations of each start miss in f and in the diagonal of G, as (rows, starts)."""

    starts: Tensor
    misses: Tensor
    noise: Tensor  # their standard errors


class Progress(NamedTuple):
    stage: str
    loss: float
    model: FittedSDE  # the best so far
    misfit: float | None = None  # the residuals' size over what noise explains; 1 is ideal
    residuals: Residuals | None = None  # of a finished fit
    estimate: Estimate | None = None  # of a finished likelihood fit
    criterion: float | None = None  # of a finished fit of moment equations,
    trials: tuple[Trial, ...] = ()  # and the candidates that it tried

    def metrics(self) -> dict[str, Any]:
        if self.criterion is None:
            return {"loss": self.loss}
        candidates = [asdict(trial) for trial in self.trials]
        return {"loss": self.loss, "criterion": self.criterion, "candidates": candidates}


@dataclass(frozen=True)
class Mismatch:
    """How far a model is from satisfying the equations of each group of paths."""

    residuals: Tensor  # (Kramers–Moyal coefficients, groups): observed less predicted
    spread: Tensor  # (d, d, groups): the covariance of one path's residual, for the weights
    paths: int
    rule_error: Tensor | None = None  # like `residuals`: an estimate of the equations' own error
    sampling_error: Tensor | None = None  # like `residuals`, but sampling noise alone
    # The covariance's error is that of spread ⊗ partner, if not of spread ⊗ spread.
    partner: Tensor | None = None
    points: Tensor | None = None  # replace the equations' own, if those correlate with the noise
    # Each group's interval over the usual one, for which all else is stated.
    lengths: Tensor | None = None


class Equations(ABC):
    """For each group of paths: (mean, covariance) of an increment = ∫ E[(f, G)] dt.

    `points` and `weights` give a cheap rule for the right-hand side. It only has to show how the
    equations respond to a change of model: what they miss comes from `mismatch`, in full.
    """

    structure: Structure
    points: Tensor  # (variables, groups, nodes, arms): a few points for each node's cloud
    weights: Tensor  # (nodes,)
    items: int  # the number of items that the published loss averages
    points_an_item: int
    owners: Tensor | None = None  # the start that each group belongs to, if there are several
    domain: Tensor | None = None  # where later data may lie, for which the basis keeps room
    start_times: Tensor | None = None  # of the paths, if the SDE is timed

    @abstractmethod
    def mismatch(self, model: FittedSDE) -> Mismatch: ...

    @abstractmethod
    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """The loss as printed, summed over some items, in the model's single precision."""

    @abstractmethod
    def sizes(self) -> tuple[Tensor, Tensor]:
        """The typical mean and standard deviation of each state's increment."""

    def of_pairs(self) -> Equations | None:
        """The equations of the two-point motion, if pairs of starts share their noise."""
        return None

    def for_descent(self, model: FittedSDE) -> FittedSDE:
        """The model as the published loss needs it."""
        return model

    def schedule(self) -> list[tuple[Part, PublishedLoss]]:
        """The losses that Adam minimises in turn, and the part of the model that each trains."""
        return [("both", self.published_loss)]

    @functools.cached_property
    def box(self) -> Tensor:
        """The region that the data cover, the clouds' tails included."""
        centres = self.points.mean(-1, keepdim=True)
        box = bounding_box(centres + 2.5 * (self.points - centres))
        if self.start_times is not None:  # a rule's nodes need not reach the ends of its interval
            end = torch.maximum(self.points[-1].max(), self.start_times.max() + self.weights.sum())
            box[:, -1] = torch.stack([self.start_times.min(), end])
        return box

    def new_model(self, family: Family, generator: torch.Generator) -> FittedSDE:
        box, duration = basis_box(self.box, 0.02), self.weights.sum()
        if self.domain is not None:
            box = basis_box(bounding_box(torch.cat([self.box, self.domain.to(box)]).T), 0.15)
        least = 1e-9 * (box[1] - box[0])[self.structure.unknown]
        drift, noise = (size.maximum(least) for size in self.sizes())
        model = build_model(
            family, self.structure, box, drift / duration, noise / duration.sqrt(), generator
        )
        return replace(model, box=self.box.cpu())

    def resumed(self, model: FittedSDE | None) -> FittedSDE | None:
        """An earlier model to go on from, unless the data have outgrown its basis."""
        if model is None:
            return None
        boxes = [function.box for function in model.functions() if function.linear]
        if not all(contains(box, self.box.T[: box.shape[1]]).all() for box in boxes):
            return None
        return replace(model, box=self.box.cpu())


def require_clear(count: int) -> None:
    if count < 2:
        raise SdeidError(
            "Nearly every start has a path that hit a wall or diverged, and those are left out of "
            "a fit. Shorten design.horizon, or move the domain away from the wall or the blow-up."
        )
