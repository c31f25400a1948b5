"""What every learner is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble, time_indices
from sdeid.errors import require_positive
from sdeid.learners.descent import descend
from sdeid.learners.equations import Equations, Progress
from sdeid.learners.matching import match_moments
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


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    hamiltonian: bool = True  # use Hamiltonian structure where the system declares it

    @abstractmethod
    def design(self, design: Design, structure: Structure) -> Design:
        """The observations that this learner needs, given the system's usual design."""

    @abstractmethod
    def equations(self, data: Ensemble, structure: Structure) -> Equations:
        """What the method asks of a model, given the data."""

    def check(self, design: Design, structure: Structure) -> None:
        """Refuse a design that this learner cannot use."""
        time_indices(design.times, self.design(design, structure).times)

    def assumed(self, structure: Structure) -> Structure:
        """The part of the declared structure that this learner uses. It may refuse the system."""
        return replace(structure, hamiltonian=structure.hamiltonian and self.hamiltonian, known={})

    def fit(self, data: Ensemble, structure: Structure, training: Training) -> Progress:
        structure = self.assumed(structure)
        equations = self.equations(data, structure)
        generator = torch.Generator().manual_seed(training.seed)
        families, optimizer, report = training.families, training.optimizer, training.report
        if isinstance(optimizer, Adam):
            return descend(equations, families[-1], optimizer, generator, report)
        return match_moments(equations, families, optimizer, generator, report)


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
