"""The fit of a sparse network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.learners.equations import Progress
from sdeid.learners.estimate import Estimate
from sdeid.learners.transition.penalty import PART
from sdeid.learners.units import sigmoid
from sdeid.learners.units.candidates import ALONE, COUPLINGS, SAMPLE, USUAL, Kinds, Library, Term
from sdeid.learners.units.regression import (
    Regression,
    function_of,
    random_walk,
    selected,
    two_stage,
    with_noise,
)
from sdeid.learners.units.steps import LONGEST_PACE, Residuals, Steps
from sdeid.models.network import NetworkModel
from sdeid.models.sparse import Sparse
from sdeid.resources import parallel_map
from sdeid.sde.batch import Batch
from sdeid.sde.structure import Structure

FULL_ROUNDS, MOST_ROUNDS = 3, 10
NEW_SOURCES = 8  # in a round, beyond as many as a state has terms
MOST_TERMS = 32  # of the average state
TIE = 0.3  # of log-likelihood, by which a term in hand wins, so that none comes and goes for ever
SETTLED = 0.5  # standard errors: the change of a coefficient that no longer matters


class Equation(NamedTuple):
    terms: list[Term]
    theta: Tensor
    covariance: Tensor

    def is_near(self, other: Equation) -> bool:
        if self.terms != other.terms:
            return False
        return bool(((self.theta - other.theta) ** 2 <= SETTLED**2 * self.covariance.diag()).all())


def fit_network(
    tracks: Tracks, structure: Structure, family: Sparse, report: Callable[[Progress], None]
) -> Progress:
    """Fit each state's equation on its own, by forward screening and best-subset selection.

    A round screens every term against the residuals (Fan and Lv's iterated sure screening), selects
    each state's terms among those that pass, and then renews the noise and the correction of the
    trapezoidal rule. It assumes exact rows, independent noises and steps below the fastest time
    scale. A round costs O(steps × (terms + states²)), and about four are needed.
    """
    steps = Steps.of(tracks, structure)
    model, empty = random_walk(structure, steps), steps.points.new_zeros(0)
    library, residuals = Library(model, steps, family), Residuals.of(model, steps)
    equations = [Equation([], empty, empty.diag())] * structure.dimension
    active = list(range(structure.dimension))
    for number in range(1, MOST_ROUNDS + 1):
        fit = _Round(library, residuals, model.longest, [e.terms for e in equations], number == 2)
        if fit.thorough and family.degree is None:
            fit = fit.with_sigmoid()
        previous, equations = equations, fit.equations(active)
        parts = (([term.text for term in e.terms], e.theta) for e in equations)
        drift = tuple(function_of(*own, structure, model.box) for own in parts)
        model = replace(model, drift_functions=drift)
        residuals = Residuals.of(model, steps)
        model, residuals, blocks = with_noise(model, steps, residuals, family.noise_degree)
        report(Progress("terms", residuals.loss, model))
        pairs = enumerate(zip(equations, previous, strict=True))
        active = [i for i, (new, old) in pairs if number < FULL_ROUNDS or not new.is_near(old)]
        # Past these bounds further rounds would only pile up terms that absorb the misfit.
        is_dense = len(model.theta("drift")) > MOST_TERMS * structure.dimension
        if not active or is_dense or residuals.pace > LONGEST_PACE:
            break
    posterior = torch.block_diag(*(equation.covariance.cpu() for equation in equations), *blocks)
    model = replace(model, posterior=posterior, edges=_edges(model, steps))
    return Progress("final", residuals.loss, model, estimate=Estimate(converged=not active))


@dataclass(frozen=True)
class _Round:
    library: Library
    residuals: Residuals
    longest: float
    terms: list[list[Term]]  # of each state, so far
    thorough: bool  # whether to screen all products, and to ask which coupling is the usual one

    def with_sigmoid(self) -> _Round:
        """Give the library's tanh the centre and the width that the edges so far show."""
        library, responses = self.library, []
        middles, places = sigmoid.grid(library.steps.points)
        for i, terms in enumerate(self.terms):
            held = [t for t in terms if t.form in ALONE and library.term(ALONE[0], i, *t.sources)]
            if held:
                others = dict.fromkeys([*library.own(i)[:4], *(t for t in terms if t not in held)])
                weights = self._regression(i, terms).precisions
                regression = self._regression(i, [*others])._replace(precisions=weights)
                responses.append(sigmoid.Response.of(held, regression, places))
        if responses:
            library.sigmoids |= sigmoid.arguments(library, responses, middles)
        rewritten = [[library.rewritten(t, i) for t in own] for i, own in enumerate(self.terms)]
        return replace(self, terms=rewritten)

    def equations(self, active: list[int]) -> list[Equation]:
        """Only the active states may change their terms."""
        library, terms, device = self.library, list(self.terms), self.residuals.values.device
        held = {i: [*dict.fromkeys([*library.own(i)[:4], *terms[i]])] for i in active}
        nominees = library.nominees(self.residuals, held, self.thorough)
        found = Counter(term.kind for own in terms for term in own)
        pools = [self._pool(i, nominees[i], found) for i in active]
        jobs = list(zip(active, pools, strict=True))
        losses = parallel_map(lambda job: two_stage(self._regression(*job).moments()), jobs, device)

        def choices(found: Kinds) -> Iterator[tuple[list[int], float]]:
            for (i, pool), loss in zip(jobs, losses, strict=True):
                others = found - Counter(term.kind for term in self.terms[i])
                is_held = [term in self.terms[i] for term in pool]
                penalties = np.array([library.penalty(term, others) for term in pool])
                yield selected(loss, penalties - TIE * np.array(is_held), is_held)

        if self.thorough:
            # One edge seldom tells x from tanh x, but all together do. A form may need the
            # state's own linear term beside it, which is therefore cheap here.
            found[USUAL[0].text, 0] = len(terms)
            couplings = Counter({kind: count for kind, count in found.items() if kind[1] == 1})
            rivals = [found - couplings + Counter({(f.text, 1): couplings.total()}) for f in USUAL]
            gains = [sum(gain for _, gain in choices(rival)) for rival in rivals]
            found = rivals[np.argmax(gains) if max(gains) > gains[0] + PART else 0]
        for (i, pool), (chosen, _) in zip(jobs, choices(found), strict=True):
            terms[i] = sorted(
                (pool[k] for k in chosen), key=lambda t: (t.sources, t.form.degree, t.text)
            )
        return parallel_map(
            lambda job: Equation(job[1], *self._regression(*job).solved()),
            [*enumerate(terms)],
            device,
        )

    def _pool(self, i: int, nominees: dict[Term, float], found: Kinds) -> list[Term]:
        """The state's own terms, and each source in its best form and the usual ones. One that
        holds several terms is offered every form, since one may replace them."""
        library, terms = self.library, self.terms[i]
        ranked = sorted(nominees, key=lambda term: library.penalty(term, found) - nominees[term])
        best = {term.sources: term for term in reversed(ranked)}
        new = [term for term in ranked if best[term.sources] is term][: NEW_SOURCES + len(terms)]
        pool, uses = [*library.own(i), *terms, *new], Counter(j for t in terms for j in t.sources)
        usual = [
            f
            for f in COUPLINGS
            if f in USUAL[: None if self.thorough else 1] or found[f.text, 1] > 1
        ]
        for j in dict.fromkeys(j for term in pool for j in term.sources):
            pool += filter(
                None, (library.term(f, i, j) for f in (COUPLINGS if uses[j] > 1 else usual))
            )
        return list({term.text: term for term in pool}.values())

    def _regression(self, i: int, terms: list[Term]) -> Regression:
        steps, residuals = self.library.steps, self.residuals
        usable = steps.usable(i, [j for term in terms for j in term.sources], self.longest)
        precisions = 1 / (residuals.variances[i] * residuals.dispersions[i])
        ends = steps.ends(Batch.of([term.text for term in terms], self.library.names))
        precisions = precisions.nan_to_num(0, 0).where(usable, 0)
        return Regression(*ends, residuals.targets[i], steps.lengths, precisions)


def _edges(model: NetworkModel, steps: Steps) -> Tensor:
    points = steps.points[:, :: max(1, steps.points.shape[1] // SAMPLE)].cpu()
    rows, centre = [], model.ito_drift(points)
    for j, nudge in enumerate(torch.diag(1e-7 * points.std(1))):
        targets = [i for i, parents in enumerate(model.parents) if j in parents and j != i]
        slopes = (model.ito_drift(points + nudge[:, None]) - centre)[targets] / nudge[j]
        sizes = zip(targets, slopes.mean(1), slopes.square().mean(1).sqrt(), strict=True)
        rows += [[j, *size] for size in sizes]
    return points.new_tensor(rows).view(-1, 4)
