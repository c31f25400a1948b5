"""A bound on the search's work. It counts operations and not seconds, so that a fit repeats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sdeid.errors import Diverged
from sdeid.sde.chains import Switching
from sdeid.sde.latent import Latent
from sdeid.statespace.discretisation import STEP_COUNTS
from sdeid.statespace.likelihood import Evaluation
from sdeid.statespace.observation import ObservationModel
from sdeid.statespace.outliers import Outliers

ALLOWANCE = 9e7  # about 25 seconds of one core
FOLLOW_UP = 2.0  # what later parts may cost, over all that led to the first, if that is more
TRIAL_PASSES = 12  # the fewest that a trial needs
RECURSION = 3.0  # what a row costs in overlapping windows, over what an exact one does
UPDATES = 2.0  # components of a mixture that cost as much as one integration step

Outcome = TypeVar("Outcome")


class _Exhausted(Exception):
    pass


@dataclass
class Effort:
    """No model is right for a real recording, so there is always another part that gains something,
    and each makes the passes dearer. The first part is fitted whatever it costs."""

    spent: float = 0.0
    limit: float = math.inf
    _in_trial: bool = False

    def count(self, point: Evaluation) -> None:
        model = point.model
        self.spent += pass_cost(point, model.sde.latent, model.observation)
        if self._in_trial and self.spent > self.limit:
            raise _Exhausted

    def begin_limit(self) -> None:
        self.limit = min(self.limit, max(ALLOWANCE, (1 + FOLLOW_UP) * self.spent))

    def renew(self) -> None:
        """For a search on more rows, which gets half of what the first one had."""
        self.limit = self.spent + self.limit / 2

    def affords(self, cost: float) -> bool:
        return self.spent + TRIAL_PASSES * cost < self.limit

    def trial(self, fit: Callable[[], Outcome]) -> Outcome:
        """The fit, which is given up if it reaches the limit."""
        outer, self._in_trial = self._in_trial, True
        try:
            if self.spent > self.limit:
                raise _Exhausted
            return fit()
        except _Exhausted:
            if outer:
                raise
            raise Diverged("The trial was given up.") from None
        finally:
            self._in_trial = outer


def pass_cost(point: Evaluation, latent: Latent, observation: ObservationModel) -> float:
    """Of a pass like this one with these parts. A row of one exact state costs about 4."""
    regimes, d = latent.regimes, point.model.sde.structure.dimension
    components = latent.chain.size if latent.chain else 1
    components += math.comb(regimes, 2) if isinstance(latent.chain, Switching) else 0
    components *= (3 if latent.jumps else 1) * (2 if observation.get(Outliers) else 1)
    recursive = observation.hides_state or d > len(point.variances)
    steps = regimes * STEP_COUNTS[point.discretisation.level] + (components - 1) / UPDATES
    return point.count * (d + 1) ** 2 * steps * (RECURSION if recursive else 1)
