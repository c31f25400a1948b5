"""Times at which the process changes for good, in all its tracks at once."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import FURTHER, PART
from sdeid.learners.transition.regimes import MOST_REGIMES, can_mix, distinct, joined
from sdeid.learners.transition.screening import Adjustment, Series
from sdeid.sde.chains import Changes
from sdeid.sde.structure import TIME
from sdeid.statespace.model import StateSpaceModel

FEWEST_ROWS = 30  # on each side
MOST_CUTS = 4000


def change(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """The best cut of one regime in two, each with a level, a slope and a noise of its own."""
    chain, structure = now.latent.chain or Changes(()), now.structure
    if not isinstance(chain, Changes) or TIME in (*structure.states, *structure.inputs):
        return
    if chain.size == MOST_REGIMES or not can_mix(fit):
        return
    whole = Series.of(fit.innovations, fit.model.sde)
    clock, found = whole.tracks.origin + whole.tracks.times, []
    order, usual = clock.argsort(stable=True), math.log(fit.point.count) / 2
    for regime, ends in enumerate(itertools.pairwise([-math.inf, *chain.times, math.inf])):
        rows = order[(clock[order] > ends[0]) & (clock[order] <= ends[1])]
        sde = fit.model.sde.regimes[regime]
        for series in [
            whole,
            *whole.linearised(sde),
            *([] if chain.times else whole.flattened(sde)),
        ]:
            if cut := _best_cut(series, whole, rows, clock[rows]):
                found.append((cut[0] + series.bonus, regime, series, *cut[1:]))
    if not found:
        return
    gain, regime, series, time, sides = max(found, key=lambda entry: entry[0])
    if gain < whole.memory_gain:  # residuals with memory wander, and any cut would seem to gain
        return
    # Beside the time and one term, the idle parameters gain something by chance.
    promise = (gain - PART - 3 * usual - 3 * len(series.values) / 2) * whole.weight
    # A chain that switches only once fits as well, and its criterion is only a little higher.
    promise += 3 * FURTHER * (promise > 0)
    latent = replace(now.latent, chain=Changes(tuple(sorted((*chain.times, time)))))
    structure = replace(structure, timed=True, trend=structure.timed and structure.trend)
    start = functools.partial(_cut, regime, series, distinct(series, sides))
    specification = replace(now, structure=structure, latent=latent)
    yield Proposal(f"change {chain.size}", promise, specification, start)


def finer_changes(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """The likeliest time of each change, with the regimes as they are."""
    if not isinstance(chain := now.latent.chain, Changes):
        return
    profiles = _profiles(fit, chain)
    times = tuple(float(clock[gains.argmax()]) for clock, gains in profiles)
    promise = sum(float(gains.max()) for _, gains in profiles)
    if times == tuple(sorted(set(times))):
        latent = replace(now.latent, chain=Changes(times))
        yield Proposal("finer times of change", promise, replace(now, latent=latent))


def change_intervals(fit: Fit) -> tuple[tuple[float, float], ...]:
    """The central 95% of each time's posterior, under a flat prior."""
    if not isinstance(chain := fit.model.sde.latent.chain, Changes):
        return ()
    intervals = []
    for clock, gains in _profiles(fit, chain):
        low, high = torch.searchsorted(gains.softmax(0).cumsum(0), gains.new_tensor([0.025, 0.975]))
        step = fit.tracks.usual_step / 2
        intervals.append((float(clock[low]) - step, float(clock[high]) + step))
    return tuple(intervals)


def _profiles(fit: Fit, chain: Changes) -> list[tuple[Tensor, Tensor]]:
    """For each change: the times between its neighbours, and what a move to each would gain."""
    posterior = fit.likelihood.mixture(fit.model, fit.point.discretisation).posterior
    clock, owners = (fit.tracks.origin + fit.tracks.times).unique(return_inverse=True)
    edges, profiles = [-math.inf, *chain.times, math.inf], []
    for k, time in enumerate(chain.times):
        earlier, later = posterior.log_densities[k : k + 2]
        gains = torch.zeros_like(clock).index_add_(0, owners, earlier - later).cumsum(0)
        gains -= gains[(clock <= time).sum() - 1].clone()
        between = (clock > edges[k]) & (clock < min(edges[k + 2], clock[-1]))
        profiles.append((clock[between], gains[between]))
    return profiles


def _best_cut(
    series: Series, plain: Series, rows: Tensor, clock: Tensor
) -> tuple[float, float, Adjustment] | None:
    """Among these rows, which are in order of time: the gain, the time, and the two sides."""
    moments = series.moments()[..., rows]
    # The later sums are no difference of two others, since the terms may span many decades.
    sums, later = moments.cumsum(2), moments.flip(2).cumsum(2).flip(2)
    counts = sums[0].amin(0)
    allowed = (counts >= FEWEST_ROWS) & (counts <= counts[-1] - FEWEST_ROWS)
    cuts = (allowed[:-1] & (clock.diff() > 0)).nonzero()[:, 0]
    if not len(cuts):
        return None

    def losses(cuts: Tensor) -> Tensor:
        sides = (series.adjustment(s) for s in (sums[..., cuts], later[..., cuts + 1]))
        return sum((side.rows * side.factors.log()).sum(1) for side in sides) / 2  # type: ignore[return-value]

    stride = 1 + len(cuts) // MOST_CUTS
    near = int(losses(cuts[::stride]).argmin()) * stride
    cuts = cuts[max(0, near - stride) : near + stride + 1]
    loss, best = losses(cuts).min(0)
    before, total = sums[..., cuts[best]], sums[..., -1]
    before_any = total[0] @ (plain.values[:, rows].square().sum(1) / total[0]).log() / 2
    sides = series.adjustment(torch.stack([before, later[..., cuts[best] + 1]], dim=2))
    return float(before_any - loss), float(clock[cuts[best]]), sides


def _cut(regime: int, series: Series, sides: Adjustment, model: StateSpaceModel) -> StateSpaceModel:
    regimes = list(model.sde.regimes)
    regimes[regime : regime + 1] = [series.adjusted(regimes[regime], sides, k) for k in (0, 1)]
    return replace(model, sde=joined(regimes))
