"""When a slowly changing SDE loses the stable state that it is in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from sdeid.analysis import splitting
from sdeid.analysis.absorbed import Absorbed
from sdeid.analysis.domain import Unconfined, enclosing, first_box
from sdeid.analysis.equilibria import equilibria, newton
from sdeid.analysis.generator import Generator, Unresolved
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.analysis.passage import box_with
from sdeid.analysis.regions import Region
from sdeid.analysis.uncertainty import Quantity, Uncertainty
from sdeid.chance import Z95
from sdeid.errors import SdeidError
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.base import SDE
from sdeid.sde.structure import TIME
from sdeid.sde.time_scale import pace

HORIZON = 10  # how far ahead to look, in lengths of the range of times
TIMES = 32  # at which an equilibrium is followed in one go
JUMP = 0.05  # of the box: an equilibrium that moves further at once may be another one
PRECISION = 1e-7  # of the range of times
PHASES = 8  # over which a forcing is averaged
STEPS, STEPS_A_PERIOD, MOST_STEPS = 48, 12, 5000  # of the Fokker–Planck equation
SIDES = {1: 200, 2: 32}
QUANTILES = 11  # of the parameters, over which a chance is averaged
PATHS = 4000
NORMAL_FORM_LEVEL = 0.001  # the chance of rejecting it where it holds


class Fold(NamedTuple):
    time: float  # infinite if the state lasts
    state: Array  # where it was last found, (d,)


@dataclass(frozen=True)
class Course:
    """A timed SDE under fixed inputs, from a state at a time."""

    sde: SDE
    u: Any
    time: float
    state: Array  # (d,)

    def held(self, time: float) -> Held:
        return Held(self.sde, self.u, time)

    @property
    def widths(self) -> Array:
        return self.sde.box.diff(dim=0)[0, : len(self.state)].numpy()

    def span(self) -> float:
        """The length of the range of times, or else a long time."""
        given = float(self.sde.box[:, -1].diff()) if self.sde.structure.timed else 0
        return given or 1e4 / pace(self.held(self.time), torch.from_numpy(self.state[:, None]))

    def settled(self) -> Course | None:
        """From the nearest stable state, if there is one."""
        now = self.held(self.time)
        now.require_one_regime("tipping point")
        wells = now.wells
        if not wells.size:
            return None
        apart = self.sde.structure.wrapped(torch.from_numpy(wells - self.state[:, None])).numpy()
        nearest = np.square(apart.T / self.widths).sum(1).argmin()
        return replace(self, state=wells[:, nearest])

    def followed(self, end: float, span: float) -> Fold:
        """Follow the stable equilibrium towards the time `end`, by Newton's method, until it
        vanishes or turns unstable. A periodic forcing is averaged out."""
        time, state, reach = self.time, self.state, math.copysign(span, end - self.time)
        for _ in range(200):
            last = time + reach if abs(reach) < abs(end - time) else end
            times = np.linspace(time, last, TIMES + 1)
            x, stable = self._equilibria(times, state)
            scale = np.maximum(self.widths, np.abs(state - self.state))
            stable[1:] &= (np.abs(np.diff(x).T / scale) < JUMP).all(1)
            if not stable[0]:
                break
            good = int(np.cumprod(stable).sum()) - 1
            time, state = times[good], x[:, good]
            if time == end:
                return Fold(math.inf, state)
            reach *= 4 if good == TIMES else 1.5 / TIMES
            if abs(reach) < PRECISION * span:
                break
        return Fold(float(time), state)

    def _equilibria(self, times: Array, guess: Array) -> tuple[Array, NDArray[np.bool_]]:
        d, forcing = len(guess), self.sde.structure.forcing
        shifts = max(forcing) * (np.arange(PHASES) - (PHASES - 1) / 2) / PHASES if forcing else [0]
        instants = np.add.outer(shifts, times)
        conditions = self.sde.points(np.tile(guess, (instants.size, 1)), self.u, instants.ravel())
        conditions = conditions[d:].view(-1, 1, *instants.shape)

        def drift(x: torch.Tensor) -> torch.Tensor:
            x = x[:, :, None].expand(-1, -1, len(instants), -1)
            return self.sde.ito_drift(torch.cat([x, conditions.expand(-1, *x.shape[1:])])).mean(2)

        start = torch.from_numpy(guess)[:, None].expand(-1, len(times))
        x, jacobians, converged = newton(drift, start, torch.from_numpy(self.widths), 12)
        growth = np.linalg.eigvals(jacobians.nan_to_num(0, 0, 0).numpy()).real.max(1)
        return x.numpy(), converged.numpy() & (growth < 0)


def fold(course: Course) -> tuple[Fold, Callable[[SDE], float]] | None:
    """Where the occupied stable state is lost, and the same time for a nearby model."""
    structure, start = course.sde.structure, course.settled()
    if not start or not ((structure.timed and structure.trend) or course.sde.schedule):
        return None
    span = course.span()
    end = start.time + HORIZON * span
    # A nearby model may have lost the state already, so it is picked up somewhat earlier.
    since = start.followed(start.time - span, span).time
    earlier = (start.time + (since if math.isfinite(since) else start.time - span)) / 2
    origin = replace(start, time=earlier, state=start.followed(earlier, span).state)
    return start.followed(end, span), lambda m: replace(origin, sde=m).followed(end, span).time


def in_normal_form(course: Course, uncertainty: Uncertainty) -> tuple[Course, Uncertainty]:
    """Near a fold any drift is quadratic in the states and linear in the time. Over the short range
    that the data cover, a higher term can fit as well, but it says anything about the times to
    come. So the normal form takes its place, if it tips and the data do not reject it."""
    if uncertainty.rank and course.sde.structure.timed and _higher_terms(course.sde).size:
        simpler = uncertainty.given_zero(_higher_terms, NORMAL_FORM_LEVEL)
        if simpler and (found := fold(own := replace(course, sde=simpler.centre))):
            return (own, simpler) if math.isfinite(found[0].time) else (course, uncertainty)
    return course, uncertainty


def _higher_terms(sde: SDE) -> Array:
    """The coefficients of the powers beyond the normal form, in a drift of selected terms."""
    structure, values = sde.structure, []
    highest = 3 if structure.gradient or structure.hamiltonian else 2
    for terms in getattr(sde, "drift_functions", ()):
        if isinstance(terms, Terms):
            own = zip(terms.library, degrees(terms, structure), terms.theta.tolist(), strict=True)
            for term, degree, value in own:
                names = set(formulas.NAME.findall(term))
                if names <= set(structure.variables) and degree + (TIME in names) > highest:
                    values.append(value)
    return np.array(values)


def tipping_time(course: Course, uncertainty: Uncertainty) -> Quantity | None:
    """The time of the bifurcation itself. The noise can tip a path sooner."""
    course, uncertainty = in_normal_form(course, uncertainty)
    found = fold(course)
    if not found or math.isinf(found[0].time):
        return None
    time, of_model = found[0].time, found[1]
    return Quantity.spanning(time, *(uncertainty.ends(of_model) if uncertainty.rank else [time]))


def tipping_chance(
    course: Course, before: float, target: Region | None, uncertainty: Uncertainty, seed: int = 0
) -> Quantity:
    """The chance of entering the target before a time, by the bifurcation or by the noise.

    The value is the mean over the parameters' uncertainty. By default the target begins half as
    far again beyond the fold as the stable state is from it now.
    """
    if not before > course.time:
        raise SdeidError(f"Give a time after that of the start, which is {course.time:.10g}.")
    course, uncertainty = in_normal_form(course, uncertainty)
    now = course.held(course.time)
    now.require_noise("chance of tipping")
    start = course.state[:, None]
    level: splitting.Level
    if target:
        level, box = target.level, box_with(now, [target], start)
    elif (beyond := _beyond_the_fold(course)) is None:
        return Quantity(0.0, 0.0, 0.0)
    else:
        level, box = beyond[0], first_box(now, np.hstack([start, beyond[1]]))
    if level(start)[0] <= 0:
        return Quantity(1.0, 1.0, 1.0)
    times = _time_steps(course, before)
    try:
        grid = _grid(course, box, level, before)

        def chance(model: SDE) -> float:
            return _absorbed_by(replace(course, sde=model), grid, level, times)

        value = chance(course.sde)
    except Unresolved:

        def chance(model: SDE) -> float:
            return _simulated(replace(course, sde=model), level, before, seed)

        value = chance(course.sde)
        reach = Z95 * math.sqrt(value * (1 - value) / PATHS)
        drawn = [
            chance(model) for model in uncertainty.draws(QUANTILES * bool(uncertainty.rank), seed)
        ]
        ends = max(value - reach, 0), min(value + reach, 1), *drawn
        return Quantity.spanning(float(np.mean([value, *drawn])), *ends)
    if not uncertainty.rank:
        return Quantity(value, value, value)
    deviations = np.append(
        scipy.stats.norm.ppf((np.arange(QUANTILES) + 0.5) / QUANTILES), [-Z95, Z95]
    )
    chances = uncertainty.along_steepest(chance, deviations)[1]
    return Quantity.spanning(chances[:-2].mean(), *chances[-2:])


def _beyond_the_fold(course: Course) -> tuple[splitting.Level, Array] | None:
    """The level of a half-space, and a state well inside it. None if there is nowhere to tip."""
    found, start = fold(course), course.settled()
    around = course.state + np.outer([-3, 3], course.widths)
    if found and math.isfinite(found[0].time) and start:
        way = (found[0].state - start.state) / course.widths
    elif start and len(equilibria(course.held(course.time), box=around)) == 1:
        return None
    else:
        way = np.zeros(1)
    if not found or np.linalg.norm(way) < 1e-3:
        raise SdeidError(
            "No stable state runs into a fold, so it is not plain what counts as tipped. "
            'Give that region, such as target="x < 0".'
        )
    length = float(np.linalg.norm(way))
    normal, distance = way / length, max(1.5 * length, 0.3)

    def level(x: Array) -> Array:
        return distance - (x.T - found[0].state) / course.widths @ normal

    return level, (found[0].state + 1.1 * distance * normal * course.widths)[:, None]


def _time_steps(course: Course, before: float) -> Array:
    structure = course.sde.structure
    periods = structure.forcing or [p for p in [getattr(course.sde, "period", None)] if p]
    count = STEPS + sum(STEPS_A_PERIOD * (before - course.time) / period for period in periods)
    if count > MOST_STEPS:
        raise SdeidError("That time is too many periods of the forcing ahead. Give an earlier one.")
    return np.linspace(course.time, before, int(count) + 1)


def _grid(course: Course, box: Array, level: splitting.Level, before: float) -> Grid:
    if len(course.state) not in SIDES:
        raise Unresolved
    for held in map(course.held, np.linspace(course.time, before, 3)):

        def mass(grid: Grid, held: Held = held) -> Array:
            process = Absorbed(Generator(held, grid), level(grid.nodes))
            return process.occupation(process.generator.starting_at(course.state[:, None]))

        try:
            box = enclosing(held, box, mass)
        except Unconfined:
            raise Unresolved from None
    return Grid(held.structure, box, SIDES[len(course.state)])


def _absorbed_by(course: Course, grid: Grid, level: splitting.Level, times: Array) -> float:
    """From ∂p/∂t = Lᵀp, with L held at the middle of each step."""
    levels = level(grid.nodes)
    shares, gone = None, 0.0
    for start, end in itertools.pairwise(times):
        generator = Generator(course.held((start + end) / 2), grid, grid.nodes[:, :0])
        shares = generator.starting_at(course.state[:, None]) if shares is None else shares
        shares, absorbed = Absorbed(generator, levels).after(shares, end - start)
        gone += absorbed
    return min(max(gone, 0.0), 1.0)


def _simulated(course: Course, level: splitting.Level, before: float, seed: int) -> float:
    stepper = splitting.Stepper(course.held(course.time), course.state[:, None], seed)
    x = stepper.started(np.repeat(course.state[:, None], PATHS, axis=1))
    count = math.ceil((before - course.time) / stepper.step)
    if count > splitting.MOST_STEPS:
        raise SdeidError("That time is too far ahead to simulate. Give an earlier one.")
    stepper.step = (before - course.time) / count
    for k in range(count):
        held = course.held(course.time + (k + 0.5) * stepper.step)
        was, x = x, stepper.advanced(held, x)
        x = x[:, ~stepper.entered(held, level, was, x)]
        if not x.size:
            break
    return 1 - x.shape[1] / PATHS
