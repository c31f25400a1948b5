"""What every learner is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble, time_indices
from sdeid.data.observe import Data
from sdeid.errors import SdeidError, require_positive
from sdeid.learners.descent import descend
from sdeid.learners.equations import Equations, Progress, require_clear
from sdeid.learners.matching import match_moments
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family
from sdeid.optim.adam import Adam
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.sde.structure import Structure


@dataclass(frozen=True)
class Training:
    """How to fit: the choices that do not depend on the learner."""

    families: tuple[Family, ...]  # later ones are tried only if the earlier ones do not fit
    optimizer: LevenbergMarquardt | Adam = field(default_factory=LevenbergMarquardt)
    seed: int = 0
    report: Callable[[Progress], None] = lambda progress: None
    domain: Tensor | None = None  # where more starts will be observed, if any will


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    hamiltonian: bool = True  # use Hamiltonian structure where the system declares it

    @abstractmethod
    def design(self, design: Design, structure: Structure) -> Design:
        """The observations that this learner needs, given the system's usual design."""

    @abstractmethod
    def equations(self, data: Any, structure: Structure) -> Equations:
        """What the method asks of a model, given what `usable` returns."""

    def check(self, design: Design, structure: Structure) -> None:
        """Refuse a design that this learner cannot use."""
        time_indices(design.times, self.design(design, structure).times)

    def assumed(self, structure: Structure) -> Structure:
        """The part of the declared structure that this learner uses. It may refuse the system."""
        return replace(structure, hamiltonian=structure.hamiltonian and self.hamiltonian, known={})

    def usable(self, data: Data) -> Data:
        """The data in the form that this learner reads, without the impacts."""
        if not isinstance(data, Ensemble):
            raise SdeidError("This learner needs paths, not only moments. Use learner=spinode.")
        data = data.without_impacts()
        require_clear(data.starts)
        return data

    def fit(
        self,
        data: Data,
        structure: Structure,
        training: Training,
        previous: FittedSDE | None = None,
        final: bool = True,
    ) -> Progress:
        """Fit afresh, or go on from a previous model. A fit that is not final may stop short."""
        equations = self.equations(self.usable(data), self.assumed(structure))
        equations.domain = training.domain
        previous = equations.resumed(previous)
        generator = torch.Generator().manual_seed(training.seed)
        families, optimizer, report = training.families, training.optimizer, training.report
        if isinstance(optimizer, Adam):
            model = previous or equations.new_model(families[-1], generator)
            return descend(equations, model, optimizer, generator, report)
        return match_moments(equations, families, optimizer, generator, report, previous, final)


@dataclass(frozen=True, kw_only=True)
class ShortStepLearner(Learner):
    """A learner that reads only the first interval of the data, and needs that to be short."""

    hamiltonian: bool = False
    lag: float | None = None  # by default, a hundredth of the horizon

    def __post_init__(self) -> None:
        if self.lag is not None:
            require_positive("learner.lag", self.lag)

    def design(self, design: Design, structure: Structure) -> Design:
        if self.lag is None:
            return design.observed_at([0.01])
        horizon = max(design.horizon, self.lag)
        return replace(design, horizon=horizon).observed_at([self.lag / horizon])

    def check(self, design: Design, structure: Structure) -> None:
        """Any design has a first interval."""
