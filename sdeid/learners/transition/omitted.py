"""Which dropped terms count in the uncertainty of derived quantities, and by how much."""

import functools
from itertools import compress

import sympy
import torch

from sdeid.learners.omitted import OmittedTerms
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import linear_term
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde import formulas
from sdeid.sde.structure import TIME, Structure

MOST_TERMS = 40  # beyond which a state's drift gets no terms in the other states
DISTINCT = 1e-7  # the share of a term's information that the others must leave


def omitted_terms(fit: Fit) -> OmittedTerms | None:
    """One Newton step to the model that has them all, from the scores of the fit's last pass."""
    model, chosen = fit.model, fit.model.chosen()
    if model.sde.latent.regimes > 1:
        return None
    _, gradient, information = fit.point.quadratic.moved(model.theta() - fit.point.model.theta())
    gradient = gradient + fit.prior.precision * model.theta()
    information, free = information + fit.prior.precision.diag(), model.directions(chosen)
    added = _plausible(fit, coupled=True)
    added = added if added.sum() <= MOST_TERMS else _plausible(fit, coupled=False)
    places = added.nonzero()[:, 0]
    links = -free @ inverse(free.T @ information @ free) @ free.T @ information[:, places]
    left = information[places][:, places] + information[places] @ links
    kept, rest = [], left.clone()
    for k, place in enumerate(places):
        if rest[k, k] > DISTINCT * information[place, place]:
            kept.append(k)
            rest -= rest[:, k, None] * rest[k] / rest[k, k]
        else:
            added[place] = False
    if not kept:
        return None
    links, covariance = links[:, kept], inverse(left[kept][:, kept])
    terms = tuple(
        tuple(compress(f.library, added[span].tolist())) if isinstance(f, Terms) else ()
        for f, span in model.spans()
    )
    mean = -covariance @ (gradient[added] + gradient @ links)
    own = links[chosen][: len(model.pruned().sde.theta())]
    return OmittedTerms(terms, mean.cpu(), covariance.cpu(), own.cpu())


def _plausible(fit: Fit, coupled: bool) -> torch.Tensor:
    """In the drift: the constant, the linear terms, and the factors of each chosen term, without
    which the model would depend on where zero is. In G: constant correlations."""
    model, structure = fit.model, fit.model.sde.structure
    wanted, spans = torch.zeros_like(model.chosen()), model.spans()
    drifts, noises = (
        spans[: len(model.sde.drift_functions)],
        spans[len(model.sde.drift_functions) :],
    )
    if not noises or structure.dimension - len(structure.known) > len(fit.tracks.states):
        return wanted  # a hidden state's terms are partly a matter of convention
    count, plain = len(structure.unknown), structure == structure.plain
    entries = torch.tril_indices(count, count).T.tolist()
    variances = {}
    if plain and len(noises) == len(entries):
        variances = {j: f for (j, k), (f, _) in zip(entries, noises, strict=True) if j == k}
    for j, (function, span) in enumerate(drifts):
        silent = j in variances and not variances[j].theta.any()
        if isinstance(function, Terms) and not silent:
            own = structure.states[structure.unknown[j]] if plain else None
            wanted[span] = wanted.new_tensor(_below(function, structure, own, coupled))
    constant = {
        j for j, f in variances.items() if isinstance(f, Terms) and f.pruned().library == ("1",)
    }
    for (j, k), (function, span) in zip(entries, noises, strict=False):
        if coupled and {j, k} <= constant and isinstance(function, Terms):
            wanted[span] = wanted.new_tensor([term == "1" for term in function.library])
    return wanted & ~model.chosen()


def _below(terms: Terms, structure: Structure, own: str | None, coupled: bool) -> list[bool]:
    chosen = [_powers(term, terms.variables) for term in terms.pruned().library]
    if own and structure.timed and structure.trend and any(sum(p.values()) > 1 for p in chosen):
        # A fold's normal form, against which a higher term is weighed for the time of tipping.
        place = linear_term(terms, own)
        first = _powers(terms.library[place], terms.variables) if place else {}
        chosen.append(dict.fromkeys(first, 2.0))
    wanted = []
    for term, degree in zip(terms.library, degrees(terms, structure), strict=True):
        names = set(formulas.NAME.findall(term)) & set(terms.variables)
        timed = structure.timed and TIME in names
        linear = degree <= 1 and not timed and (coupled or names <= {own})
        powers = _powers(term, terms.variables).items()
        divides = any(all(0 < k <= whole.get(base, 0) for base, k in powers) for whole in chosen)
        wanted.append(linear or divides)
    return wanted


@functools.lru_cache(maxsize=8192)
def _powers(term: str, variables: tuple[str, ...]) -> dict[sympy.Expr, float]:
    powers = formulas.read(term, variables).as_powers_dict().items()
    return {base: float(k) if k.is_number else 0.0 for base, k in powers if not base.is_number}
