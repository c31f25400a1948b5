"""Hidden Markov chains that switch an SDE between regimes, or scale its noise."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from sdeid.sde.parts import Bounds, Part

LEVELS = 17  # of a volatility: half a deviation apart, out to four
STEP_GRID = 500  # to an e-fold: uneven steps that are closer share one matrix exponential
LEAST_SHARE = 1e-4
LEAST_RATE = 1e-4  # of the fastest one


@dataclass(frozen=True)
class Chain(Part, ABC):
    """A chain in continuous time. Its states are the regimes, unless a kind says otherwise."""

    switches_regimes: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return len(self.shares())

    @abstractmethod
    def shares(self) -> Tensor:
        """The distribution of its state at the start of a track."""

    def generator(self) -> Tensor:
        """The rates from each state to each other. A row sums to zero."""
        return torch.zeros(self.size, self.size, dtype=torch.float64)

    def log_scales(self) -> Tensor:
        """The h of each state, where the noise is g exp(h) dW."""
        return torch.zeros(self.size, dtype=torch.float64)

    @property
    def pace(self) -> float:
        """The rate that a simulation's step must resolve."""
        return float(-self.generator().diagonal().min())

    def occupancy(self, clock: Tensor) -> Tensor:
        """The distribution at these times, when nothing was observed: (..., states)."""
        return self.shares().to(clock).expand(*clock.shape, -1)

    def transitions(self, durations: Tensor, clock: Tensor) -> Tensor:
        """(n, from, to), over intervals that end at these times."""
        places, owners = (durations.log() * STEP_GRID).round().unique(return_inverse=True)
        steps = torch.zeros_like(places).scatter_reduce_(
            0, owners, durations, "mean", include_self=False
        )
        flows = torch.linalg.matrix_exp(steps[:, None, None] * self.generator().to(steps))
        return flows.clamp_min_(0)[owners]

    def moved(self, states: Tensor, h: float, clock: Tensor) -> Tensor:
        """The distribution, (..., states), a time h after it was in these states."""
        return _flow(self, h).to(clock)[states]


@functools.lru_cache(maxsize=64)
def _flow(chain: Chain, h: float) -> Tensor:
    return torch.linalg.matrix_exp(h * chain.generator())


@dataclass(frozen=True)
class Switching(Chain):
    """Each track moves between the regimes at random, and starts in the steady state."""

    rates: tuple[float, ...]  # from each regime to each other one, row by row

    name = "regimes"

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        return cls(tuple(matrix[~torch.eye(len(matrix), dtype=torch.bool)].tolist()))

    @property
    def size(self) -> int:
        return math.isqrt(len(self.rates)) + 1

    @property
    def parameters(self) -> list[float]:
        return list(self.rates)

    @property
    def bounds(self) -> Bounds:
        least = LEAST_RATE * max(self.rates)
        return [(max(rate / 10, min(rate, least)), math.inf) for rate in self.rates]

    @property
    def units(self) -> list[float]:
        return (-self.generator().diagonal()).repeat_interleave(self.size - 1).tolist()

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, rates=tuple(values))

    def generator(self) -> Tensor:
        matrix = super().generator()
        matrix[~torch.eye(self.size, dtype=torch.bool)] = matrix.new_tensor(self.rates)
        return matrix - matrix.sum(1).diag()

    def shares(self) -> Tensor:
        """The π with π Q = 0 and Σ π = 1."""
        matrix = self.generator().T / self.pace + 1
        return torch.linalg.solve(matrix, torch.ones_like(matrix[0])).clamp_min(0)


@dataclass(frozen=True)
class Populations(Chain):
    """Each track keeps one regime throughout."""

    odds: tuple[float, ...]  # of each regime after the first, against the first

    name = "populations"

    @classmethod
    def of(cls, shares: Tensor) -> Self:
        return cls(tuple((shares[1:] / shares[0]).tolist()))

    @property
    def parameters(self) -> list[float]:
        return list(self.odds)

    @property
    def bounds(self) -> Bounds:
        return [(LEAST_SHARE, 1 / LEAST_SHARE)] * len(self.odds)

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, odds=tuple(values))

    def shares(self) -> Tensor:
        weights = torch.tensor([1.0, *self.odds], dtype=torch.float64)
        return weights / weights.sum()


@dataclass(frozen=True)
class Changes(Chain):
    """All tracks pass to the next regime at each of these times. The SDE is timed."""

    times: tuple[float, ...]

    name = "changes"

    def shares(self) -> Tensor:
        return torch.eye(len(self.times) + 1, dtype=torch.float64)[0]

    def occupancy(self, clock: Tensor) -> Tensor:
        regimes = torch.bucketize(clock.contiguous(), clock.new_tensor(self.times))
        return torch.eye(self.size).to(clock)[regimes]

    def transitions(self, durations: Tensor, clock: Tensor) -> Tensor:
        return self.occupancy(clock)[:, None].expand(-1, self.size, -1)

    def moved(self, states: Tensor, h: float, clock: Tensor) -> Tensor:
        return self.occupancy(clock)


@dataclass(frozen=True)
class Volatility(Chain):
    """The noise is g exp(h) dW, where h is a hidden Ornstein–Uhlenbeck process of mean zero.

    No Gaussian filter can learn h, since it does not move the mean of a row. So it lives on a
    grid, as Ehrenfest's urn (Rouwenhorst 1995), which has exactly the process's variance and its
    autocorrelation exp(−rate t).
    """

    rate: float
    deviation: float  # of h

    name = "volatility"
    switches_regimes = False

    @property
    def parameters(self) -> list[float]:
        return [self.rate, self.deviation]

    @property
    def bounds(self) -> Bounds:
        return [(self.rate / 10, math.inf), (self.deviation / 10, math.inf)]

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, rate=values[0], deviation=values[1])

    @property
    def pace(self) -> float:
        return self.rate

    def shares(self) -> Tensor:
        ways = [math.comb(LEVELS - 1, k) for k in range(LEVELS)]
        return torch.tensor(ways, dtype=torch.float64) / sum(ways)

    def generator(self) -> Tensor:
        downward = torch.arange(1, LEVELS, dtype=torch.float64) * self.rate / 2
        matrix = downward.diag(-1) + downward.flip(0).diag(1)
        return matrix - matrix.sum(1).diag()

    def log_scales(self) -> Tensor:
        reach = self.deviation * math.sqrt(LEVELS - 1)
        return torch.linspace(-reach, reach, LEVELS, dtype=torch.float64)
