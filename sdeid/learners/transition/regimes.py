"""The hidden chains that propose themselves: regimes, populations of tracks, and a volatility."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import FURTHER, PART
from sdeid.learners.transition.screening import Adjustment, Series, with_scaled_noise
from sdeid.models.fitted import FittedSDE
from sdeid.models.positive import PositiveModel
from sdeid.sde.boxes import volume_points
from sdeid.sde.chains import Chain, Changes, Populations, Switching, Volatility
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.markov import Forward, transitions
from sdeid.statespace.model import StateSpaceModel

MOST_REGIMES = 4  # that are looked for
TRACKS_A_POPULATION = 3
FIRST_SPAN = 16  # rows, over which the signs are averaged for the first labels
MOST_LEAVING = 0.4  # in a step; a chain that is faster cannot be told from jumps
ITERATIONS, SETTLED = 30, 0.002  # of Baum–Welch, and the share of the gain that one must add
DISTINCT = 3.0  # standard errors, beyond which regimes start with values of their own
UNTUNED = 1.05  # about what tuning adds to the gain of a volatility from its moments

Kind = type[Switching] | type[Populations]
Restart = Callable[[StateSpaceModel], StateSpaceModel]


class Start(NamedTuple):
    series: Series
    signs: Tensor  # (n,): what tells the regimes apart at first


class Screened(NamedTuple):
    gain: float  # less the penalty
    chain: Chain
    start: Start
    regimes: Adjustment


def hidden_chain(
    fit: Fit, now: Specification, regimes: int | None, volatility: bool | None
) -> Iterator[Proposal]:
    """Where the residuals' size or mean persists, each kind of chain is fitted to the residuals of
    the model without one. `regimes` and `volatility` may demand a kind, or rule it out."""
    chain, demanded = now.latent.chain, bool(regimes and regimes > 1) or volatility is True
    if not can_mix(fit) or (chain and (demanded or isinstance(chain, Changes))):
        return
    # Over several unrecorded states a chain's pass takes ten times as long as one without it.
    if not demanded and fit.model.sde.structure.dimension > len(fit.tracks.states) + 1:
        return
    series = Series.of(fit.innovations, fit.model.sde)
    sizes, drifts = series.persists(series.size_signs), series.persists(series.drift_signs)
    # A chain may have stood in for a part that was found after it.
    outdated = bool(chain) and len(fit.model.part_spans()) > 1
    # Two wells can hide two regimes so well that their residuals show nothing.
    wells = not chain and _has_barrier(fit)
    spread = bool(fit.model.individuals)  # which may stand in for populations
    if not (sizes or drifts or demanded or outdated or wells or spread):
        return
    model, had = replace(without_chain(fit.model), individuals=None), 0.0
    if chain or spread:
        innovations = Innovations.of(
            fit.likelihood.on(fit.innovations.tracks), model, fit.point.discretisation
        )
        series = Series.of(innovations, model.sde)
        had = float((innovations.loss - fit.innovations.loss).sum())
        # A screen's gain is over the best scale of those residuals.
        had -= series.weight * (
            float((series.values.square() - series.present).sum()) / 2 - series.loss
        )
        # The innovations know each track's own values, which the criterion has to pay for.
        had -= _penalty(chain, series) if chain else PART + _occam(fit)
        sizes, drifts = series.persists(series.size_signs), series.persists(series.drift_signs)
        if chain and outdated:
            rest = replace(now, latent=replace(now.latent, chain=None))
            yield Proposal(f"no {chain.name}", max(1, -had), rest, without_chain)
        if not (drifts or sizes) or (isinstance(chain, Volatility) and not (drifts or outdated)):
            return
    # Memory makes the residuals' size and mean persist too. It goes first if it explains more.
    least = -math.inf if demanded else series.memory_gain

    by_size = [series, *series.flattened(model.sde)] if sizes or demanded else []
    if volatility or (volatility is None and sizes and not demanded):
        gain, found, start = max((_volatility(series, own) for own in by_size), key=lambda v: v[0])
        if isinstance(chain, Volatility):
            # Jumps absorb some of what a chain explains, so one screen is set against the other.
            had = min(had, UNTUNED * gain * series.weight)
        elif gain > least:
            promise = UNTUNED * gain * series.weight - had
            yield Proposal(found.name, promise, _with(now, found), start)
    # Regimes multiply the terms, and do not settle over unrecorded states where one set did not.
    unrecorded = fit.model.sde.structure.dimension > len(fit.tracks.states)
    unsteady = unrecorded and not demanded and (isinstance(chain, Volatility) or not fit.converged)
    if volatility or regimes in (0, 1) or unsteady:
        return
    starts = [Start(own, own.size_signs[0]) for own in by_size]
    if drifts or demanded:
        starts.append(Start(series, _most_persistent(series)))
    if drifts or demanded or wells:
        starts += [Start(linear, linear.states[0]) for linear in series.linearised(model.sde)]
    most: dict[Kind, int] = {
        Switching: MOST_REGIMES,
        Populations: fit.fitter.tracks.starts // TRACKS_A_POPULATION,
    }
    for kind, limit in most.items():
        counts = [regimes] if regimes else list(range(2, min(limit, MOST_REGIMES) + 1))
        if not (counts and starts) or (kind is Populations and counts[0] > limit):
            continue
        best = _screened(kind, counts, series, starts)
        if _is_fleeting(best) and not demanded:
            continue
        if best.gain > least and (type(chain), now.latent.regimes) != (kind, best.chain.size):
            own = best.start.series
            start = functools.partial(_with_regimes, own, distinct(own, best.regimes))
            name, promise = f"{best.chain.size} {kind.name}", best.gain * series.weight - had
            yield Proposal(name, promise, _with(now, best.chain), start)


def _screened(kind: Kind, counts: list[int], plain: Series, starts: list[Start]) -> Screened:
    """The best start with the fewest regimes, and then more regimes for as long as they pay."""
    best = max((_baum_welch(kind, counts[0], plain, s) for s in starts), key=lambda s: s.gain)
    for count in counts[1:] if best.gain > 0 else ():
        more = _baum_welch(kind, count, plain, best.start)
        if more.gain <= best.gain or _is_fleeting(more):
            break
        best = more
    return best


def _is_fleeting(found: Screened) -> bool:
    """Whether a regime hardly outlasts a step, and so stands in for jumps or outliers."""
    return found.chain.pace * found.start.series.tracks.usual_step > 0.75 * MOST_LEAVING


def can_mix(fit: Fit) -> bool:
    """A mixture needs residuals that are noise, and that have a density."""
    still = (fit.tracks.changes() == 0).double().mean(1).max()
    return bool(fit.innovations.noisy().all() and (still < 1 / 3 or fit.model.observation.censors))


def without_chain(model: StateSpaceModel) -> StateSpaceModel:
    """With the mean of the regimes' parameters, or the mean of a volatility's G."""
    sde, chain = model.sde, model.sde.latent.chain
    if not chain:
        return model
    plain, shares = (
        replace(sde, latent=replace(sde.latent, chain=None), offsets=None),
        chain.shares(),
    )
    if sde.offsets is not None:
        return replace(
            model, sde=plain.with_theta(sde.theta() + shares[1:].to(sde.offsets) @ sde.offsets)
        )
    factor = float(shares @ (2 * chain.log_scales()).exp())
    if isinstance(plain, PositiveModel):
        return replace(model, sde=replace(plain, unit=factor * plain.unit))
    return replace(model, sde=plain.with_theta(factor * sde.theta("noise"), "noise"))


def with_chain_of(old: FittedSDE, new: FittedSDE) -> FittedSDE:
    """The inverse of `without_chain`, for an SDE of terms that was fitted anew without the chain.
    Each regime keeps its ratio to the mean noise, and its difference from the mean drift."""
    if not (chain := old.latent.chain):
        return new
    mean, latent = without_chain(StateSpaceModel(old)).sde, replace(new.latent, chain=chain)
    points = volume_points(old.box, 64).to(new.theta())
    rows, regimes = old.reported_rows[len(old.structure.unknown) :], []
    for regime in old.regimes:
        factors = (regime.kramers_moyal(points) / mean.kramers_moyal(points))[rows].nanmedian(1)
        offset = (regime.theta() - mean.theta())[None]
        offset[:, len(old.theta("drift")) :] = 0
        shift = new.with_latent_of(replace(mean, offsets=offset)).offsets
        assert shift is not None
        scaled = with_scaled_noise(new, factors.values[: len(new.structure.unknown)].abs())
        regimes.append(scaled.with_theta(scaled.theta() + shift[0]))
    return replace(joined(regimes) if len(regimes) > 1 else regimes[0], latent=latent)


def joined(regimes: list[FittedSDE]) -> FittedSDE:
    """One SDE from those of the regimes, which have the same functions."""
    first, *others = regimes
    return replace(first, offsets=torch.stack([other.theta() - first.theta() for other in others]))


def distinct(series: Series, regimes: Adjustment) -> Adjustment:
    """Without the differences that chance would give, so that those parameters start shared."""
    levels, slopes, factors, rows = regimes
    sizes = (
        series.mean(series.leverage.square()),
        series.mean((series.leverage * series.states) ** 2),
    )
    precisions = [rows * size.T / factors for size in sizes] + [rows / 2]
    values, scores = [levels, slopes, factors.log()], []
    for value, precision in zip(values, precisions, strict=True):
        mean = (value * precision).sum(0) / precision.sum(0)
        scores.append(((value - mean).square() * precision).sum(0).sqrt())
    keep = torch.stack(scores) >= torch.stack(scores).max().clamp_max(DISTINCT)
    if series.linear:
        return Adjustment(levels, slopes, factors.where(keep[2], 1), rows)
    return Adjustment(levels * keep[0], slopes * keep[1], factors.where(keep[2], 1), rows)


def _with(now: Specification, chain: Chain) -> Specification:
    return replace(now, latent=replace(now.latent, chain=chain))


def _with_regimes(series: Series, regimes: Adjustment, model: StateSpaceModel) -> StateSpaceModel:
    sde = without_chain(model).sde
    return replace(
        model, sde=joined([series.adjusted(sde, regimes, k) for k in range(len(regimes.rows))])
    )


def _with_volatility(series: Series, factors: Tensor, model: StateSpaceModel) -> StateSpaceModel:
    return replace(
        model, sde=with_scaled_noise(series.simplified(without_chain(model).sde), factors)
    )


def _penalty(chain: Chain, series: Series) -> float:
    """With one term for each further regime, and what its idle parameters gain by chance."""
    further = chain.size - 1 if chain.switches_regimes else 0
    each = math.log(series.count) / 2 + 3 * len(series.values) / 2
    return PART + FURTHER * (len(chain.parameters) - 1) + further * each


def _forward(chain: Chain, series: Series, log_densities: Tensor) -> Forward:
    moves = transitions(chain, series.tracks, slice(None))
    return Forward(chain.shares().to(moves), moves, log_densities[:, None])


def _occam(fit: Fit) -> float:
    """How much worse the marginal likelihood of individuals is than that of their best values."""
    share = float(fit.innovations.counted.sum()) / fit.point.count
    return max(0.0, share * fit.point.loss - float(fit.innovations.loss.sum()))


def _has_barrier(fit: Fit) -> bool:
    """Whether the flow of a lone state spreads the paths in some places, and not in most."""
    innovations = fit.innovations
    spreads = (innovations.earlier_score.abs() > innovations.score.abs()).double().mean(1)
    return fit.model.sde.structure.dimension == 1 and 0 < float(spreads[0]) < 0.5


def _most_persistent(series: Series) -> Tensor:
    signs = series.drift_signs
    terms = signs * series.running_sums(signs, FIRST_SPAN)
    return signs[(terms.sum(1) / terms.norm(dim=1)).nan_to_num(0).argmax()]


def _baum_welch(kind: Kind, count: int, plain: Series, start: Start) -> Screened:
    """From labels that cut the local mean of the start's signs into equal shares."""
    series, signs = start
    tracks, moments = series.tracks, series.moments()
    durations = tracks.times.diff(prepend=tracks.times[:1]).where(~tracks.first, 0)
    if kind is Populations:
        owners = tracks.first.cumsum(0) - 1
        means = signs.new_zeros(tracks.starts).scatter_reduce_(0, owners, signs, "mean")[owners]
    else:
        means = series.running_sums(signs[None], FIRST_SPAN)[0].roll(-FIRST_SPAN // 2)
    labels = means.argsort().argsort() * count // len(means)
    weights = torch.eye(count).to(signs)[labels]
    switches = torch.ones(count, count).to(signs) * len(means) / count**2 / (2 * FIRST_SPAN)
    gain = -math.inf
    for _ in range(ITERATIONS):
        regimes = series.adjustment(moments @ weights)
        if kind is Populations:
            chain: Chain = Populations.of(weights[tracks.first].sum(0) + 0.1)
        else:
            rates = (switches + 0.1) / (durations @ weights + tracks.usual_step)[:, None]
            chain = Switching.of(rates.clamp_max(MOST_LEAVING / tracks.usual_step).cpu())
        forward = _forward(chain, series, series.log_densities(regimes))
        last, gain = gain, plain.loss - float(forward.losses.sum())
        # A fit that is still far behind, and hardly gaining, is given up.
        if gain - last < max(0.1, SETTLED * gain, -gain / 5):
            break
        weights = forward.smoothed(forward.filtered[-1])[0]
        switches = (forward.backward * weights[:, None])[~tracks.first].sum(0)

    # The quietest regime comes first; or, if the noise is the same, the one with the lowest drift.
    kept = distinct(series, regimes)
    keys = (kept.factors.log().sum(1), kept.levels[:, 0], kept.slopes[:, 0])
    order = sorted(range(count), key=lambda k: [float(key[k]) for key in keys])
    if isinstance(chain, Switching):
        chain = Switching.of(chain.generator()[order][:, order])
    else:
        chain = Populations.of(chain.shares()[order])
    gain += series.bonus - _penalty(chain, series)
    return Screened(gain, chain, start, Adjustment(*(values[order] for values in regimes)))


def _volatility(plain: Series, series: Series) -> tuple[float, Volatility, Restart]:
    """From E|zₖ zₖ₊ₗ| / (E|z|)² = exp(σ² exp(−rate · l)), for h of deviation σ. It gives the gain
    less the penalty, the chain, and a start that leaves G at its median."""
    sizes, counted = series.values.abs().sum(0), series.present.amax(0)
    sizes = sizes / series.present.sum(0).clamp_min(1) / series.mean(series.values.abs()).mean()
    spans = [2**k for k in range(11)]
    sums = torch.stack([series.running_sums(torch.stack([sizes, counted]), k) for k in spans])
    products, pairs = (sums * torch.stack([sizes, counted])).sum(2).diff(dim=0).T
    logs = (products / pairs).nan_to_num(1).log().tolist()
    variance = max(*logs[:2], 0.01)
    fallen = next((k for k, value in enumerate(logs) if value < variance / math.e), len(logs))
    rate = 1 / (1.2 * spans[fallen] * series.tracks.usual_step)
    chain = Volatility(rate, math.sqrt(variance * math.exp(min(1, 2 / spans[fallen]))))
    factors = (
        series.mean(series.values.abs())[:, 0].square() * math.pi / 2 / math.exp(chain.deviation**2)
    )
    levels = (2 * chain.log_scales()).exp().to(factors)[:, None] * factors
    log_densities = series.log_densities(Adjustment(0 * levels, 0 * levels, levels, levels))
    loss = float(_forward(chain, series, log_densities).losses.sum())
    gain = plain.loss - loss + series.bonus - _penalty(chain, series)
    return gain, chain, functools.partial(_with_volatility, series, factors)
