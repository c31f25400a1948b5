"""The parts that give the residuals heavy tails: jumps of the state, and outlying measurements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import FURTHER, PART
from sdeid.learners.transition.regimes import can_mix, joined
from sdeid.learners.transition.screening import Series, with_scaled_noise
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.latent import Jumps
from sdeid.sde.matrices import diagonal
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import MeasurementNoise, VaryingNoise
from sdeid.statespace.outliers import Outliers

ITERATIONS = 25  # of expectation–maximisation
FAR = 3.0  # deviations, beyond which a row starts in the tail
MOST_SHARE = 0.3  # of the rows; events that are more common pass for a diffusion
CLOSURE_DOUBT = 2.0  # the factor within which the cumulants give a transition's own tails
SPELL, CLUSTERED = 50, 2.5  # rows, and the variance of their counts of leaps over Poisson's
USUAL_SIZE = 0.6745  # the median size of a standard normal variable


class Tail(NamedTuple):
    gain: float
    weights: Tensor  # (n,): the chance that each row is in it
    factors: Tensor  # (states,): the variances of the other rows


def heavy_tails(
    fit: Fit, now: Specification, jumps: bool | None, outliers: bool | None
) -> Iterator[Proposal]:
    """A jump stays, and the change after an outlier takes it back. True demands a part."""
    wants_jumps = jumps is not False and not now.latent.jumps
    wants_outliers = outliers is not False and not now.observation.get(Outliers)
    if not (wants_jumps or wants_outliers) or not can_mix(fit):
        return
    series = Series.of(fit.innovations, fit.model.sde, every_row=True)  # the events may be few
    cost = PART + FURTHER * 2 * len(series.values)
    if not (jumps or outliers or now.latent.jumps or _kurtosis_shows(series)):
        return
    tail = _tail(series)
    promise = tail.gain - cost - CLOSURE_DOUBT * series.count * _own_tails(fit)
    share = min(MOST_SHARE, max(float(tail.weights.sum()), 1) / series.count)
    moves = series.values * series.deviations
    weights = tail.weights * series.present
    weights /= weights.sum(1, keepdim=True) + 1e-300
    means, squares = (weights * moves).sum(1), (weights * moves.square()).sum(1)
    squares = squares.maximum(series.mean(moves.square())[:, 0])
    start = functools.partial(_with_lighter_noise, tail.factors.clamp_max(1))
    returns, variances, clustered = _returns(fit)
    if clustered and now.observation.get(VaryingNoise) and not (jumps or outliers):
        return

    if wants_outliers and (outliers or (returns and (promise > 0 or now.latent.jumps))):
        observation = now.observation.with_part(
            Outliers(max(returns, 1) / fit.point.count, tuple(variances.tolist()))
        )
        if (noise := observation.get(MeasurementNoise)) and noise.fitted:
            lower = [v * float(tail.factors.min().clamp_max(1)) for v in noise.parameters]
            observation = observation.with_part(noise.with_parameters(lower))
        # As jumps, each would be two events and not one.
        sizes = float((squares / series.mean(moves.square())[:, 0] / tail.factors).log().sum())
        spared = returns * (math.log(fit.point.count / max(returns, 1)) + sizes)
        gain = max(tail.gain, 0) - cost + spared
        # Outliers are independent. Errors that come in spells may follow the state, so that and
        # every other cause is tried first.
        specification = replace(now, observation=observation)
        yield Proposal(Outliers.name, min(gain, PART) if clustered else gain, specification, start)
    if wants_jumps:
        rate = share * series.count / float(fit.innovations.duration.sum())
        variances = (squares - means.square()).maximum(squares / 10)
        found = Jumps(rate, tuple(series.places), tuple(means.tolist()), tuple(variances.tolist()))
        yield Proposal(
            found.name, promise, replace(now, latent=replace(now.latent, jumps=found)), start
        )


def without_events(
    fit: Fit, now: Specification, jumps: bool | None, outliers: bool | None
) -> Iterator[Proposal]:
    """Wald's test of their rate, which a part that was found later may have left idle."""
    for part, span in fit.model.part_spans():
        if isinstance(part, Jumps) and not jumps:
            rest = replace(now, latent=replace(now.latent, jumps=None))
        elif isinstance(part, Outliers) and not outliers:
            rest = replace(now, observation=now.observation.without(Outliers))
        else:
            continue
        if len(fit.model.part_spans()) > 1:
            chosen = fit.point.model.chosen()
            variances = inverse(fit.point.quadratic.curvature[chosen][:, chosen]).diagonal()
            loss = part.parameters[0] ** 2 / float(variances[chosen[: span.start].sum()]) / 2
            cost = PART + FURTHER * (len(part.parameters) - 1)
            yield Proposal(f"no {part.name}", cost - loss, rest)


