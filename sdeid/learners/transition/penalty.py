"""The penalty in the selector's criterion: about −log of a model's prior, in log-likelihood."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.chance import critical_gain
from sdeid.learners.penalised import joint_prior
from sdeid.models.positive import PositiveModel
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import Quadratic, factorise
from sdeid.sde import formulas
from sdeid.sde.chains import Changes
from sdeid.statespace.boundaries import boundaries_of
from sdeid.statespace.individuals import Individuals
from sdeid.statespace.likelihood import Evaluation
from sdeid.statespace.model import StateSpaceModel

# Significance levels: the chances that noise alone earns a place for
TERM_LEVEL = 0.02  # any one of the candidate terms,
PART_LEVEL = 0.001  # a part of the model, such as blur, a trend or a period,
FURTHER_LEVEL = 0.01  # or a further parameter of such a part.
PART, FURTHER = critical_gain(PART_LEVEL), critical_gain(FURTHER_LEVEL)
UNIT_ROOT = 4.6  # Dickey and Fuller's Φ₁ at 5%: what a + b x gains on a random walk
STAND_IN = critical_gain(0.005)  # more for a factor that is nearly a constant
MANY_PARAMETERS = 800
HEAVIEST = 100.0  # a dispersion; clipped residuals give less, and only a negative G gives more
PARTNER = 1.0  # Akaike's, for the cosine of a sine that is in the model, where phases are arbitrary


class Shrinkage(NamedTuple):
    """The Gaussian prior on the parameters of series and networks."""

    model: StateSpaceModel  # with the settings that the evidence chose
    precision: Tensor
    determined: Tensor  # how far the data, not the prior, fix each parameter
    occam: float  # −log evidence, less the penalised loss at its minimum


def shrinkage(point: Evaluation) -> Shrinkage:
    model, local, theta = point.model, point.quadratic, point.model.theta()
    precision, determined = torch.zeros_like(theta), torch.ones_like(theta)
    shrunk, functions = precision > 0, list(model.sde.functions())
    for function, span in model.spans():
        shrunk[span] = not function.symbolic
    if not shrunk.any():
        return Shrinkage(model, precision, determined, 0.0)
    count = model.spans()[-1][1].stop
    if isinstance(model.sde, PositiveModel):  # the terms of a logarithm stay of order one
        precision[len(model.sde.theta("drift")) : count] = 1
    prior = joint_prior(functions)
    prior = replace(prior, features=prior.features[shrunk[:count]])
    held = Quadratic(0, local.gradient + precision * theta, local.curvature + precision.diag())
    alone = _marginal(held, shrunk, model.chosen() & ~shrunk)
    # A round costs parameters³, and the next point's tuning goes on from this one's.
    rounds = 4 if shrunk.sum() < MANY_PARAMETERS else 1
    prior, posterior = evidence.tune(prior, alone, theta[shrunk], rounds)
    precision[shrunk] += prior.precision
    determined[shrunk] = posterior.determined
    penalised = alone.moved(posterior.mean - theta[shrunk]).loss
    penalised += float(prior.precision @ posterior.mean.square()) / 2
    settings = prior.settings.split([len(function.settings) for function in functions])
    functions = [replace(f, settings=s) for f, s in zip(functions, settings, strict=True)]
    tuned = model.with_functions(functions)
    return Shrinkage(tuned, precision, determined, posterior.cost - penalised)


def parameter_penalties(model: StateSpaceModel, point: Evaluation) -> Tensor:
    """What each parameter must add to the quasi-likelihood, given the others that are chosen.

    A term or a constant pays Schwarz's ½ log n, or more where many candidates compete, and ½ for
    each further degree. A function without a formula pays for two: its size and its smoothness.
    """
    sde, structure = model.sde, model.sde.structure
    count = sum(len(f.theta) for f in sde.functions() if isinstance(f, Terms))
    usual = max(critical_gain(TERM_LEVEL / max(1, count)), math.log(point.count) / 2)
    penalties = torch.full_like(model.theta(), usual)
    states = [structure.states[j] for j in structure.unknown]
    owners = dict(zip(sde.reported_rows, 2 * states, strict=False))
    owners = owners if structure == structure.plain else {}
    row = 0
    for function, span in model.spans():
        own = penalties[span]
        if isinstance(function, Terms):
            own += (own.new_tensor(degrees(function, structure)) - 1) / 2
            if row in owners and function.library[0] == "1":
                information = point.quadratic.curvature[span, span]
                own += STAND_IN * own.new_tensor(_stand_ins(function, information, owners[row]))
                if row >= len(states):
                    own[0] -= 1  # a constant noise is the likeliest of all
                elif _is_reversion(function, information, owners[row]):
                    own[function.theta != 0] = UNIT_ROOT / 2
            own[_partners(function)] = PARTNER
            if row < len(states) and states[row] in structure.hidden:
                own[0] = 0  # a hidden state's own rate comes with it
        elif not function.symbolic:
            own *= 2 / len(own)
        row += len(function.scale)
    penalties = model.for_each_regime(penalties)
    for _, span in model.part_spans():
        penalties[span] = FURTHER
        penalties[span][:1] = PART
    return penalties


def total_penalty(model: StateSpaceModel, point: Evaluation, prior: Shrinkage) -> float:
    """Heavy tails let chance gain more likelihood, so each share counts by its dispersion."""
    theta, chosen, structure = model.theta(), model.chosen(), model.sde.structure
    shares = parameter_penalties(model, point) * chosen + prior.precision * theta.square() / 2
    shrunk = prior.determined * (prior.precision > 0)
    shares += prior.occam * shrunk / shrunk.sum().clamp_min(1e-9)
    informations = point.informations.diagonal(dim1=1, dim2=2) + 1e-300
    tails = point.dispersions.clamp_max(HEAVIEST)
    dispersions = informations.sum(0) / (1 / tails @ informations)
    parts = structure.timed * structure.trend + len(structure.forcing) + len(structure.angles)
    parts += len(structure.hidden)
    parts += len(boundaries_of(model))
    changes = model.sde.latent.regimes - 1 if isinstance(model.sde.latent.chain, Changes) else 0
    total = float(shares @ dispersions) + PART * (parts + changes)
    total += individuals_penalty(model.individuals) * float(tails.max())
    # The time of a change is one choice among as many as there are rows.
    return total + changes * math.log(point.count)


def individuals_penalty(individuals: Individuals | None) -> float:
    """Each spread is a part. Its correlations and covariates are not chosen, and pay Akaike's 1."""
    if not individuals:
        return 0.0
    count = len(individuals.effects)
    return PART * count + count * (count - 1) / 2 + int(individuals.free.sum())


