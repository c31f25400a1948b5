"""What a likelihood fit finds beside the SDE."""

from dataclasses import dataclass, field

from torch import Tensor

from sdeid.learners.omitted import OmittedTerms
from sdeid.optim.selector import Trial
from sdeid.statespace.individuals import Spread
from sdeid.statespace.observation import ObservationModel
from sdeid.statespace.present import FilterSettings


@dataclass(frozen=True)
class Estimate:
    observation: ObservationModel = field(default_factory=ObservationModel)
    observation_errors: tuple[float, ...] = ()  # the standard errors of its parameters
    period_errors: tuple[float, ...] = ()  # of the forcing's periods; 0 for one that is fixed
    # Of all the state-space model's parameters, in their order.
    covariance: Tensor | None = field(default=None, compare=False, kw_only=True, repr=False)
    change_intervals: tuple[tuple[float, float], ...] = field(default=(), kw_only=True)
    order: int = 1
    converged: bool = True
    confined: bool = True  # whether simulated paths stay finite, as the data did
    rivals: tuple[tuple[int, str, str], ...] = ()  # a function, its term, and a near substitute
    criterion: float | None = None  # the penalised negative log-likelihood
    trials: tuple[Trial, ...] = ()  # of the model's parts and forms
    term_trials: tuple[Trial, ...] = ()  # of the chosen model's terms
    omitted: OmittedTerms | None = field(default=None, repr=False)
    filter: FilterSettings | None = field(default=None, repr=False)
    # If the tracks have constants of their own.
    spread: Spread | None = field(default=None, repr=False)
    groups_ignored: bool = False  # whether groups were given, and a mixture left no place for them
