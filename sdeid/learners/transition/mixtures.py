"""Which of the parts that make a mixture are looked for, demanded or ruled out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sdeid.errors import SdeidError
from sdeid.learners.transition import change_times, tails
from sdeid.learners.transition.candidates import Proposal, Proposer, Specification
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import PART
from sdeid.learners.transition.regimes import hidden_chain, joined, without_chain
from sdeid.learners.transition.stated import AUTO
from sdeid.sde.chains import Populations, Switching, Volatility
from sdeid.sde.latent import Latent
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.outliers import Outliers

MOST_DEMANDED = 6  # regimes
FAST_VOLATILITY = 0.15  # its rate times the step


@dataclass(frozen=True)
class Mixtures:
    """None leaves a part to the data."""

    regimes: int | None
    volatility: bool | None
    jumps: bool | None
    outliers: bool | None

    @classmethod
    def of(cls, regimes: Any, *switches: Any) -> Mixtures:
        if regimes is True or regimes not in (*AUTO, *range(MOST_DEMANDED + 1)):
            raise SdeidError(
                f"regimes is {regimes}. Set it to auto, to a number up to {MOST_DEMANDED}, "
                "or to 0 for none."
            )
        count = None if regimes in AUTO else max(1, int(regimes))
        found = cls(count, *(None if value in AUTO else bool(value) for value in switches))
        if found.volatility and (count or 1) > 1:
            raise SdeidError("A model has regimes or a volatility, not both. Leave one out.")
        return found

    def proposers(self, in_time: bool) -> list[Proposer]:
        proposers: list[Proposer] = [
            self._chains_and_events,
            functools.partial(tails.without_events, jumps=self.jumps, outliers=self.outliers),
            self._events_first,
            self._without_twins,
            change_times.finer_changes,
        ]
        if in_time and self.regimes is None and not self.volatility:
            proposers.append(change_times.change)
        return proposers

    def demands(self) -> list[Proposer]:
        asked: list[tuple[Any, str, Proposer]] = [
            (
                self.volatility,
                "volatility",
                functools.partial(hidden_chain, regimes=1, volatility=True),
            ),
            ((self.regimes or 1) > 1, "regimes", self._regimes),
            (
                self.outliers,
                "outliers",
                functools.partial(tails.heavy_tails, jumps=False, outliers=True),
            ),
            (self.jumps, "jumps", functools.partial(tails.heavy_tails, jumps=True, outliers=False)),
        ]
        return [
            functools.partial(_demanded, key, propose) for wanted, key, propose in asked if wanted
        ]

    def _chains(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        return hidden_chain(fit, now, self.regimes, self.volatility)

    def _chains_and_events(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        """Rows that leap and come straight back are no chain's doing, but they distort its choice.
        So outliers go first, and are judged together with the chain that then shows."""
        chains = list(self._chains(fit, now))
        rival = max((chain.promise for chain in chains), default=0)
        for events in tails.heavy_tails(fit, now, self.jumps, self.outliers):
            if events.name == Outliers.name and rival >= events.promise > PART:
                events = events._replace(promise=rival + 1, then=self._chains)
            yield events
        yield from chains

    def _events_first(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        """A fast volatility imitates jumps among regimes so well that they cannot be added to it.
        So they take its place, and a chain is then looked for again."""
        chain = now.latent.chain
        if not isinstance(chain, Volatility) or self.volatility or len(fit.model.mixing_parts) > 1:
            return
        if chain.rate * fit.tracks.usual_step < FAST_VOLATILITY:
            return
        plain, rest = fit.restarted(without_chain(fit.model)), replace(now, latent=Latent())
        for own in tails.heavy_tails(plain, rest, self.jumps, self.outliers):
            start = functools.partial(_from_plain, own.start)
            name = f"{own.name} before a chain"
            promise = min(1, own.promise)
            yield own._replace(name=name, promise=promise, start=start, then=self._chains)

    def _without_twins(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        """A part that was found later can leave regimes with one equation, which are lumped."""
        chain, regimes = now.latent.chain, fit.model.sde.regimes
        if self.regimes or not isinstance(chain, Switching | Populations):
            return
        thetas = [tuple(regime.theta().tolist()) for regime in regimes]
        kept = [k for k, theta in enumerate(thetas) if theta not in thetas[:k]]
        if not 1 < len(kept) < len(regimes):
            return
        members = chain.shares().new_tensor([[own == thetas[k] for k in kept] for own in thetas])
        shares = chain.shares() @ members
        flows = members.T @ (chain.shares()[:, None] * chain.generator()) @ members
        is_fixed = isinstance(chain, Populations)
        lumped = Populations.of(shares) if is_fixed else Switching.of(flows / shares[:, None])

        def start(model: StateSpaceModel) -> StateSpaceModel:
            return replace(model, sde=joined([model.sde.regimes[k] for k in kept]))

        fewer = replace(now, latent=replace(now.latent, chain=lumped))
        yield Proposal(f"{len(kept)} distinct {chain.name}", PART, fewer, start)

    def _regimes(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        yield from hidden_chain(fit, now, self.regimes, False)
        if self.regimes == 2:
            yield from change_times.change(fit, now)


def _from_plain(start: Any, model: StateSpaceModel) -> StateSpaceModel:
    return start(without_chain(model))


def _demanded(key: str, propose: Proposer, fit: Fit, now: Specification) -> Iterator[Proposal]:
    if not (proposals := list(propose(fit, now))):
        raise SdeidError(
            f"These data cannot show {key}: a state has no noise, or often stays just as it was. "
            f"Leave out {key}."
        )
    return iter(proposals)