def linear_term(terms: Terms, state: str) -> int | None:
    """The place of the state's first power."""
    pattern = re.compile(rf"{re.escape(state)}( [-+] [\d.e+-]+)?")
    return next((k for k, term in enumerate(terms.library) if pattern.fullmatch(term)), None)


def _is_reversion(terms: Terms, information: Tensor, state: str) -> bool:
    """Whether the drift is a + b x, and holds the state among the data and away from zero. The two
    terms are then of use only together."""
    place = linear_term(terms, state)
    if terms.theta.nonzero()[:, 0].tolist() != [0, place]:
        return False
    mean = information[0, place] / information[0, 0]
    deviation = (information[place, place] / information[0, 0] - mean**2).sqrt()
    a, b = terms.theta[0], terms.theta[place]
    return bool(b < 0 and abs(a / b + mean) < deviation < abs(mean))


def _stand_ins(terms: Terms, information: Tensor, owner: str) -> list[bool]:
    """Whether each term holds another variable whose mean is over three deviations from zero. Any
    term would fit about as well with that as a factor, and so better one time in two."""
    likeness = (information[0].square() / (information[0, 0] * information.diagonal())).tolist()
    pairs = zip(terms.library, likeness, strict=True)
    names = {term for term, share in pairs if term in terms.variables and share > 0.9} - {owner}
    return [bool(names & set(formulas.NAME.findall(term))) for term in terms.library]


def _partners(terms: Terms) -> list[int]:
    """The smaller of each sine and cosine of the time, where the larger is chosen."""
    places, sizes = {term: k for k, term in enumerate(terms.library)}, terms.theta.abs().tolist()
    pairs = [
        (k, places[other])
        for term, k in places.items()
        if re.search(r"sin\(\d+\*pi\*\(?t\b", term)
        and (other := term.replace("sin(", "cos(")) in places
    ]
    return [min(pair, key=sizes.__getitem__) for pair in pairs if any(sizes[k] for k in pair)]


def _marginal(local: Quadratic, kept: Tensor, others: Tensor) -> Quadratic:
    """The quadratic in the kept parameters, with the others at their best."""
    # Through the Cholesky factor, since a plain Schur complement can lose its definiteness.
    order, count = torch.cat([others.nonzero(), kept.nonzero()])[:, 0], int(others.sum())
    curvature = local.curvature[order][:, order]
    factor = factorise(curvature + (1e-10 * curvature.diagonal() + 1e-200).diag())
    whitened = torch.linalg.solve_triangular(factor, local.gradient[order, None], upper=False)[:, 0]
    own = factor[count:, count:]
    return Quadratic(0.0, own @ whitened[count:], own @ own.T)
