"""What every learner is given, and what it must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble, time_indices
from sdeid.data.moments import Moments
from sdeid.data.observe import Data
from sdeid.data.regroup import repeated_starts, single_steps
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, require_positive
from sdeid.learners.descent import descend
from sdeid.learners.equations import Equations, Progress, require_clear
from sdeid.learners.matching import match_moments
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.models.sparse import Sparse
from sdeid.optim.adam import Adam
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.sde.structure import Structure

POOLED_STEPS = 32  # neighbouring steps that stand in for paths from one start


@dataclass(frozen=True)
class Training:
    """How to fit: the choices that do not depend on the learner."""

    families: tuple[Any, ...]  # later ones are tried only if the earlier ones do not fit
    optimizer: LevenbergMarquardt | Adam = field(default_factory=LevenbergMarquardt)
    seed: int = 0
    report: Callable[[Progress], None] = lambda progress: None
    domain: Tensor | None = None  # where more starts will be observed, if any will
    undeclared: tuple[str, ...] = ()  # what is left to the data: "time", "angles", "walls"


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """What a file in conf/learner builds."""

    hamiltonian: bool = True  # use the Hamiltonians, forces or potential that the system declares
    integrator: ClassVar[str | None] = None  # that its data need, if not the system's usual one
    uses: ClassVar[frozenset[str]] = frozenset()  # of the design's `graded` and `common_noise`

    @abstractmethod
    def design(self, design: Design, structure: Structure) -> Design:
        """The observations that this learner needs, given the system's usual design."""

    @abstractmethod
    def fit(
        self,
        data: Any,
        structure: Structure,
        training: Training,
        previous: FittedSDE | None = None,
        final: bool = True,
    ) -> Progress:
        """Fit afresh, or go on from a previous model. A fit that is not final may stop short."""

    def check(self, design: Design, structure: Structure) -> None:
        """Refuse a design that this learner cannot use."""
        time_indices(design.times, self.design(design, structure).times)

    def suited(self, training: Training) -> Training:
        """With the families that this learner can fit, in the order in which to try them."""
        return training

    def assumed(self, structure: Structure) -> Structure:
        """The part of the declared structure that this learner uses. It may refuse the system."""
        return replace(structure if self.hamiltonian else structure.plain, known={})


@dataclass(frozen=True, kw_only=True)
class Learner(Method):
    """A method that is stated as moment equations, and leaves their solution to the package."""

    @abstractmethod
    def equations(self, data: Any, structure: Structure) -> Equations:
        """What the method asks of a model, given what `usable` returns."""

    def suited(self, training: Training) -> Training:
        flexible = tuple(f for f in training.families if not isinstance(f, Sparse | Formulas))
        if not flexible:
            raise SdeidError(
                "This learner fits model=smooth or mlp. For a formula, use learner=transition."
            )
        return replace(training, families=flexible)

    def regrouped(self, tracks: Tracks, structure: Structure) -> Ensemble:
        """Measured tracks in the form that a simulation would give."""
        data = repeated_starts(tracks, structure.timed)
        try:
            if data is None or (structure.noises and data.paths < 2):
                raise SdeidError
            # The horizon is that for which this learner's last observation is the data's.
            horizon = data.horizon / self.design(Design(), structure).times[-1]
            fractions = tuple(time / horizon for time in data.times[1:])
            self.check(Design(data.starts, data.paths, horizon, fractions), structure)
        except SdeidError:
            raise SdeidError(
                "This learner needs many tracks from each of several starts, all seen at its own "
                "times, as mode=simulate writes them. For these data use learner=transition."
            ) from None
        return replace(data, horizon=horizon)

    def usable(self, data: Ensemble | Moments) -> Ensemble | Moments:
        """The data in the form that this learner reads, without the gaps."""
        if not isinstance(data, Ensemble):
            raise SdeidError("This learner needs paths, not only moments. Use learner=spinode.")
        data = data.without_gaps()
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
        training, structure = self.suited(training), self.assumed(structure)
        clouds = self.usable(data if isinstance(data, Moments) else self._ensemble(data, structure))
        equations = self.equations(clouds, structure)
        if structure.timed:
            equations.start_times = clouds.inputs[-1]
        equations.domain = training.domain
        previous = equations.resumed(previous)
        generator = torch.Generator().manual_seed(training.seed)
        families, optimizer, report = training.families, training.optimizer, training.report
        if isinstance(optimizer, Adam):
            model = previous or equations.new_model(families[-1], generator)
            if not final:
                optimizer = replace(optimizer, patience=None)
            return descend(equations, model, optimizer, generator, report)
        return match_moments(equations, families, optimizer, generator, report, previous, final)

    def _ensemble(self, tracks: Tracks, structure: Structure) -> Ensemble:
        if tracks.design is None:
            return self.regrouped(tracks, structure)
        return Ensemble.of(tracks, structure.timed)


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

    def regrouped(self, tracks: Tracks, structure: Structure) -> Ensemble:
        """Evenly sampled tracks give a short step at every row."""
        data = repeated_starts(tracks, structure.timed)
        paths = self.design(Design(), structure).paths
        if not data or len(data.times) > 2 or data.paths < min(paths, 4):
            data = single_steps(tracks, min(paths, POOLED_STEPS), structure.timed) or data
        if data is None:
            raise SdeidError(
                "This learner needs even steps. For these data use learner=transition."
            )
        return data