def _kurtosis_shows(series: Series) -> bool:
    """The score test, which spares plain data the mixture's fit."""
    squares = series.values.square()
    excess = series.mean(squares.square()) / series.mean(squares).square() - 3
    return bool((excess.clamp_min(0).square() * series.count / 48 > PART).any())


def _tail(series: Series) -> Tail:
    """A mixture of two normal distributions, fitted to the residuals."""
    values, present = series.values, series.present
    sizes = values.abs().where(present > 0, math.nan).nanmedian(1, keepdim=True).values / USUAL_SIZE
    distances = (values / sizes).abs().amax(0)
    weights, loss = (distances >= distances.max().clamp_max(FAR)).to(values), math.inf
    for _ in range(ITERATIONS):
        share = min(MOST_SHARE, float(weights @ present.amax(0)) / series.count) + 1e-12
        shares = torch.stack([1 - weights, weights])[:, None] * present
        shares /= shares.sum(2, keepdim=True) + 1e-300
        squares = (values - (shares * values).sum(2, keepdim=True)).square()
        variances = (shares * squares).sum(2, keepdim=True).cummax(0).values
        logs = ((1 - squares / variances - variances.log()) * present).sum(1) / 2
        logs += values.new_tensor([[1 - share], [share]]).log()
        last, loss = loss, -float(logs.logsumexp(0).sum())
        weights = logs.softmax(0)[1] * present.amax(0)
        if last - loss < max(0.1, 0.005 * (series.loss - loss)):
            break
    return Tail(series.loss - loss, weights, variances[0, :, 0])


def _own_tails(fit: Fit) -> float:
    """What a row could gain because the diffusion's own transitions are not normal: their
    divergence from it, γ₃² / 12 + γ₄² / 48, from the cumulants that the flow carries."""
    (points, durations, _), sde = fit.point.probes, fit.model.sde
    x, inputs = points.tensor_split([sde.structure.dimension])
    flow = replace(fit.point.discretisation, cumulant_closure=True)
    flow = replace(flow, step=min(flow.step, float(durations.max()) / 2))
    end = flow.propagator(sde).carry(x, x.new_zeros(len(x), *x.shape), inputs, durations)
    variances, (third, fourth) = diagonal(end.covariance), end.cumulants.split(len(x))
    divergences = third.square() / variances**3 / 12 + fourth.square() / variances**4 / 48
    return float(divergences.nan_to_num(0).clamp(0, 1).sum(0).mean())


def _returns(fit: Fit) -> tuple[int, Tensor, bool]:
    """How many more rows leap and come straight back than leap on, or 0 if chance could give that;
    the mean square of their leaps; and whether they come in spells."""
    changes = fit.tracks.changes() / fit.tracks.steps.clamp_min(fit.tracks.usual_step).sqrt()
    if fit.model.sde.structure.dimension > len(changes):  # a leap is then one from a smooth course
        around = pad(changes, (2, 2), value=math.nan).unfold(1, 5, 1)
        changes = changes - around[..., [0, 1, 3, 4]].nanquantile(0.5, dim=2)
    sizes = changes.abs().nanmedian(1, keepdim=True).values / USUAL_SIZE
    products = changes[:, 1:] * changes[:, :-1]
    far = changes[:, 1:].abs().minimum(changes[:, :-1].abs()) > FAR * sizes
    back, on = (far & (products < 0)).any(0), (far & (products > 0)).any(0)
    excess, both = int(back.sum() - on.sum()), int(back.sum() + on.sum())
    squares = (-products[:, back]).nanmean(1).nan_to_num(0).maximum(sizes[:, 0].square())
    counts = back[: len(back) // SPELL * SPELL].view(-1, SPELL).double().sum(1)
    clustered = len(counts) > 1 and bool(counts.var() > CLUSTERED * counts.mean())
    excess = excess if excess > math.sqrt(2 * FURTHER * both) else 0
    return excess, squares * fit.tracks.usual_step, clustered


def _with_lighter_noise(factors: Tensor, model: StateSpaceModel) -> StateSpaceModel:
    regimes = [with_scaled_noise(regime, factors) for regime in model.sde.regimes]
    return replace(model, sde=joined(regimes) if len(regimes) > 1 else regimes[0])
