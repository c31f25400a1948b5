"""`learner=transition`: its options, and the way from them to a finished fit."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from sdeid.data.design import Design
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, is_number
from sdeid.learners.base import Method, Training
from sdeid.learners.equations import Progress, Residuals, require_clear
from sdeid.learners.estimate import Estimate
from sdeid.learners.transition import boundaries, candidates, cycles, intervals, spreads, terms
from sdeid.learners.transition.candidates import Proposer, Specification
from sdeid.learners.transition.change_times import change_intervals
from sdeid.learners.transition.choice import Choice
from sdeid.learners.transition.fit import Fitter
from sdeid.learners.transition.hidden import MOST_STATES, Unrecorded
from sdeid.learners.transition.individuals import Variation
from sdeid.learners.transition.mixtures import Mixtures
from sdeid.learners.transition.omitted import omitted_terms
from sdeid.learners.transition.search import Search
from sdeid.learners.transition.stated import AUTO, stated_observation
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.models.sparse import Sparse
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.optim.selector import Trial
from sdeid.sde.chains import Changes
from sdeid.sde.clock import calendar_periods
from sdeid.sde.rules import named_rule
from sdeid.sde.structure import TIME, Structure
from sdeid.statespace.cells import cells
from sdeid.statespace.likelihood import Evaluation
from sdeid.statespace.present import FilterSettings


@dataclass(frozen=True)
class Transition(Method):
    """Fit Σ log N(yₖ; mₖ, Sₖ), where mₖ and Sₖ are the mean and covariance of a row given the
    earlier ones, found by carrying moments along the flow over the whole interval.

    It needs no repeated starts and no even steps. It assumes a diffusion, and steps short enough
    for a transition to have one hump. Measurement noise, blur, missing components and unrecorded
    velocities all enter through one filter. docs/methods.md gives the estimating equation and the
    criterion by which it selects. A pass costs 4 (2d + 1) evaluations a row for each integration
    step; a fit takes about ten passes over 30,000 rows, and one to three over all of them.
    """

    # Each of these is looked for in the data unless it is given. 0 or false rules it out.
    order: Any = None  # 2 if velocities were not recorded; or one for each state
    exposure: float | None = None
    measurement_noise: Any = None  # its deviation, or one for each state
    resolution: Any = None  # the grain that values were rounded to, or one for each state
    clipping: Any = None  # false if values that pile up at a limit are true ones
    period: Any = None  # of a forcing: a time, "day" or "year", or a list of them
    trend: Any = None
    hidden: Any = None  # how many states were not recorded
    regimes: Any = None  # how many regimes, or populations of tracks
    jumps: Any = None
    outliers: Any = None  # whether some measurement errors are far larger than the rest
    volatility: Any = None  # whether a hidden state scales the noise

    vary: Any = None  # the constants of a formula that differ between tracks

    integrator = "rk4_levy"  # it reads how a noise-free state follows a noisy one within a step

    def __post_init__(self) -> None:
        orders = self.order if isinstance(self.order, list | tuple) else [self.order]
        if self.order is not None and not all(order in (1, 2) for order in orders):
            raise SdeidError(f"order is {self.order}. Set it to 1, or to 2 for positions alone.")
        if self.hidden not in (*AUTO, *range(MOST_STATES)):
            raise SdeidError(
                f"hidden is {self.hidden}. Set it to auto, or to the number of states that were "
                f"not recorded, up to {MOST_STATES - 1}."
            )
        if self.exposure is not None and not (is_number(self.exposure) and self.exposure >= 0):
            raise SdeidError(f"exposure is {self.exposure}. Set it to a time, or to 0 for no blur.")
        for key in ("trend", "jumps", "outliers", "volatility"):
            if (value := getattr(self, key)) not in (*AUTO, True, False):
                raise SdeidError(f"{key} is {value}. Set it to auto, true or false.")

    def design(self, design: Design, structure: Structure) -> Design:
        """The seven times that the quadrature paper's three rules observe between them."""
        nodes = [*named_rule("gauss2").nodes.tolist(), *named_rule("gauss3").nodes.tolist()]
        return design.observed_at([*nodes, 1.0])

    def check(self, design: Design, structure: Structure) -> None:
        """Any design has consecutive observations."""

    def suited(self, training: Training) -> Training:
        if not isinstance(training.optimizer, LevenbergMarquardt):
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
        simulated, training = data.design is not None, self.suited(training)
        tracks, families = data.without_diverged(), training.families
        require_clear(tracks.observations)
        structure = self._with_time(self.assumed(structure), families[0], tracks)
        if not final and isinstance(families[0], Sparse):
            # Terms chosen from few starts would claim to know the rest of the domain.
            training = replace(training, families=families[1:2] or families)
        inertial = self._inertial(structure)
        if inertial and (structure != structure.plain or simulated):
            raise SdeidError(
                "order=2 is for a file of positions, with no hamiltonian or potential."
            )
        unrecorded = self._unrecorded(structure == structure.plain and not simulated, training)
        assert isinstance(training.optimizer, LevenbergMarquardt)
        fitter = Fitter(tracks, training.optimizer, lambda point: training.report(_progress(point)))
        sensor = (False, False) if simulated else (self.resolution, self.clipping)
        observation = stated_observation(tracks, self.measurement_noise, self.exposure, *sensor)
        given = Specification(structure, observation, inertial)
        mixtures = Mixtures.of(self.regimes, self.volatility, self.jumps, self.outliers)
        proposers = self._proposers(structure, training, unrecorded)
        variation = Variation.of(self.vary, families[0], structure, tracks, mixtures)
        if not variation.stated:
            proposers += mixtures.proposers(structure.timed or "time" in training.undeclared)
        search = Search(
            fitter, given, training, proposers, mixtures.demands(), unrecorded, variation
        )
        return _finished(search.run(), structure, tuple(search.selector.trials))

    def _inertial(self, structure: Structure) -> tuple[str, ...]:
        states = structure.states
        orders = self.order if isinstance(self.order, list | tuple) else [self.order] * len(states)
        if len(orders) != len(states):
            raise SdeidError(f"order is {self.order}. Give one for each of {', '.join(states)}.")
        return tuple(name for name, order in zip(states, orders, strict=True) if order == 2)

    def _unrecorded(self, plain_file: bool, training: Training) -> Unrecorded:
        """A hidden state needs terms or formulas, since a free function could not fix its units."""
        family, with_noise = training.families[0], self.measurement_noise is None
        if self.hidden in AUTO:
            inertia = plain_file and self.order is None and not isinstance(family, Formulas)
            is_open = plain_file and isinstance(family, Sparse) and self.order != 1
            return Unrecorded(
                inertia, 0, MOST_STATES if is_open else 0, with_noise, self.trend in AUTO
            )
        if self.hidden and not (plain_file and isinstance(family, Sparse | Formulas)):
            raise SdeidError(
                f"hidden={self.hidden} is for a fit to a file, with model=auto, sparse or formula, "
                "and no hamiltonian or potential. Leave it out."
            )
        return Unrecorded(False, int(self.hidden), int(self.hidden), with_noise)

    def _proposers(
        self, given: Structure, training: Training, unrecorded: Proposer
    ) -> list[Proposer]:
        open_noise = self.measurement_noise is None
        in_time = given.timed or "time" in training.undeclared
        offered: list[tuple[bool, Proposer]] = [
            (open_noise, candidates.measurement_noise),
            (open_noise, candidates.varying_noise),
            (self.exposure is None, candidates.motion_blur),
            (open_noise and self.exposure is None, candidates.noise_with_blur),
            (True, unrecorded),
            ("walls" in training.undeclared, boundaries.walls_and_exits),
            ("walls" in training.undeclared, boundaries.moved_boundaries),
            (in_time and self.trend in AUTO, cycles.trend),
            (in_time and self.period in AUTO, cycles.forcing),
            (
                bool(training.undeclared) and given == given.plain,
                functools.partial(
                    cycles.periodic_states, any_state="angles" in training.undeclared
                ),
            ),
            (True, functools.partial(cycles.refined_periods, given=given)),
            (True, cycles.aligned_epoch),
        ]
        return [proposer for is_open, proposer in offered if is_open]

    def _with_time(self, structure: Structure, family: Any, tracks: Tracks) -> Structure:
        """With the dependence on time that the options, or the user's formulas, state."""
        periods = self._periods(structure, tracks.usual_step)
        taken = TIME in (*structure.states, *structure.inputs)
        if taken and (periods or self.trend is True):
            raise SdeidError("A state or an input is called t, like the time. Rename its column.")
        in_formulas = isinstance(family, Sparse | Formulas) and TIME in family.words() and not taken
        if not (structure.timed or in_formulas or periods or self.trend is True):
            return structure
        # Terms of the user's own say how the time enters. Else the pilot fit starts with powers.
        unknown_form = not periods and (structure.timed or isinstance(family, Formulas))
        trend = unknown_form if self.trend in AUTO else bool(self.trend)
        return replace(structure, timed=True, forcing=periods, trend=trend)

    def _periods(self, structure: Structure, step: float) -> tuple[float, ...]:
        if self.period in AUTO or not self.period:
            return ()
        calendar, periods = calendar_periods(structure.time_unit), []
        for period in self.period if isinstance(self.period, list | tuple) else [self.period]:
            if period in ("day", "year") and not calendar:
                raise SdeidError(
                    f"period={period} needs dates, or a time column with a unit. "
                    "Give the period as a number, in the units of the time."
                )
            value: Any = calendar.get(period, period) if isinstance(period, str) else period
            if not (is_number(value) and value > 0):
                raise SdeidError(f"period is {period}. Set it to a time, day, year, auto or false.")
            if value <= 2 * step:
                raise SdeidError(
                    f"period={period} is not over twice the step, {step:g}, so the data cannot "
                    "show it. Give it in the units of the time."
                )
            periods.append(float(value))
        return tuple(dict.fromkeys(periods))


