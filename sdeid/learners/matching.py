"""Solve a learner's moment equations: weighted, penalised, and by second-order steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from sdeid.learners.checked import Checked
from sdeid.learners.equations import Equations, Progress
from sdeid.learners.noise_search import search_noise
from sdeid.learners.penalised import Solution, solve
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family
from sdeid.models.mlp import MLP
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt

MAX_PASSES = 5
MAX_RESTARTS = 4
POOR_FIT = 2.0
POOR_FIT_BEFORE_ITO = 20.0  # a Hamiltonian drift lacks its Itô correction until H1 is known


def match_moments(
    equations: Equations,
    families: tuple[Family, ...],
    optimizer: LevenbergMarquardt,
    generator: torch.Generator,
    report: Callable[[Progress], None],
    previous: FittedSDE | None = None,
    final: bool = True,
) -> Progress:
    """Fit the drift, then the noise, which shows only in what the drift leaves, and then both.

    Where the first family cannot follow the drift, the others are tried for it. A previous model
    is only refined, unless that leaves it far from the data.
    """
    matcher = _Matcher(equations, families, optimizer, generator, report)
    current = None
    if previous:
        start = matcher.check(Solution(previous, 0), "start")
        current = matcher.refine(start, MAX_PASSES if final else 1)
    if not current or (
        current.misfit > POOR_FIT and (final or current.model.structure.hamiltonian)
    ):
        current = matcher.fit_drift()
        if current.model.noise_functions and not current.model.linear_noise:
            current = matcher.fit_noise(current)
        current = matcher.refine(current, MAX_PASSES)
    return (matcher.look_finer(current) if final else current).finished()


@dataclass
class _Matcher:
    equations: Equations
    families: tuple[Family, ...]
    optimizer: LevenbergMarquardt
    generator: torch.Generator
    report: Callable[[Progress], None]
    best: Checked | None = None
    _family: Family = field(init=False)  # the one that suits the drift

    def fit_drift(self) -> Checked:
        blank = self.equations.new_model(self.families[0], self.generator)
        blank = blank.with_theta(torch.zeros_like(blank.theta()))
        start = self.check(Solution(blank, 0), "start")
        current, self._family = self._new_drift(self.families[0], start), self.families[0]
        if self._outgrown(current) and blank.noise_functions and blank.linear_noise:
            # The drift is judged by the noise of the means, which is only a guess without G.
            start = current = self.check(self._improve(current, finishing=False), "noise")
        # Only a network can end elsewhere on a second try.
        again = [self.families[-1]] * isinstance(self.families[-1], MLP)
        for family in (*self.families[1:], *again):
            if self._outgrown(current) and (fit := self._new_drift(family, start)).beats(current):
                current, self._family = fit, family
        return current

    @staticmethod
    def _outgrown(fit: Checked) -> bool:
        """Whether the drift misses the data, and has no room left to grow."""
        coupled = fit.model.structure.hamiltonian and fit.model.noise_functions
        poor = fit.misfits(fit.rough)[0] > (POOR_FIT_BEFORE_ITO if coupled else POOR_FIT)
        return poor and any(function.full for function in fit.model.drift_functions)

    def fit_noise(self, current: Checked) -> Checked:
        """Search again, from elsewhere, while the residuals stay above what noise explains."""
        lowest = math.inf
        for attempt in range(1 + MAX_RESTARTS):
            noise, some = current.rough.only("noise"), current.thinned.only("noise")
            found = search_noise(some, current.model, self.optimizer, self.generator, attempt)
            miss = noise.misses(found.model)[0] / current.expected(current.rough)[1]
            lowest = current.misfits(current.rough)[1] if attempt else lowest
            if miss < 1.02 * lowest:
                found = Solution(found.model, found.effective_dof + current.effective_dof)
                if current.model.drift_functions[0].linear:
                    # The drift was bent to make up for the Itô correction; it is cheap to redo.
                    around = Checked(
                        self.equations, found.model, 0, self.equations.mismatch(found.model)
                    )
                    current = self._new_drift(self._family, around)
                else:
                    current = self.check(found, "noise")
            limit = 1 + 6 / math.sqrt(noise.counts[0])
            # Meeting the lowest minimum twice means that the family is the limit, not the start.
            if miss < limit or (abs(miss / lowest - 1) < 0.05 and miss < 3):
                break
        return current

    def refine(self, current: Checked, passes: int) -> Checked:
        """Improve the fit on the coarse regression, which is cheap, and finish on the full one."""
        finishing = False
        for remaining in reversed(range(passes)):
            previous = current
            current = self.check(self._improve(previous, finishing), "refine")
            if not remaining:
                break
            regression = previous.regression
            moved = regression.predict(current.model) - regression.predict(previous.model)
            misses = regression.chi_squared(current.mismatch.residuals)
            sets = zip(regression.chi_squared(moved), misses, regression.counts, strict=True)
            shift = sum(count * move / (miss + 1e-300) for move, miss, count in sets)
            if finishing and shift < current.effective_dof:  # less than the fit's sampling error
                break
            slowing = current.misfit < 1.5 or current.misfit > 0.8 * previous.misfit
            finishing = finishing or slowing or remaining <= 2
        assert self.best
        worse = current.misfit > 2 * max(1, self.best.misfit)
        return self.best if worse and self.best.model.posterior is not None else current

    def look_finer(self, current: Checked) -> Checked:
        """A drift that oscillates fast shows nothing in low degrees, so a basis never grows towards
        it. If the mean equations still miss, try the largest basis at once."""
        regression, model = current.regression, current.model
        limit = 1.2 + 8 / math.sqrt(regression.counts[0])
        if current.misfits(regression)[0] < limit or any(f.full for f in model.drift_functions):
            return current
        wide = model.with_functions([f.widened() for f in model.drift_functions], "drift")
        drift = regression.only("drift")
        solution = solve(drift, wide, self.optimizer)
        if (
            drift.misses(solution.model)[0] + 4 * solution.effective_dof
            > 0.9 * drift.misses(model)[0]
        ):
            return current
        finer = self.refine(self.check(solution, "drift"), MAX_PASSES)
        return finer if finer.beats(current) else current

    def _improve(self, around: Checked, finishing: bool) -> Solution:
        """Fit the drift and the noise in turn. Hamiltonians finish with joint steps instead, in
        which the mean equations inform H1 too, through the Itô correction."""

        def at_most(iterations: int) -> LevenbergMarquardt:
            return replace(self.optimizer, iterations=min(self.optimizer.iterations, iterations))

        model, regression = around.model, around.regression if finishing else around.coarse
        if finishing and model.structure.hamiltonian and model.noise_functions:
            joint = solve(regression, model, at_most(2), rounds=1)
            return joint._replace(model=replace(joint.model, posterior=joint.covariance))
        noise = Solution(model, 0)
        if model.noise_functions:
            noise = solve(
                regression.only("noise"), model, at_most(4), 6 if model.linear_noise else 2
            )
        drift = solve(regression.only("drift"), noise.model, at_most(15), 1 if finishing else 4)
        blocks = [part.covariance for part in (drift, noise) if part.covariance is not None]
        model = replace(drift.model, posterior=torch.block_diag(*blocks))
        return Solution(model, drift.effective_dof + noise.effective_dof)

    def _new_drift(self, family: Family, around: Checked) -> Checked:
        functions = self.equations.new_model(family, self.generator).drift_functions
        model = around.model.with_functions(list(functions), "drift")
        return self.check(solve(around.thinned.only("drift"), model, self.optimizer), "drift")

    def check(self, solution: Solution, stage: str) -> Checked:
        mismatch = self.equations.mismatch(solution.model)
        checked = Checked(self.equations, solution.model, solution.effective_dof, mismatch)
        if self.best is None or checked.beats(self.best):
            self.best = checked
        self.report(checked.progress(stage)._replace(model=self.best.model))
        return checked
