"""A bound on the search's work. It counts operations and not seconds, so that a fit repeats."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sdeid.data.tracks import Tracks
from sdeid.sde.chains import Switching
from sdeid.sde.latent import Latent
from sdeid.statespace.discretisation import STEP_COUNTS
from sdeid.statespace.likelihood import Evaluation, Likelihood
from sdeid.statespace.observation import ObservationModel
from sdeid.statespace.outliers import Outliers

# The unit of work is one parameter's responses at one row, which take about 60 ns of one core.
ALLOWANCE = 1.8e8  # for a search on a small file
PLAIN_PASSES = 24  # what a search on a large one may cost, in passes of a plain model
USUAL_TERMS = 30  # in such a model, for each state
TRIAL_PASSES = 8  # the fewest that a trial needs
INTEGRATION = 2.5  # one step of it, for each of (d + 1)² values
EVALUATION = 0.1  # and for each state and each term that is in use
CALLS = 2000  # windows that cost as much as the calls of one step, however few they act on


@dataclass
class Effort:
    """No model is right for a real recording, so there is always another part that gains something,
    and each makes the passes dearer. Once the work is spent, no more are tried, and a fit goes on
    only for as long as it gains much."""

    left: float = 0.0
    overdraft: float = 0.0  # beyond which a fit ends whatever it gains

    def allow(self, tracks: Tracks, share: float = 1.0) -> None:
        """For a stage of the search, on these rows. What the last one left is kept."""
        d = len(tracks.states)
        plain = tracks.observations * (INTEGRATION * (d + 1) ** 2 + USUAL_TERMS * d)
        whole = max(ALLOWANCE, PLAIN_PASSES * plain)
        self.left, self.overdraft = max(self.left, share * whole), whole / 3

    @property
    def exhausted(self) -> bool:
        return self.left < 0

    @property
    def overdrawn(self) -> bool:
        return self.left < -self.overdraft

    def count(self, likelihood: Likelihood, point: Evaluation) -> None:
        self.left -= pass_cost(likelihood, point, point.model.sde.latent, point.model.observation)

    def affords(self, cost: float) -> bool:
        return TRIAL_PASSES * cost < self.left


def pass_cost(
    likelihood: Likelihood, point: Evaluation, latent: Latent, observation: ObservationModel
) -> float:
    """Of a pass like this one with these parts."""
    components = latent.chain.size if latent.chain else 1
    components += math.comb(latent.regimes, 2) if isinstance(latent.chain, Switching) else 0
    components *= (3 if latent.jumps else 1) * (2 if observation.get(Outliers) else 1)
    flow, windows = point.discretisation, likelihood.windows
    steps = latent.regimes * STEP_COUNTS[flow.level] * (1.5 if flow.cumulant_closure else 1)
    steps += (components - 1) / 3
    length = int((windows.end - windows.begin).max()) - 1
    d, chosen = point.model.sde.structure.dimension, point.model.chosen()
    integration = (len(windows) + CALLS) * INTEGRATION * (d + 1) ** 2
    integration += len(windows) * EVALUATION * d * int(chosen.sum())
    return length * (steps * integration + len(windows) * len(chosen) * (4 + components) / 5)
