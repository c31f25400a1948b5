"""Moment equations: the form in which every learner states its method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.models.build import bounding_box, build_model
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family
from sdeid.sde.structure import Structure


class Progress(NamedTuple):
    stage: str
    loss: float
    model: FittedSDE  # the best so far
    misfit: float | None = None  # the residuals' size over what noise explains; 1 is ideal


@dataclass(frozen=True)
class Mismatch:
    """How far a model is from satisfying the equations of each group of paths."""

    residuals: Tensor  # (rates, groups): observed less predicted
    spread: Tensor  # (d, d, groups): the covariance of one path's residual, for the weights
    paths: int
    doubt: Tensor | None = None  # like `residuals`: an estimate of the equations' own error
    scatter: Tensor | None = None  # like `residuals`, but sampling noise alone


class Equations(ABC):
    """For each group of paths: (mean, covariance) of an increment = ∫ E[(f, G)] dt.

    `points` and `weights` give a cheap rule for the right-hand side. It only has to show how the
    equations respond to a change of model: what they miss comes from `mismatch`, in full.
    """

    structure: Structure
    points: Tensor  # (variables, groups, nodes, arms): a few points for each node's cloud
    weights: Tensor  # (nodes,)
    items: int  # the published loss is a mean over so many items
    points_an_item: int

    @abstractmethod
    def mismatch(self, model: FittedSDE) -> Mismatch: ...

    @abstractmethod
    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """The loss as printed, summed over some items, in the model's single precision."""

    @abstractmethod
    def sizes(self) -> tuple[Tensor, Tensor]:
        """The typical mean and standard deviation of each state's increment."""

    def new_model(self, family: Family, generator: torch.Generator) -> FittedSDE:
        centres = self.points.mean(-1, keepdim=True)  # the box takes in the clouds' tails too
        box, duration = bounding_box(centres + 2.5 * (self.points - centres)), self.weights.sum()
        least = 1e-9 * (box[1] - box[0])[self.structure.unknown]
        drift, noise = (size.maximum(least) for size in self.sizes())
        return build_model(
            family, self.structure, box, drift / duration, noise / duration.sqrt(), generator
        )
