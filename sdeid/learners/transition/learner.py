"""`learner=transition`: its options, and where a fit begins."""

from dataclasses import dataclass, replace
from typing import Any

from sdeid.data.design import Design
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, is_number
from sdeid.learners.base import Method, Training
from sdeid.learners.equations import Progress, require_clear
from sdeid.learners.transition.estimate import Instrument
from sdeid.learners.transition.finish import finished
from sdeid.learners.transition.search import Search
from sdeid.learners.transition.signs import Suspects
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.models.sparse import Sparse
from sdeid.optim.adam import Adam
from sdeid.sde.rules import named_rule
from sdeid.sde.structure import Structure


@dataclass(frozen=True)
class Transition(Method):
    """Maximise Σ log N(yₖ; mₖ, Sₖ), where mₖ and Sₖ are the mean and covariance of an observation
    given the earlier ones, found by carrying moments along the flow over the whole interval.

    It needs no repeated starts and no even steps. It assumes a diffusion that does not change with
    time, and steps short enough for a transition to have one hump. Measurement noise, blur, missing
    components and unrecorded velocities all enter through one filter, the continuous–discrete
    unscented Kalman filter.
    A pass costs 4 (2d + 1) evaluations an observation for each integration step; a fit takes about
    ten passes over 30,000 rows, and one to three over all of them.
    """

    order: int | None = None  # 2 if velocities were not recorded; by default the data decide
    exposure: float | None = None  # by default it is fitted, if the data show blur
    measurement_noise: Any = None  # its deviation, or one for each state; by default likewise

    integrator = "rk4_levy"  # it reads how a noise-free state follows a noisy one within a step

    def __post_init__(self) -> None:
        if self.order not in (None, 1, 2):
            raise SdeidError(f"order is {self.order}. Set it to 1, or to 2 for positions alone.")
        if self.exposure is not None and not (is_number(self.exposure) and self.exposure >= 0):
            raise SdeidError(f"exposure is {self.exposure}. Set it to a time, or to 0 for no blur.")

    def design(self, design: Design, structure: Structure) -> Design:
        """The seven times that the quadrature paper's three rules observe between them."""
        nodes = [*named_rule("gauss2").nodes.tolist(), *named_rule("gauss3").nodes.tolist()]
        return design.observed_at([*nodes, 1.0])

    def check(self, design: Design, structure: Structure) -> None:
        """Any design has consecutive observations."""

    def suited(self, training: Training) -> Training:
        if isinstance(training.optimizer, Adam):
            raise SdeidError(
                "learner=transition has no published schedule for Adam. "
                "Use optimizer=lm and preset=default, or learner=likelihood."
            )
        ordered = sorted(training.families, key=lambda family: not isinstance(family, Sparse))
        return replace(training, families=tuple(ordered[:2]))

    def fit(
        self,
        data: Tracks,
        structure: Structure,
        training: Training,
        previous: FittedSDE | None = None,
        final: bool = True,
    ) -> Progress:
        structure, simulated = self.assumed(structure), data.design is not None
        tracks = data.without_diverged() if simulated else data.without_gaps()
        require_clear(tracks.observations)
        training = self.suited(training)
        families = training.families
        if not final and isinstance(families[0], Sparse):
            # Terms chosen from few starts would claim to know the rest of the domain.
            training = replace(training, families=families[1:2] or families)
        if self.order == 2 and (structure.hamiltonian or simulated):
            raise SdeidError("order=2 is for a file of positions, without hamiltonian=true.")
        own_states = structure.hamiltonian or simulated or isinstance(families[0], Formulas)
        suspects = Suspects(
            noise=self.measurement_noise is None,
            blur=self.exposure is None,
            inertia=self.order is None and not own_states,
        )
        search = Search(tracks, structure, training, suspects)
        return finished(search.run(self.order or 1, self._instrument(tracks)))

    def _instrument(self, tracks: Tracks) -> Instrument:
        stated = self.measurement_noise or 0
        deviations = stated if isinstance(stated, list | tuple) else [stated] * len(tracks.states)
        if len(deviations) != len(tracks.states) or not all(
            is_number(s) and s >= 0 for s in deviations
        ):
            raise SdeidError(
                f"measurement_noise is {stated}. Give its standard deviation, or a list with one "
                "for each state; or leave it out, and it is estimated."
            )
        step = float(tracks.steps.median())
        if self.exposure and self.exposure > 1.001 * step:
            raise SdeidError(
                f"exposure={self.exposure:g} is longer than the step, {step:g}. "
                "Give it in the units of the time."
            )
        noise = tracks.times.new_tensor(deviations).square()
        if (2 * noise > 1.3 * tracks.changes().square().nanmean(1)).any():
            raise SdeidError(
                f"measurement_noise={stated} is more than the data change from row to row. "
                "Give it in the states' units, or leave it out."
            )
        return Instrument(noise, self.exposure or 0.0)
