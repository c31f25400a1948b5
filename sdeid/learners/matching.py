"""Solve a learner's moment equations: weighted, penalised, and by second-order steps."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from sdeid.learners.branches import smoother_branches
from sdeid.learners.checked import Checked
from sdeid.learners.constancy import with_constant_entries
from sdeid.learners.equations import Equations, Progress
from sdeid.learners.forcing import with_period
from sdeid.learners.noise_search import search_noise
from sdeid.learners.penalised import Solution, solve
from sdeid.learners.steps import with_steps
from sdeid.learners.two_point import TwoPoint
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family
from sdeid.models.mlp import MLP
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.optim.selector import Candidate, Selector

MAX_PASSES = 5
MAX_RESTARTS = 4
POOR_FIT = 2.0
POOR_FIT_BEFORE_ITO = 20.0  # a Hamiltonian drift lacks its Itô correction until H1 is known
SAME_MINIMUM = 1.05  # a ratio of misfits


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

    Another family for the drift, another start or branch for the noise and the widest basis are
    candidates, which the selector judges by `Checked.criterion`. A previous model is only refined,
    unless that leaves it far from the data.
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
    if final:
        current = matcher.with_parts(matcher.look_finer(current))
        if current.model.structure.hamiltonian and current.model.noise_functions:
            pairs = equations.of_pairs()
            current = matcher.resolve(current, pairs) if pairs else matcher.choose_branch(current)
    trials = tuple(matcher.selector.trials)
    return current.finished()._replace(criterion=current.criterion, trials=trials)


def _worth(ratio: float, count: int) -> float:
    """The fall of the criterion when the χ² of a set of equations is divided by a ratio."""
    return count * math.log(max(ratio, 1)) / 2


def _both(drift: Solution, noise: Solution) -> Solution:
    """From a fit of the noise, and a fit of the drift that followed it."""
    blocks = [part.covariance for part in (drift, noise) if part.covariance is not None]
    model = replace(drift.model, posterior=torch.block_diag(*blocks))
    return Solution(model, drift.effective_dof + noise.effective_dof)


@dataclass
class _Matcher:
    equations: Equations
    families: tuple[Family, ...]
    optimizer: LevenbergMarquardt
    generator: torch.Generator
    report: Callable[[Progress], None]
    selector: Selector = field(default_factory=Selector)
    best: Checked | None = None
    _family: Family = field(init=False)  # the one that suits the drift

    def fit_drift(self) -> Checked:
        blank = self.equations.new_model(self.families[0], self.generator)
        blank = blank.with_functions([function.zeroed() for function in blank.functions()])
        start = self.check(Solution(blank, 0), "start")
        current, self._family = self._new_drift(self.families[0], start), self.families[0]
        if self._outgrown(current) and blank.noise_functions and blank.linear_noise:
            # The drift is judged by the noise of the means, which is only a guess without G.
            start = current = self.check(self._improve(current, finishing=False), "noise")
        # Only a network can end elsewhere on a second try.
        again = [self.families[-1]] * isinstance(self.families[-1], MLP)
        for attempt, family in enumerate((*self.families[1:], *again), start=2):
            name = f"drift {attempt}: {type(family).__name__.lower()}"
            fit = functools.partial(self._new_drift, family, start)
            chosen = self._offer(current, Candidate(name, self._outgrown(current), fit))
            if chosen is not current:
                current, self._family = chosen, family
        return current

    @staticmethod
    def _outgrown(fit: Checked) -> float:
        """What another family promises, if the drift misses the data and has no room to grow."""
        coupled = fit.model.structure.hamiltonian and fit.model.noise_functions
        misfit = fit.misfits(fit.rough)[0]
        poor = misfit > (POOR_FIT_BEFORE_ITO if coupled else POOR_FIT)
        full = any(function.full for function in fit.model.drift_functions)
        return _worth(misfit, fit.rough.counts[0]) if poor and full else 0.0

    def fit_noise(self, bare: Checked) -> Checked:
        """Search again, from elsewhere, while the residuals stay above what noise explains."""
        current, count = self._new_noise(bare, 0, bare.effective_dof), bare.rough.counts[1]
        for attempt in range(1, 1 + MAX_RESTARTS):
            misfit = current.misfits(current.rough)[1]
            if misfit < 1 + 6 / math.sqrt(count):
                break
            fit = functools.partial(self._new_noise, current, attempt, bare.effective_dof)
            restart = Candidate(f"noise restart {attempt}", _worth(misfit, count), fit)
            current = self._offer(current, restart)
            # Meeting the lowest minimum twice means that the family is the limit, not the start.
            gain = self.selector.trials[-1].gain
            if gain is not None and abs(gain) < _worth(SAME_MINIMUM, count) and misfit < 3:
                break
        return current

    def _new_noise(self, around: Checked, attempt: int, spent: float) -> Checked:
        """`spent` is the drift's effective number of parameters."""
        some = around.thinned.only("noise")
        found = search_noise(some, around.model, self.optimizer, self.generator, attempt)
        if not around.model.drift_functions[0].linear:
            return self.check(found._replace(effective_dof=found.effective_dof + spent), "noise")
        # The drift was bent to make up for the Itô correction; it is cheap to redo.
        mismatch = self.equations.mismatch(found.model)
        noisy = Checked(self.equations, found.model, found.effective_dof, mismatch)
        return self._new_drift(self._family, noisy, found.effective_dof)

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
        # The passes seek a root, not the criterion's minimum, so only a collapse undoes them.
        collapse = _worth(POOR_FIT, current.regression.counts[0])
        if not self.best.effective_dof:  # a previous model, whose parameters were not counted
            collapse += current.effective_dof
        worse = current.criterion > self.best.criterion + collapse
        return self.best if worse and self.best.model.posterior is not None else current

    def look_finer(self, current: Checked) -> Checked:
        """A drift that oscillates fast shows nothing in low degrees, so a basis never grows towards
        it. If the mean equations still miss, try the largest basis at once."""
        regression, model, count = current.regression, current.model, current.regression.counts[0]
        limit = 1.2 + 8 / math.sqrt(count)
        if current.misfits(regression)[0] < limit or any(f.full for f in model.drift_functions):
            return current
        wide = model.with_functions([f.widened() for f in model.drift_functions], "drift")
        drift = regression.only("drift")
        solution = solve(drift, wide, self.optimizer)
        ratio = drift.misses(model)[0] / (drift.misses(solution.model)[0] + 1e-300)
        promise = _worth(ratio, count) - solution.effective_dof

        def fit() -> Checked:
            return self.refine(self.check(solution, "drift"), MAX_PASSES)

        return self._offer(current, Candidate("widest basis", promise, fit))

    def with_parts(self, current: Checked) -> Checked:
        """Steps, and a periodic forcing. Each is refined apart, since the evidence judges it."""

        def refined(solution: Solution) -> Checked:
            apart = replace(self, best=None)
            return apart.refine(apart.check(solution, "drift"), MAX_PASSES)

        current = with_steps(current, self.optimizer, refined, self.selector)
        return with_period(current, self.optimizer, refined, self.selector)

    def choose_branch(self, current: Checked) -> Checked:
        """G is about the same on every branch of the noise, so the penalty has to decide."""
        numbers = itertools.count(1)

        def refined(solution: Solution) -> Checked:
            return self.refine(self.check(solution, "noise"), MAX_PASSES)

        def propose(fit: Checked) -> Iterator[Candidate[Checked]]:
            noise, here = fit.coarse.only("noise"), None
            points = noise.points[..., noise.points.shape[2] // 2]
            for start in smoother_branches(fit.model, points, self.generator):
                here = here or solve(noise, fit.model, self.optimizer, rounds=0)
                found = solve(noise, start, self.optimizer, rounds=3)
                # The regression favours the fit that it was made around, so a loss there is no bar.
                ratio = noise.misses(here.model)[0] / (noise.misses(found.model)[0] + 1e-300)
                promise = _worth(ratio, noise.counts[0]) + here.effective_dof - found.effective_dof
                name = f"noise branch {next(numbers)}"
                yield Candidate(name, promise, functools.partial(refined, found))

        return self.selector.select(current, propose)

    def resolve(self, current: Checked, pairs: Equations) -> Checked:
        """Fit the noise anew to pairs of paths that share it, and then the drift, whose Itô
        correction may have changed. The pairs' equations have no branches."""
        motion = TwoPoint.of(current.model, pairs.box)
        rough = Checked(pairs, motion, 0, pairs.mismatch(motion)).thinned
        fresh = [function.randomised(self.generator) for function in motion.noise_functions]
        noise = solve(rough.only("noise"), motion.with_functions(fresh, "noise"), self.optimizer)
        for _ in range(2):
            around = Checked(pairs, noise.model, 0, pairs.mismatch(noise.model))
            noise = solve(around.regression.only("noise"), noise.model, self.optimizer, rounds=2)
        model = current.model.with_functions(list(noise.model.noise_functions), "noise")
        drift = solve(current.regression.only("drift"), model, self.optimizer, rounds=1)
        return self.check(_both(drift, noise), "pairs")

    def _offer(self, current: Checked, candidate: Candidate[Checked]) -> Checked:
        """Each candidate is offered once, and alone, since the next depends on how it fares."""
        return self.selector.select(current, lambda fit: [candidate] if fit is current else [])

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
            of_noise = regression.only("noise")
            model, constant = with_constant_entries(of_noise, model)
            noise = solve(of_noise, model, at_most(4), 6 if model.linear_noise else 2, constant)
        drift = solve(regression.only("drift"), noise.model, at_most(15), 1 if finishing else 4)
        return _both(drift, noise)

    def _new_drift(self, family: Family, around: Checked, spent: float = 0.0) -> Checked:
        """`spent` is the noise's effective number of parameters."""
        functions = self.equations.new_model(family, self.generator).drift_functions
        model = around.model.with_functions(list(functions), "drift")
        found = solve(around.thinned.only("drift"), model, self.optimizer)
        return self.check(found._replace(effective_dof=found.effective_dof + spent), "drift")

    def check(self, solution: Solution, stage: str) -> Checked:
        mismatch = self.equations.mismatch(solution.model)
        checked = Checked(self.equations, solution.model, solution.effective_dof, mismatch)
        if self.best is None or checked.criterion < self.best.criterion:
            self.best = checked
        self.report(checked.progress(stage)._replace(model=self.best.model))
        return checked
