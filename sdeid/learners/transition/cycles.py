"""The parts that depend on a clock or wrap around: a trend, a forcing, and a periodic state."""

import math
from collections.abc import Iterator
from dataclasses import replace

import sympy
import torch
from torch import Tensor

from sdeid.data.angles import DEGREES, STANDARD_TURNS
from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.objective import HEAVY_TAILS
from sdeid.learners.transition.penalty import PART, PART_LEVEL, PARTNER
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.models.sparse import round_centre, time_waves
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.clock import calendar_periods
from sdeid.sde.structure import TIME, Structure
from sdeid.statespace.periodogram import MOST_HARMONICS, Periodogram
from sdeid.statespace.score_tests import Residuals

MOST_PERIODS = 3
FEWEST_TURNS = 2.5
STATE_BINS = 2048
FEW_CYCLES = 10  # in a record, below which a process that wanders can pass for a forced one
AGREEMENT = 4.0  # standard errors, within which a period is taken for a standard one
SLOW = range(4, 24)  # half cycles over the record
UNEXPLAINED = 0.05  # of a trend's gain: what those may gain beside it, beyond twice that of chance


def trend(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """Powers of the time, alone or times the state, in each drift and each variance."""
    if (now.structure.timed and now.structure.trend) or _names_time(now.structure):
        return
    residuals, promise = fit.residuals, 0.0
    time, cost = _standardised(residuals.clock), PART + math.log(fit.point.count) / 2
    for k, row in enumerate(fit.model.sde.reported_rows):
        known = _own_powers(residuals, k)
        powers = torch.stack([time, time * time, time * time * time, time * known[1]])
        gain = float(residuals.gains(powers, known, row).max())
        if gain > cost and not _wanders(residuals, powers, known, row):
            promise += gain - cost
    structure = replace(now.structure, timed=True, trend=True)
    yield Proposal("trend", promise, replace(now, structure=structure))


def forcing(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """A period in time, in a drift, in its slope or in a variance."""
    residuals, structure = fit.residuals, now.structure
    if len(structure.forcing) >= MOST_PERIODS or _names_time(structure):
        return
    rows, states = fit.model.sde.reported_rows, residuals.states
    known = [_own_powers(residuals, k) for k in range(states)]
    values, own = residuals.values[rows], torch.stack([powers[1] for powers in known])
    # A state follows a slow forcing, and the drift then hides it in the residuals. So the state's
    # own peak is tested too.
    channels = torch.cat([values, values[:states] * own, own])
    if not (spectrum := Periodogram.of(residuals.clock, channels, fit.tracks.usual_step)):
        return
    gain, period = 0.0, 0.0
    # In data that are far from a diffusion anyway, two slow swings are no sign of a cycle.
    longest = spectrum.span / FEWEST_TURNS if fit.point.dispersions[1] > HEAVY_TAILS else math.inf
    for channel in range(len(channels)):
        peak, (kind, j) = spectrum.peak(channel, PART_LEVEL), divmod(channel, states)
        if peak.gain < spectrum.trials or peak.period > longest:
            continue
        if spectrum.sharpness(channel, peak) < spectrum.trials:
            continue
        phase = (residuals.clock - residuals.clock[0]) * (math.tau / peak.period)
        waves = torch.stack([wave(n * phase) for n in (1, 2, 3) for wave in (torch.sin, torch.cos)])
        row, slopes = rows[channel if kind == 1 else j], waves[:2] * own[j]
        # The periodogram leaves out what the drift has absorbed, and this test does not.
        found = residuals.joint_gain(slopes if kind == 2 else waves[:2], known[j], row)
        found /= spectrum.background(j if kind == 3 else channel, peak.period)
        found = found if kind == 3 else max(found, peak.gain)
        slow, features = spectrum.span < FEW_CYCLES * peak.period, torch.cat([waves, slopes])
        if found > gain and not (slow and _wanders(residuals, features, known[j], row)):
            gain, period = found, peak.period
    if gain < spectrum.trials - math.log(PART_LEVEL):
        return
    error = spectrum.error(period, gain)
    period = _rounded(period, error, _calendar(structure))
    # A period that was found earlier may be a harmonic of this one.
    others = [p for p in structure.forcing if not _divides(p, period, error, 3)]
    structure = replace(
        structure,
        timed=True,
        trend=structure.timed and structure.trend,
        forcing=(*others, period),
        epoch=structure.epoch if others else round_centre(*map(float, residuals.clock.aminmax())),
    )
    yield Proposal(f"period {period:.4g}", gain - PART, replace(now, structure=structure))


def periodic_states(fit: Fit, now: Specification, any_state: bool) -> Iterator[Proposal]:
    """A state that is an angle, although it was recorded without wrapping."""
    residuals, structure = fit.residuals, now.structure
    values = residuals.values[fit.model.sde.reported_rows]
    for name, x in zip(structure.states, residuals.points, strict=False):
        # An angle that was declared with no period may still be in degrees.
        if name in structure.periods or not (name in structure.angles or any_state):
            continue
        # A period within a few steps' noise could not be resolved.
        j = structure.states.index(name)
        spacing = max(
            float(x.max() - x.min()) / STATE_BINS, float(fit.point.variances[j].sqrt()) / 4
        )
        if not (spectrum := Periodogram.of(x, values, spacing)):
            continue
        peaks = (spectrum.peak(row, PART_LEVEL) for row in range(len(values)))
        period, gain, *_ = max(peaks, key=lambda peak: peak.gain)
        if gain < spectrum.trials - math.log(PART_LEVEL) or spectrum.span < FEWEST_TURNS * period:
            continue
        error = spectrum.error(period, gain)
        turns = (
            p for p in STANDARD_TURNS if _divides(period, p, error * p / period, MOST_HARMONICS)
        )
        period = next(turns, None) or _rounded(period, error, ())
        if name in structure.angles and period != DEGREES:
            continue
        changed = structure.with_angle(name, period)
        yield Proposal(
            f"{name} periodic in {period:.4g}", gain - PART, replace(now, structure=changed)
        )


def period_step(fit: Fit, cycle: int | str) -> tuple[float, float]:
    """Newton's estimate of a period, and its standard error. `cycle` is the place of a period in
    the forcing, or the name of an angle."""
    sde, residuals = fit.model.pruned().sde, fit.residuals
    structure, points = sde.structure, residuals.points.clone()
    if structure.timed:
        points[-1] = residuals.clock
    j = structure.states.index(cycle) if isinstance(cycle, str) else -1
    period = structure.period(cycle) if isinstance(cycle, str) else structure.forcing[cycle]
    shift = torch.zeros_like(points[:, :1])
    shift[j] = period / 100
    slopes = (sde.kramers_moyal(points + shift) - sde.kramers_moyal(points - shift)) / (
        2 * shift[j]
    )
    # Stretching the cycle moves its phase in proportion to the distance from the data's middle.
    scores, information = 0.0, 1e-300
    for slope, values, leverage in zip(slopes, residuals.values, residuals.leverage, strict=False):
        phase = slope * leverage
        middle = (phase.square() @ points[j]) / (phase.square().sum() + 1e-300)
        stretch = -phase * (points[j] - middle) / period
        scores, information = (
            scores + float(stretch @ values),
            information + float(stretch @ stretch),
        )
    return period + scores / information, information**-0.5


def refined_periods(fit: Fit, now: Specification, given: Structure) -> Iterator[Proposal]:
    """Newton's step in each period that was found, unless it is a standard one."""
    structure, standard = now.structure, _calendar(now.structure)
    cycles: list[int | str] = [
        k for k, p in enumerate(structure.forcing) if p not in (*given.forcing, *standard)
    ]
    cycles += [
        name
        for name, p in structure.periods.items()
        if name not in given.angles and p not in STANDARD_TURNS
    ]
    for cycle in cycles:
        period, error = period_step(fit, cycle)
        period = _rounded(period, error, ())
        if isinstance(cycle, str):
            old, changed = structure.period(cycle), structure.with_angle(cycle, period)
        else:
            old, periods = structure.forcing[cycle], list(structure.forcing)
            periods[cycle] = period
            changed = replace(structure, forcing=tuple(periods))
        promise = ((period - old) / error) ** 2 / 2
        name = (
            f"a finer period in {cycle}"
            if isinstance(cycle, str)
            else f"a finer period {cycle + 1}"
        )
        yield Proposal(name, promise - 0.5, replace(now, structure=changed))


def aligned_epoch(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """The epoch at which the strongest wave is a pure sine. What one driver modulates shares its
    phase, so fewer terms are then needed."""
    structure = now.structure
    if len(structure.forcing) != 1 or not structure.epoch:
        return
    (_, sine), (_, cosine) = time_waves(structure, 1)
    waves = [(0.0, 0.0, 0.0)]
    for function, span in fit.model.spans():
        if isinstance(function, Terms) and sine in function.library:
            places = [span.start + function.library.index(wave) for wave in (sine, cosine)]
            a, b = fit.model.theta()[places].tolist()
            waves.append(
                ((a * a + b * b) * float(fit.point.quadratic.curvature[places[0], places[0]]), a, b)
            )
    _, a, b = max(waves)
    if a and b:
        period = structure.forcing[0]
        epoch = structure.epoch - math.atan2(b, a) * period / math.tau
        changed = replace(structure, epoch=round(epoch, 3 - math.floor(math.log10(period))))
        yield Proposal("phase of the forcing", PARTNER, replace(now, structure=changed))


def period_errors(fit: Fit, given: Structure) -> tuple[float, ...]:
    """Of the forcing's periods; 0 for one that was given, or is the calendar's."""
    structure = fit.model.sde.structure
    fixed = (*given.forcing, *_calendar(structure))
    return tuple(
        0.0 if p in fixed else period_step(fit, k)[1] for k, p in enumerate(structure.forcing)
    )


def _own_powers(residuals: Residuals, row: int) -> Tensor:
    """1, x, x² and x³ of the state that a reported row belongs to. A drift can absorb those."""
    structure = residuals.structure
    x = structure.wrapped(residuals.points)[structure.unknown[row % residuals.states]]
    return _standardised(x) ** torch.arange(4, device=x.device)[:, None]


def _wanders(residuals: Residuals, features: Tensor, known: Tensor, row: int) -> bool:
    """A process that wanders or switches changes with time too, but other slow changes then explain
    much that these features do not."""
    clock = residuals.clock
    shares = (clock - clock.min()) / (clock.max() - clock.min())
    waves = (math.pi * shares.new_tensor(SLOW)[:, None] * shares).cos()
    rest = residuals.joint_gain(waves, torch.cat([known, features]), row) - len(SLOW)
    return rest > UNEXPLAINED * residuals.joint_gain(features, known, row)


def _calendar(structure: Structure) -> tuple[float, ...]:
    return tuple(calendar_periods(structure.time_unit).values())


def _names_time(structure: Structure) -> bool:
    """Whether a state or an input has taken the time's name."""
    return TIME in (*structure.states, *structure.inputs)


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    return centred / (centred.std(-1, keepdim=True) + 1e-300)


def _divides(short: float, long: float, error: float, most: int) -> bool:
    """Whether the long period is a whole multiple of the short one, within its error."""
    multiple = round(long / short)
    return 1 <= multiple <= most and abs(long - multiple * short) < AGREEMENT * error


def _rounded(period: float, error: float, standard: tuple[float, ...]) -> float:
    """A standard period if that agrees, and else to a tenth of the error."""
    digits = 1 - math.floor(math.log10(min(error, period / 10)))
    return next((p for p in standard if _divides(period, p, error, 1)), round(period, digits))


def with_used_time(sde: FittedSDE, required: bool) -> FittedSDE:
    """The pilot fit may have a trend, or depend on the time at all, where the final formulas do
    not. A structure that was declared with the time keeps it."""
    functions = [f for f in sde.functions() if isinstance(f, Terms | Formula)]
    if len(functions) < len(sde.functions()) or not sde.structure.timed:
        return sde
    every = (f for regime in sde.regimes for f in regime.functions())
    expressions = [e for f in every if isinstance(f, Terms | Formula) for e in f.expressions()]
    time = formulas.symbol(TIME)
    if required or any(e.has(time) for e in expressions):
        steady = (
            e.xreplace(dict.fromkeys(e.atoms(sympy.sin, sympy.cos), sympy.Dummy()))
            for e in expressions
        )
        return replace(
            sde, structure=replace(sde.structure, trend=any(e.has(time) for e in steady))
        )
    structure = replace(sde.structure, timed=False, forcing=(), epoch=0.0, trend=True)
    names, box = structure.variables, sde.box[:, : len(structure.variables)]
    plain = sde.with_functions([replace(f, variables=names, box=box.to(f.box)) for f in functions])
    return replace(plain, structure=structure, box=box, posterior=sde.posterior)