def _progress(point: Evaluation) -> Progress:
    sde = point.model.sde
    stage = "terms" if all(function.symbolic for function in sde.functions()) else "smooth"
    stage = "filter" if point.model.observation.hides_state else stage
    return Progress(stage, point.loss / point.count, sde, point.misfit)


def _finished(choice: Choice, given: Structure, trials: tuple[Trial, ...]) -> Progress:
    fit = choice.fit
    model = fit.model.pruned()
    covariance, spread = spreads.of(fit) if model.individuals else (intervals.covariance(fit), None)
    size, observed = len(model.sde.theta()), len(model.observation.parameters)
    sde = replace(model.sde, posterior=covariance[:size, :size].cpu())
    sde = cycles.with_used_time(sde, required=given.timed or isinstance(sde.latent.chain, Changes))
    estimate = Estimate(
        observation=model.observation,
        observation_errors=tuple(covariance.diagonal()[size:][:observed].sqrt().tolist()),
        covariance=covariance.cpu(),
        change_intervals=change_intervals(fit),
        period_errors=cycles.period_errors(fit, given) if sde.structure.timed else (),
        order=choice.given.order,
        converged=fit.converged,
        confined=not choice.explodes,
        rivals=tuple(terms.rivals(fit)),
        criterion=choice.criterion,
        trials=trials,
        term_trials=choice.trials,
        groups_ignored=bool(fit.fitter.tracks.groups and model.mixing_parts),
        omitted=omitted_terms(fit),
        filter=FilterSettings.of(fit.likelihood, fit.point.discretisation),
        spread=spread,
    )
    centres, misses, errors, _ = cells(fit.innovations, model.sde.structure)
    centres = centres[: len(sde.structure.variables)]
    residuals = Residuals(centres, misses[sde.reported_rows], errors[sde.reported_rows])
    return _progress(fit.point)._replace(
        stage="final", model=sde, residuals=residuals, estimate=estimate
    )
