"""Solve a learner's moment equations: weighted, penalised, and by second-order steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.learners.equations import Equations, Mismatch, Progress
from sdeid.learners.noise_search import search_noise
from sdeid.learners.penalised import Solution, solve
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE, Part, symmetric
from sdeid.models.function import Family
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt

MAX_PASSES = 5
MAX_RESTARTS = 5
REFINING_ROUNDS = 4
POOR_FIT = 10.0
DEBUG = len(__import__("sys").argv) > 5


def match_moments(
    equations: Equations,
    families: tuple[Family, ...],
    optimizer: LevenbergMarquardt,
    generator: torch.Generator,
    report: Callable[[Progress], None],
) -> Progress:
    """Fit the drift, since the noise shows only in what the drift leaves; then the noise; then both.

    Where the first family cannot follow the drift, the others are tried for it.
    """
    matcher = _Matcher(equations, optimizer, generator, report)
    current = matcher.fit_drift(families)
    if current.model.linear_noise or not current.model.noise_functions:
        return matcher.refine(current).progress("final")
    return matcher.fit_noise(current).progress("final")


@dataclass(frozen=True)
class _Checked:
    """A model, checked against all the data, and the cheap regression that holds around it.

    This is defect correction: the regression's targets are the cheap rule's values plus the exact
    residuals, so at a fixed point the exact equations are the ones solved.
    """

    equations: Equations
    model: FittedSDE
    freedom: float
    mismatch: Mismatch

    @functools.cached_property
    def regression(self) -> Regression:
        return self._around(self.equations.points, self.mismatch)

    def rough(self, pooled: bool = False) -> Regression:
        """A cheaper one still, for long searches: each cloud is a single point.

        `pooled` weighs all directions alike, which opens up the narrow valleys that a noise-free
        direction makes in the loss.
        """
        mismatch = self.mismatch
        if pooled:
            variances = mismatch.spread.diagonal()
            box = (self.model.box[1] - self.model.box[0])[self.model.structure.unknown].square()
            usual = variances.mean(0)
            usual = usual + box.to(usual) * (usual / box.to(usual)).mean() / 2
            size = (variances / usual).mean(1, keepdim=True)
            spread = torch.diag_embed((size + 0.1) * usual).permute(1, 2, 0)
            mismatch = replace(mismatch, spread=spread)
        return self._around(self.equations.points.mean(-1, keepdim=True), mismatch)

    def misfits(self, regression: Regression | None = None) -> list[float]:
        """For each set of equations, χ² over what sampling noise would give."""
        regression = regression or self.regression
        expected: list[float] = list(regression.counts)
        if self.mismatch.scatter is not None:
            expected = regression.chi_squared(self.mismatch.scatter)
        misses = regression.chi_squared(self.mismatch.residuals)
        return [miss / max(noise, 1e-12) for miss, noise in zip(misses, expected, strict=True)]

    def beats(self, other: _Checked) -> bool:
        """Akaike's criterion, with each fit weighed by the other's weights and its own."""

        def criterion(fit: _Checked, judge: Regression) -> float:
            terms = zip(judge.counts, judge.chi_squared(fit.mismatch.residuals), strict=True)
            return sum(count * math.log(miss + 1e-300) for count, miss in terms) + 2 * fit.freedom

        judges = (self.regression, other.regression)
        return sum(criterion(self, judge) - criterion(other, judge) for judge in judges) < 0

    def progress(self, stage: str) -> Progress:
        loss = sum(self.regression.chi_squared(self.mismatch.residuals))
        return Progress(stage, loss / sum(self.regression.counts), self.model, max(self.misfits()))

    def _around(self, points: Tensor, mismatch: Mismatch) -> Regression:
        arms = points.shape[-1]
        weights = self.equations.weights.repeat_interleave(arms) / arms
        precisions = _precisions(mismatch, bool(self.model.noise_functions))
        blank = Regression(points.flatten(2), weights, (), ())
        targets = blank.predict(self.model) + mismatch.residuals
        sets = targets.split([precision.shape[1] for precision in precisions])
        return replace(blank, targets=sets, precisions=precisions)


@dataclass
class _Matcher:
    equations: Equations
    optimizer: LevenbergMarquardt
    generator: torch.Generator
    report: Callable[[Progress], None]
    best: _Checked | None = None

    def fit_drift(self, families: tuple[Family, ...]) -> _Checked:
        blank = self.equations.new_model(families[0], self.generator)
        blank = blank.with_theta(torch.zeros_like(blank.theta()))
        current = self._check(Solution(blank, 0), "start")
        for family in families:
            functions = self.equations.new_model(family, self.generator).drift_functions
            model = blank.with_functions(list(functions), "drift")
            regression = current.regression if functions[0].linear else current.rough()
            fit = self._check(solve(regression.only("drift"), model, self.optimizer), "drift")
            current = fit if fit.beats(current) or current.model is blank else current
            if current.misfits()[0] < POOR_FIT:
                break
        return current

    def fit_noise(self, around: _Checked) -> _Checked:
        """Search again, from elsewhere, while the residuals stay above what noise explains."""
        regression = around.rough(pooled=True)
        noise = regression.only("noise")
        expected = regression.chi_squared(around.mismatch.residuals)[1] / around.misfits(regression)[1]
        limit = expected * (1.2 + 8 / math.sqrt(noise.counts[0]))
        misses: dict[Solution, float] = {}
        for attempt in range(1 + MAX_RESTARTS):
            found = search_noise(noise, around.model, self.optimizer, self.generator, attempt)
            miss = noise.misses(found.model)[0]
            print("      attempt", miss / expected, [len(f.theta) for f in found.model.functions()]) if DEBUG else 0
            lowest = min(misses.values(), default=math.inf)
            misses[found] = miss
            # Meeting the lowest minimum twice means that the family is the limit, not the start.
            if miss < limit or (abs(miss / lowest - 1) < 0.02 and miss < 2 * limit):
                break
        found = min(misses, key=misses.__getitem__)
        return self.refine(self._check(found._replace(freedom=found.freedom + around.freedom), "noise"))

    def refine(self, current: _Checked) -> _Checked:
        """Fit the drift and the noise in turn, which is cheap, until the fit is near its end.

        Hamiltonians then take joint steps, in which the mean equations inform H1 too, through the
        Itô correction.
        """
        coupled = current.model.structure.hamiltonian and bool(current.model.noise_functions)
        joint, short = False, replace(self.optimizer, iterations=2)
        for remaining in reversed(range(MAX_PASSES)):
            regression, model, before = current.regression, current.model, max(current.misfits())
            if joint:
                solution = solve(regression, model, short, rounds=1)
            else:
                solution = solve(regression.only("drift"), model, self.optimizer, REFINING_ROUNDS)
            if model.noise_functions and not joint:
                few = replace(self.optimizer, iterations=min(self.optimizer.iterations, 5))
                noise = solve(regression.only("noise"), solution.model, few, rounds=2)
                solution = Solution(noise.model, solution.freedom + noise.freedom)
            moved = regression.predict(solution.model) - regression.predict(model)
            current = self._check(solution, "refine")
            misses = regression.chi_squared(current.mismatch.residuals)
            sets = zip(regression.chi_squared(moved), misses, regression.counts, strict=True)
            # Stop once a pass moves the fit by less than its own sampling error.
            shift = sum(count * move / (miss + 1e-300) for move, miss, count in sets)
            if shift < current.freedom and joint == coupled:
                break
            after = max(current.misfits())
            joint = coupled and (joint or remaining <= 2 or after < 1.5 or after > 0.8 * before)
        return current

    def _check(self, solution: Solution, stage: str) -> _Checked:
        mismatch = self.equations.mismatch(solution.model)
        checked = _Checked(self.equations, solution.model, solution.freedom, mismatch)
        if self.best is None or checked.beats(self.best):
            self.best = checked
        self.report(checked.progress(stage)._replace(model=self.best.model))
        return checked


def _precisions(mismatch: Mismatch, noisy: bool) -> tuple[Tensor, ...]:
    """The inverse covariances of a sample mean and of a sample covariance, for Gaussian paths."""
    spread = mismatch.spread.permute(2, 0, 1)
    variances = spread.diagonal(dim1=1, dim2=2)
    # The floors keep one quiet group, or one noise-free direction, from outweighing all others.
    spread = spread + torch.diag_embed(1e-4 * variances + 1e-4 * variances.mean(0) + 1e-150)
    mean = spread / mismatch.paths
    if mismatch.doubt is not None:
        mean = mean + torch.diag_embed(mismatch.doubt.T.square())
    if not noisy:
        return (torch.linalg.inv(mean),)
    d, inverse = spread.shape[1], torch.linalg.inv(spread)
    units = symmetric(torch.eye(d * (d + 1) // 2).to(spread), d)
    half = torch.einsum("nab,bck->nack", inverse, units)
    covariance = torch.einsum("nack,ncal->nkl", half, half) * mismatch.paths / 2
    return torch.linalg.inv(mean), covariance
