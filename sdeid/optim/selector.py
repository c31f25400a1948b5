"""The selector: a search among candidate models for the lowest penalised likelihood."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from sdeid.errors import Diverged

MOST_ROUNDS = 25
TIE = 0.1  # of log-likelihood; the fit in hand wins a tie


class Scored(Protocol):
    @property
    def criterion(self) -> float:
        """The negative log-likelihood plus the model's penalty."""


Fit = TypeVar("Fit", bound=Scored)


@dataclass(frozen=True)
class Candidate(Generic[Fit]):
    """A change to a fit. It proposes itself when a cheap test says that it would pay."""

    name: str
    promise: float  # the fall of the criterion that the test predicts
    fit: Callable[[], Fit]


@dataclass(frozen=True)
class Trial:
    """A candidate that was fitted."""

    name: str
    promise: float
    gain: float | None  # the fall of the criterion; None if its fit diverged
    accepted: bool


@dataclass
class Selector:
    """Best-first search. A candidate replaces the fit in hand only if its criterion is lower.

    A round fits the candidates in the order of their promise, until one has delivered more than
    the next promises. One that does not beat the fit in hand is not tried again.
    """

    trials: list[Trial] = field(default_factory=list)
    _rejected: set[str] = field(default_factory=set)

    def select(self, fit: Fit, propose: Callable[[Fit], Iterable[Candidate[Fit]]]) -> Fit:
        for _ in range(MOST_ROUNDS):
            if (best := self._round(fit, propose(fit))) is fit:
                break
            fit = best
        return fit

    def _round(self, fit: Fit, candidates: Iterable[Candidate[Fit]]) -> Fit:
        best, most, winner, tried = fit, TIE, None, []
        for candidate in sorted(candidates, key=lambda candidate: -candidate.promise):
            if candidate.promise <= most:
                break
            if candidate.name in self._rejected:
                continue
            try:
                trial = candidate.fit()
                gain: float | None = fit.criterion - trial.criterion
            except Diverged:
                gain = None
            tried.append((candidate, gain))
            if gain is None or not gain > TIE:
                self._rejected.add(candidate.name)
            elif gain > most:
                best, most, winner = trial, gain, candidate
        self.trials += [Trial(c.name, c.promise, gain, c is winner) for c, gain in tried]
        return best
