"""Candidates that keep a model's parts, and change only its terms or the size of its series."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from sdeid.learners.transition.fit import LOOSE, Fit
from sdeid.learners.transition.objective import SLACK
from sdeid.learners.transition.penalty import linear_term, parameter_penalties
from sdeid.models.formula import Formula
from sdeid.models.printing import labelled
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.optim.selector import Candidate, Selector
from sdeid.optim.subsets import Subset, best_subset
from sdeid.statespace.model import StateSpaceModel

ROUGH = 0.01  # a gain for each row, beyond which the quadratic is no guide to further terms
LOW_DEGREE = 3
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
    if fit.spent:
        return
    model = fit.point.model
    degree = torch.full_like(model.theta(), math.nan)  # of each optional term
    for function, span in model.spans():
        if isinstance(function, Terms):
            degree[span] = degree.new_tensor(degrees(function, model.sde.structure))
    in_drift = torch.arange(len(degree), device=degree.device) < len(model.sde.theta("drift"))
    degree, in_drift = model.for_each_regime(degree), model.for_each_regime(in_drift)
    for function, span in model.spans():
        if isinstance(function, Formula):  # each of its constants may differ between regimes
            degree[model.offsets_span()].view(-1, len(model.sde.theta()))[:, span] = 1
    low, every = in_drift & ((degree <= LOW_DEGREE) | model.chosen()), degree.isfinite()
    # Far from the answer the quadratic is rough. High powers would latch on to the farthest rows,
    # and G would fit the residuals of a wrong drift, so each waits for the group before it.
    groups = (
        [*_subsets(fit, every & low), *_reversions(fit)],
        _subsets(fit, every & in_drift) if (every & in_drift & ~low).any() else [],
        _subsets(fit, every & ~in_drift),
    )
    most, seen = math.inf, [model.chosen()]
    for subsets in groups:
        promises = [0.0]
        for subset in subsets:
            if not any(map(subset.equal, seen)) and (candidate := _with_terms(fit, subset)):
                promises.append(min(candidate.promise, most))
                yield replace(candidate, promise=promises[-1])
            seen.append(subset)
        if max(promises) > ROUGH * fit.point.count:
            most = max(promises) / 2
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
        if (
            structure != structure.plain
            or not isinstance(terms, Terms)
            or terms.theta.count_nonzero() > 1
        ):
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
    promise = fit.gain_from(step) - fit.remaining - fit.unresolved + before - after

    def fitted() -> Fit:
        trial = fit.moved_to(new, LOOSE * promise)
        # Where the quadratic was that wrong, the candidate has lost already.
        lost = trial.point.loss > fit.point.loss + promise + trial.likelihood.count * SLACK
        return trial if lost else trial.solved(LOOSE * promise)

    return Candidate("; ".join(_changes(old, subset)), promise, fitted)


def _changes(model: StateSpaceModel, subset: Tensor) -> Iterator[str]:
    """What the subset adds and removes, in words."""
    count, chosen = len(model.sde.theta()), model.chosen()
    for regime, first in enumerate([0, *range(len(chosen))[model.offsets_span()][::count]]):
        for (function, span), (_, labels) in zip(model.spans(), labelled(model.sde), strict=True):
            names = getattr(function, "library", None) or getattr(function, "constants", ())
            was, now = chosen[first:][span], subset[first:][span]
            words = [f"+{name}" for name in compress(names, (now & ~was).tolist())]
            words += [f"−{name}" for name in compress(names, (was & ~now).tolist())]
            where = f" in regime {regime}" if regime else ""
            if words:
                yield f"{labels[0]}{where}: {', '.join(words)}"


def _enlarged(fit: Fit) -> Candidate[Fit] | None:
    """With more terms in each series whose last ones the data still determine."""
    model = fit.model
    functions = [f.enlarged(fit.prior.determined[span]) for f, span in model.spans()]
    if functions == list(model.sde.functions()):
        return None
    size = sum(len(f.theta) for f in functions if not f.symbolic)
    larger = model.with_functions(functions)
    return Candidate(
        f"series of {size} terms", 1 - fit.unresolved, lambda: fit.restarted(larger).solved()
    )
