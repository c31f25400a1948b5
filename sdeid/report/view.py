"""Where and over what time a model is set beside the true system."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Cloud:
    """Normally distributed starts, whose density is shown at later times."""

    mean: list[float]
    deviation: list[float]
    times: list[float]


@dataclass(frozen=True)
class View:
    region: Tensor  # (2, variables): where the Hamiltonians are scored
    start: Tensor  # (variables,): of the predicted path
    duration: float
    cloud: Cloud | None
    long_time: float | None = None  # the length of the long runs, if it is given; 0 for none
    period: float | None = None  # of the true system's forcing


@dataclass(frozen=True)
class Trace:
    """The course of a sampling loop."""

    rounds: list[dict[str, float]]
    starts: Tensor  # (variables, n), in the order picked
    candidates: Tensor
    cumulative: Tensor  # the residual at each candidate, summed over the rounds
