"""Find where a drift is discontinuous: a series only rounds off a step, and rings around it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.chance import critical_gain
from sdeid.learners.checked import Checked
from sdeid.learners.penalised import Solution, joint_prior, solve
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.models.smooth import Series, Smooth
from sdeid.models.stepped import Step, Stepped
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Quadratic, inverse
from sdeid.optim.selector import Candidate, Selector

ODDS = 10  # against a step, before the data are seen
LEVEL = 0.001  # the chance that noise alone moves a step off zero
PLACES = 41  # tried along each variable, and again between the best one's neighbours
MOST_GROUPS = 6000
SHORTLIST = 2  # the variables for which the evidence is worked out
RELOCATIONS, TUNINGS = 3, 6


def with_steps(
    fit: Checked,
    optimizer: LevenbergMarquardt,
    refined: Callable[[Solution], Checked],
    selector: Selector,
) -> Checked:
    """Add steps to the drift while the evidence of the mean equations rises.

    A grown series fits the data about as well as a step does, and only the Occam factor of its
    many terms tells the two apart.
    """

    def fitted(proposal: _Proposal) -> Judged:
        # The series may grow only once the step is in place, or it would make up for the gap.
        around, index = proposal.around, proposal.function
        old = around.model.drift_functions[index]
        earlier = old.steps if isinstance(old, Stepped) else ()
        stepped = Stepped.of(_first_terms(old), (*earlier, proposal.step))
        model = _with_function(around.model, index, stepped)
        for _ in range(RELOCATIONS):
            around = _solved(around, model, optimizer)
            model = _relocated(around, index)
        around = _checked(around, model)
        return judged(refined(solve(around.regression.only("drift"), model, optimizer)), fit)

    def propose(current: Judged) -> Iterator[Candidate[Judged]]:
        if best := first if current.fit is fit else _proposal(current.fit, optimizer):
            name = fit.model.structure.variables[best.step.variable]
            label = f"step near {name} = {best.step.place:.3g}"
            yield Candidate(label, best.promise, functools.partial(fitted, best))

    first = _proposal(fit, optimizer)
    return selector.select(judged(fit, fit), propose).fit if first and first.promise > 0 else fit


class Judged(NamedTuple):
    fit: Checked
    criterion: float


def judged(trial: Checked, judge: Checked) -> Judged:
    """By −log evidence of the mean equations, under the judge's weights so that two compare."""
    drift, model = trial.regression.only("drift"), trial.model
    drift = replace(drift, precisions=judge.regression.precisions[:1])
    prior = joint_prior(model.drift_functions)
    cost = evidence.tune(prior, drift.linearise(model), model.theta("drift"), TUNINGS)[1].cost
    stepped = [f for f in model.drift_functions if isinstance(f, Stepped)]
    return Judged(trial, cost + sum(_penalty(at) for f in stepped for _, at in f.steps))


class _Proposal(NamedTuple):
    promise: float
    step: Step
    function: int  # among the drift's
    around: Checked  # the fit to which the step is added


def _penalty(place: float) -> float:
    """−log of a step's prior. Zero is as likely as all other places together."""
    return math.log(ODDS * (PLACES if place else 1))


def _checked(around: Checked, model: FittedSDE) -> Checked:
    return Checked(around.equations, model, 0, around.equations.mismatch(model))


def _solved(around: Checked, model: FittedSDE, optimizer: LevenbergMarquardt) -> Checked:
    """With the drift's parameters fitted, and its terms left as they are."""
    drift = around.regression.only("drift")
    return _checked(around, solve(drift, model, optimizer, rounds=0).model)


def _proposal(fit: Checked, optimizer: LevenbergMarquardt) -> _Proposal | None:
    """The step that promises most, over all rows, variables and places.

    A step makes a series grow, until that hides it from a score test. So it is also tested beside
    the series' first terms alone, and that pair is set against the grown series.
    """
    model, rows = fit.model, dict(_series_rows(fit.model))
    functions = list(model.drift_functions)
    grown = [k for k in rows if _series(functions[k]).terms > _first_terms(functions[k]).terms]
    if not grown:
        return None
    for k in grown:
        first, old = _first_terms(functions[k]), functions[k]
        functions[k] = Stepped.of(first, old.steps) if isinstance(old, Stepped) else first
    restarted = _solved(fit, model.with_functions(functions, "drift"), optimizer)
    found = []
    for k in grown:
        tests = [_ScoreTest(fit, around, k, rows[k]) for around in (fit, restarted)]
        now = tests[0].cost_without()
        for test, around in zip(tests, (fit, restarted), strict=True):
            ranges = enumerate(functions[k].box.T.tolist())
            ranked = sorted((*test.best(j, low, high), j) for j, (low, high) in ranges)
            for _, rough, j in ranked[-SHORTLIST:]:
                place = test.best_near(j, rough)
                promise = now - test.cost(j, place) - _penalty(place)
                found.append(_Proposal(promise, Step(j, place), k, around))
    return max(found, key=lambda proposal: proposal.promise)


