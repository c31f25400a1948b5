"""Candidates that keep a model's parts, and change only its terms or the size of its series."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import linear_term, parameter_penalties
from sdeid.models.printing import labelled
from sdeid.models.terms import Terms
from sdeid.optim.selector import Candidate, Selector
from sdeid.optim.subsets import Subset, best_subset

LOOSE = 0.1  # the share of its promise to which a candidate is solved before it is compared
WRONG_DRIFT = 0.05  # a gain of this much for each row changes the very size of the residuals
RIVAL = 3.0  # the log-likelihood within which two terms count as tied


def settled(fit: Fit, selector: Selector) -> Fit:
    """With the best terms, and solved to the end."""
    for _ in range(3):
        best = selector.select(fit, refinements).solved()
        if best is fit:
            break
        fit = best
    return fit


def refinements(fit: Fit) -> Iterator[Candidate[Fit]]:
    """Only the chosen terms are integrated, but a pass gives the score of every candidate term.
    That makes a quadratic, on which a local search adds, removes and exchanges terms."""
    model = fit.point.model
    chosen, drift = model.chosen(), len(model.sde.theta("drift"))
    optional = torch.zeros_like(chosen)
    for function, span in model.spans():
        optional[span] = isinstance(function, Terms)
    in_drift = torch.arange(len(chosen), device=chosen.device) < drift
    of_drift = _candidates(fit, [*_subsets(fit, optional & in_drift), *_reversions(fit)])
    yield from of_drift
    # The residuals of a drift that is far off say little about the noise, so the drift goes first.
    first = max((candidate.promise for candidate in of_drift), default=0)
    most = first / 2 if first > WRONG_DRIFT * fit.point.count else math.inf
    for candidate in _candidates(fit, _subsets(fit, optional & ~in_drift)):
        yield replace(candidate, promise=min(candidate.promise, most))
    if candidate := _enlarged(fit):
        yield candidate


def rivals(fit: Fit) -> list[tuple[int, str, str]]:
    """Each chosen term that another could replace at little cost: its function, it, the other."""
    model = fit.point.model
    names: list[tuple[int, str] | None] = [None] * len(model.theta())
    for k, (function, span) in enumerate(model.spans()):
        if isinstance(function, Terms):
            names[span] = [(k, term) for term in function.library]
    curvature, score, penalties = _arrays(fit, torch.ones_like(model.chosen()))
    subset = Subset(curvature, score, model.chosen().cpu().numpy())
    gains = subset.exchanges() + penalties[subset.chosen, None] - penalties
    rows = zip(np.flatnonzero(subset.chosen), gains, strict=True)
    close = [(names[k], names[row.argmax()]) for k, row in rows if row.max() > -RIVAL]
    return [(a[0], a[1], b[1]) for a, b in close if a and b and a[0] == b[0]]


def _candidates(fit: Fit, subsets: list[Tensor]) -> list[Candidate[Fit]]:
    chosen = fit.point.model.chosen()
    distinct = {tuple(subset.tolist()): subset for subset in subsets if not subset.equal(chosen)}
    return [candidate for subset in distinct.values() if (candidate := _with_terms(fit, subset))]


def _arrays(fit: Fit, among: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The quadratic's curvature, its score at θ = 0, and the penalties."""
    model, (_, gradient, information) = fit.point.model, fit.point.quadratic
    curvature = (information + fit.prior.precision.diag())[among][:, among]
    score = (information @ model.theta() - gradient)[among]
    penalties = parameter_penalties(model, fit.point)[among]
    return curvature.cpu().numpy(), score.cpu().numpy(), penalties.cpu().numpy()


def _subsets(fit: Fit, optional: Tensor) -> list[Tensor]:
    """The best subset of the optional terms, and the one that the best single change gives."""
    if not optional.any():
        return []
    chosen = fit.point.model.chosen()
    among = chosen | optional
    curvature, score, penalties = _arrays(fit, among)
    current, movable = chosen[among].cpu().numpy(), optional[among].cpu().numpy()
    penalties = np.where(movable, np.maximum(penalties, 0.5), 0)
    best = best_subset(curvature, score, penalties, current) | ~movable
    single, start = current.copy(), Subset(curvature, score, current)
    gains = np.where(movable, start.gains() + np.where(current, penalties, -penalties), 0)
    single[gains.argmax()] ^= gains.max() > 0
    return [chosen.masked_scatter(among, torch.from_numpy(s).to(chosen)) for s in (best, single)]


def _reversions(fit: Fit) -> Iterator[Tensor]:
    """The drift a + b x for each state that has at most one term."""
    model, structure = fit.point.model, fit.point.model.sde.structure
    for (terms, span), j in zip(model.spans(), structure.unknown, strict=False):
        if structure.hamiltonian or not isinstance(terms, Terms) or terms.theta.count_nonzero() > 1:
            continue
        place = linear_term(terms, structure.states[j])
        if place is not None and not terms.theta[place]:
            subset = model.chosen()
            subset[span] = False
            subset[[span.start, span.start + place]] = True
            yield subset


def _with_terms(fit: Fit, subset: Tensor) -> Candidate[Fit] | None:
    old, step = fit.prior.model, fit.step_to(subset)
    new = old.with_theta((old.theta() + step) * subset)
    if not (fit.variance_rows @ new.theta() >= 0).all():
        return None
    before, after = (
        float(parameter_penalties(m, fit.point) @ m.chosen().to(step)) for m in (old, new)
    )
    promise = fit.gain_from(step) - fit.remaining + before - after
    changes = []
    for (terms, span), (_, labels) in zip(old.spans(), labelled(old.sde), strict=True):
        if isinstance(terms, Terms):
            was, now = terms.theta != 0, subset[span]
            words = [f"+{term}" for term in compress(terms.library, (now & ~was).tolist())]
            words += [f"−{term}" for term in compress(terms.library, (was & ~now).tolist())]
            changes += [f"{labels[0]}: {', '.join(words)}"] if words else []
    enough = LOOSE * promise
    return Candidate("; ".join(changes), promise, lambda: fit.moved_to(new, enough).solved(enough))


def _enlarged(fit: Fit) -> Candidate[Fit] | None:
    """With more terms in each series whose last ones the data still determine."""
    model = fit.model
    functions = [f.enlarged(fit.prior.determined[span]) for f, span in model.spans()]
    if functions == list(model.sde.functions()):
        return None
    size = sum(len(f.theta) for f in functions if not f.symbolic)
    larger = model.with_functions(functions)
    return Candidate(f"series of {size} terms", 1.0, lambda: fit.restarted(larger).solved())
