"""What drives an SDE beside its Wiener noise: jumps, and a hidden Markov chain."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.sde.chains import Chain
from sdeid.sde.parts import Bounds, Part

LEAST_SPREAD = 1e-3  # of the jumps' sizes, over their mean


@dataclass(frozen=True)
class Jumps(Part):
    """At the times of a Poisson process, some states jump by independent normal amounts.

    The drift f is that between the jumps, and does not make up for their mean.
    """

    rate: float
    states: tuple[int, ...]
    means: tuple[float, ...]
    variances: tuple[float, ...]

    name = "jumps"

    @property
    def parameters(self) -> list[float]:
        return [self.rate, *self.means, *self.variances]

    @property
    def bounds(self) -> Bounds:
        sizes = zip(self.means, self.variances, strict=True)
        positive = [(max(v / 10, min(v, (LEAST_SPREAD * m) ** 2)), math.inf) for m, v in sizes]
        free = [(-math.inf, math.inf)]
        return [(self.rate / 10, math.inf), *free * len(self.means), *positive]

    @property
    def units(self) -> list[float]:
        squares = [m * m + v for m, v in zip(self.means, self.variances, strict=True)]
        return [self.rate, *map(math.sqrt, squares), *squares]

    def with_parameters(self, values: list[float]) -> Self:
        rate, *sizes = values
        count = len(self.states)
        variances = tuple(max(0.0, variance) for variance in sizes[count:])
        return replace(self, rate=rate, means=tuple(sizes[:count]), variances=variances)

    def add_to(self, x: Tensor, h: float, generator: torch.Generator) -> Tensor:
        """The states, (d, ...), after the jumps of a time h."""
        counts = torch.poisson(torch.full_like(x[0], self.rate * h), generator)
        x = x.clone()
        for j, mean, variance in zip(self.states, self.means, self.variances, strict=True):
            normal = torch.empty_like(counts).normal_(generator=generator)
            x[j] += counts * mean + (counts * variance).sqrt() * normal
        return x


@dataclass(frozen=True)
class Latent:
    """It is false if it has neither part."""

    chain: Chain | None = None
    jumps: Jumps | None = None

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in (self.chain, self.jumps) if part)

    @property
    def regimes(self) -> int:
        return self.chain.size if self.chain and self.chain.switches_regimes else 1

    @property
    def parameters(self) -> list[float]:
        return [value for part in self.parts for value in part.parameters]

    def with_parameters(self, values: list[float]) -> Latent:
        count = len(self.chain.parameters) if self.chain else 0
        return Latent(
            self.chain and self.chain.with_parameters(values[:count]),
            self.jumps and self.jumps.with_parameters(values[count:]),
        )


def drawn(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index from each distribution along the last axis."""
    chances = torch.empty_like(probabilities[..., :1]).uniform_(generator=generator)
    return (probabilities.cumsum(-1)[..., :-1] < chances).sum(-1)