def _relocated(fit: Checked, index: int) -> FittedSDE:
    """With the newest step of a drift function at its best place."""
    function = fit.model.drift_functions[index]
    assert isinstance(function, Stepped)
    test = _ScoreTest(fit, fit, index, dict(_series_rows(fit.model))[index], moving=True)
    j, place = function.steps[-1]
    steps = (*function.steps[:-1], Step(j, test.best_near(j, place)))
    return _with_function(fit.model, index, replace(function, steps=steps))


class _ScoreTest:
    """The evidence for adding z = ∫ E[sign(xⱼ − c)] dt to one row y of the mean equations:

        gain = (zᵀ C⁻¹ y)² / (2 zᵀ C⁻¹ z),    C = W⁻¹ + J Λ⁻¹ Jᵀ,

    where J and Λ are the series' terms and prior. Each cloud is taken as normal for the mean of
    the sign, which makes the gain smooth in c. It costs one linear fit for all the places.
    """

    def __init__(
        self, judge: Checked, fit: Checked, index: int, row: int, moving: bool = False
    ) -> None:
        """The weights are the judge's. If `moving`, the newest step is the one under test."""
        function, whole = fit.model.drift_functions[index], judge.regression.only("drift")
        some = slice(None, None, 1 + whole.points.shape[1] // MOST_GROUPS)
        regression, self._weights = whole.among(some), fit.equations.weights
        clouds = regression.points.unflatten(2, (len(self._weights), -1))
        self._centres, self._widths = clouds.mean(-1), clouds.std(-1, correction=0)
        series, self._roots = _series(function), regression.variances[0][:, row].rsqrt()
        terms = series.sensitivity(regression.points, (0,), regression.weights)[:, 0]
        self._terms = terms * self._roots[:, None]
        self._y = (fit.mismatch.residuals[row, some] + terms @ series.theta) * self._roots
        self._prior, self._half_width = joint_prior([series]), series.half_width
        self._heights: Tensor | float = 1.0
        if moving and isinstance(function, Stepped):
            self._heights, (j, place) = function.heights(self._centres)[-1], function.steps[-1]
            self._y = self._y + self._regressors(j, [place])[:, 0]
        self._covariance = self._posterior(self._y, 0).covariance

    def cost(self, j: int, place: float) -> float:
        """−log evidence of the row with a step there, whose height is linear in the variables."""
        middles = self._centres.mean(2).T
        factors = torch.nn.functional.pad(middles - middles.mean(0), (1, 0), value=1.0)
        z = self._regressors(j, [place]) * factors
        whitened = self._unexplained(z)
        heights = inverse(z.T @ whitened) @ (self._y @ whitened)
        # Akaike's penalty stands in for the heights' Occam factor.
        return self._posterior(self._y - z @ heights, TUNINGS).cost + len(heights)

    def cost_without(self) -> float:
        return self._posterior(self._y, TUNINGS).cost

    def _posterior(self, y: Tensor, tunings: int) -> evidence.Posterior:
        local = Quadratic(float(y @ y) / 2, -y @ self._terms, self._terms.T @ self._terms)
        return evidence.tune(self._prior, local, 0 * local.gradient, tunings)[1]

    def best(self, j: int, low: float, high: float) -> tuple[float, float]:
        """The largest gain, and its place. Friction turns at rest, so zero is kept unless the data
        reject it."""
        places = torch.linspace(low, high, PLACES + 2, dtype=torch.float64)[1:-1].tolist()
        z = self._regressors(j, [*places, 0.0])
        whitened = self._unexplained(z)
        information = (z * whitened).sum(0) + 1e-12 * z.square().sum(0) + 1e-300
        *gains, at_zero = ((self._y @ whitened).square() / information / 2).tolist()
        gain, place = max(zip(gains, places, strict=True))
        keep_zero = low < 0 < high and gain - at_zero < critical_gain(LEVEL)
        return (at_zero, 0.0) if keep_zero else (gain, place)

    def best_near(self, j: int, place: float) -> float:
        spacing = 2 * float(self._half_width[j]) / PLACES
        return self.best(j, place - spacing, place + spacing)[1]

    def _unexplained(self, columns: Tensor) -> Tensor:
        return columns - self._terms @ (self._covariance @ (self._terms.T @ columns))

    def _regressors(self, j: int, places: list[float]) -> Tensor:
        offsets = self._centres[j] - self._centres.new_tensor(places)[:, None, None]
        signs = torch.erf(offsets / (math.sqrt(2) * self._widths[j] + 1e-300))
        return ((signs * self._heights) @ self._weights * self._roots).T


def _series(function: Function) -> Series:
    series = function.series if isinstance(function, Stepped) else function
    assert isinstance(series, Series)
    return series


def _first_terms(function: Function) -> Series:
    family = Smooth(_series(function).max_terms)
    return family.build(function.states, function.box, function.scale, torch.Generator())[0]


def _series_rows(model: FittedSDE) -> Iterator[tuple[int, int]]:
    """Each series that is one row of the drift, as its index and that row."""
    first = int(model.structure.hamiltonian or model.structure.gradient)
    for row, function in enumerate(model.drift_functions[first:]):
        if isinstance(function, Series | Stepped):
            yield first + row, row


def _with_function(model: FittedSDE, index: int, function: Stepped) -> FittedSDE:
    functions = list(model.drift_functions)
    functions[index] = function
    return model.with_functions(functions, "drift")
