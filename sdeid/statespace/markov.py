"""The recursions of a hidden Markov chain, each as a parallel scan over the rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.sde.chains import Chain

# No path of the chain is less likely than this beside the likeliest, so no product underflows.
FLOOR = 1e-120

Maps = tuple[Tensor, ...]


def scan(
    start: Tensor,
    maps: Maps,
    compose: Callable[[Maps, Maps], Maps],
    apply: Callable[[Tensor, Maps], Tensor],
) -> Tensor:
    """The state after each of n maps, in O(n) work and O(log n) steps (Blelloch 1990)."""
    count = len(maps[0])
    states, before = start.new_empty(count, *start.shape), start[None]
    if count > 1:
        pairs = compose(tuple(m[: count - 1 : 2] for m in maps), tuple(m[1::2] for m in maps))
        states[1::2] = scan(start, pairs, compose, apply)
        before = torch.cat([before, states[1 : count - 1 : 2]])
    states[::2] = apply(before, tuple(m[::2] for m in maps))
    return states


def transitions(chain: Chain, tracks: Tracks, rows: slice) -> Tensor:
    """(rows, from, to). A track's first row forgets the track before it."""
    first, clock = tracks.first[rows], tracks.origin + tracks.times[rows]
    places = torch.arange(len(tracks.times), device=first.device)[rows]
    durations = (tracks.times[rows] - tracks.times[places - 1]).where(~first, 0)
    matrices = chain.transitions(durations, clock).contiguous()
    matrices[first] = chain.occupancy(clock[first])[:, None]
    return matrices


@dataclass(frozen=True)
class Forward:
    """The forward recursion αₖ ∝ αₖ₋₁ (Pₖ ∘ Eₖ). A row's density E may depend on the chain's state
    at both ends of its interval. It costs about 2 K³ a row, for K states."""

    start: Tensor  # (K,): the distribution before the first of these rows
    transitions: Tensor  # (n, K, K)
    log_densities: Tensor  # (n, K or 1, K)

    @functools.cached_property
    def _weighted(self) -> tuple[Tensor, Tensor]:
        """P ∘ E over the largest density, and the log of that."""
        largest = self.log_densities.amax((1, 2), keepdim=True)
        densities = (self.log_densities - largest).exp_().clamp_min_(FLOOR)
        return self.transitions * densities, largest.flatten()

    @functools.cached_property
    def filtered(self) -> Tensor:
        """(n, K): given the rows up to each."""

        def compose(earlier: Maps, later: Maps) -> Maps:
            both = earlier[0] @ later[0]
            return (both.div_(both.sum((1, 2), keepdim=True)).clamp_min_(FLOOR),)

        def apply(states: Tensor, maps: Maps) -> Tensor:
            states = (states[:, None] @ maps[0])[:, 0]
            return states.div_(states.sum(1, keepdim=True)).clamp_min_(FLOOR)

        return scan(self.start, self._weighted[:1], compose, apply)

    @functools.cached_property
    def earlier(self) -> Tensor:
        """(n, K, 1): the filtered distribution at the row before."""
        return torch.cat([self.start[None], self.filtered[:-1]])[..., None]

    @functools.cached_property
    def _joint(self) -> Tensor:
        return self.earlier * self._weighted[0]

    @property
    def losses(self) -> Tensor:
        """Each row's negative log density, given the rows before it."""
        return -self._joint.sum((1, 2)).log() - self._weighted[1]

    @functools.cached_property
    def backward(self) -> Tensor:
        """(n, before, now): the distribution of the state a row earlier, given the state now."""
        joint = self._joint + 1e-300
        return joint.div_(joint.sum(1, keepdim=True))

    def smoothed(self, last: Tensor) -> tuple[Tensor, Tensor]:
        """Given all the rows: (n, K), and the distribution before them. `last` is the last's."""
        earlier = scan(
            last,
            (self.backward.flip(0),),
            lambda first, second: (second[0] @ first[0],),
            lambda states, maps: (maps[0] @ states[..., None])[..., 0],
        ).flip(0)
        return torch.cat([earlier[1:], last[None]]), earlier[0]

    def scores(self, terms: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        """The score of each row given those before it, (n, parameters); and what to carry on.

        `terms`, (n, K, parameters), is the score of a row and its transition if the path were
        known, averaged under `backward`. By Fisher's identity, the score of the rows so far is the
        mean of A, where Aₖ = backwardₖᵀ Aₖ₋₁ + termsₖ (Cappé, Moulines and Rydén 2005, ch. 10).
        """
        sums = scan(
            carried,
            (self.backward.mT, terms),
            lambda a, b: (b[0] @ a[0], torch.baddbmm(b[1], b[0], a[1])),
            lambda states, maps: torch.baddbmm(maps[1], maps[0], states),
        )
        totals = (self.filtered[:, None] @ sums)[:, 0]
        return totals.diff(dim=0, prepend=torch.zeros_like(totals[:1])), sums[-1] - totals[-1]
