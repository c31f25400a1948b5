"""What the search chooses among: a fit with its best terms, and the ways to get another from it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from sdeid.data.tracks import Tracks
from sdeid.learners.transition import hidden
from sdeid.learners.transition.candidates import (
    Specification,
)
from sdeid.learners.transition.confinement import explodes
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.terms import refinements, settled
from sdeid.optim.selector import Selector, Trial
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import ModelError

EXPLOSION = 25.0  # the log of the prior odds against a model that explodes where the data did not
TRIAL_ROUNDS = 3


@dataclass(frozen=True)
class Choice:
    """A fit with its best terms, and what it was made from."""

    fit: Fit
    given: Specification
    trials: tuple[Trial, ...] = ()  # of its terms

    @functools.cached_property
    def explodes(self) -> bool:
        return explodes(self.fit)

    @property
    def criterion(self) -> float:
        return self.fit.criterion + (EXPLOSION if self.explodes else 0)

    @property
    def specification(self) -> Specification:
        observation, latent = self.fit.model.observation, self.fit.model.sde.latent
        return replace(self.given, observation=observation.without(ModelError), latent=latent)

    @classmethod
    def of(cls, fit: Fit, given: Specification, earlier: tuple[Trial, ...] = ()) -> Choice:
        selector = Selector(list(earlier))
        return cls(settled(fit, selector), given, tuple(selector.trials))

    def restarted(self, model: StateSpaceModel, rival: float = math.inf) -> Choice:
        """A mixture's passes are slow, so it is given up once it cannot reach the `rival`."""
        fit = self.fit.restarted(model)
        for _ in range(TRIAL_ROUNDS if model.mixing_parts and rival < math.inf else 0):
            before, fit = fit.criterion, fit.solved(1)
            if fit.criterion < rival:
                break
            other_terms = max((candidate.promise for candidate in refinements(fit)), default=0)
            if fit.criterion - max(before - fit.criterion, 2 * fit.remaining) - other_terms > rival:
                return Choice(fit, self.given)
        return Choice.of(fit.solved(), self.given, self.trials)

    def extended(self, given: Specification) -> Choice:
        """With more hidden states."""
        fit = hidden.extended(self.fit, given)
        lost = fit.point.loss > self.fit.point.loss and fit.stalled
        return Choice(fit, given) if lost else Choice.of(fit, given)

    def moved(self, tracks: Tracks) -> Choice:
        fit = self.fit.restarted(self.fit.model, tracks)
        return Choice.of(fit.solved(), self.given, self.trials)
