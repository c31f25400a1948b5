"""The state-space model: an SDE, and the observation model through which it was recorded."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.models.function import Function
from sdeid.models.terms import Terms
from sdeid.sde.latent import Latent
from sdeid.sde.parts import Part
from sdeid.statespace.individuals import Individuals
from sdeid.statespace.observation import ObservationModel
from sdeid.statespace.outliers import Outliers


@dataclass(frozen=True)
class StateSpaceModel:
    """dx = f dt + g dW, and y ~ observation(x). The recorded states come first."""

    sde: FittedSDE
    observation: ObservationModel = field(default_factory=ObservationModel)
    individuals: Individuals | None = None  # with them, the SDE is the typical track's

    def theta(self) -> Tensor:
        """The parameters of the drift, the noise, the observation model, the hidden chain and the
        jumps; and then the offsets of each regime after the first."""
        own, offsets = self.sde.theta(), self.sde.offsets
        parts = own.new_tensor([*self.observation.parameters, *self.sde.latent.parameters])
        return torch.cat([own, parts] if offsets is None else [own, parts, offsets.flatten()])

    def with_theta(self, theta: Tensor) -> StateSpaceModel:
        count, latent, span = self.spans()[-1][1].stop, self.sde.latent, self.offsets_span()
        values, observed = theta[count : span.start].tolist(), len(self.observation.parameters)
        sde = self.sde.with_theta(theta[:count])
        if latent:
            offsets = None if sde.offsets is None else theta[span].view(-1, count)
            sde = replace(sde, latent=latent.with_parameters(values[observed:]), offsets=offsets)
        return replace(
            self, sde=sde, observation=self.observation.with_parameters(values[:observed])
        )

    @property
    def mixing_parts(self) -> tuple[Part, ...]:
        """Those that make a row's distribution a mixture."""
        outliers = self.observation.get(Outliers)
        return (*self.sde.latent.parts, outliers) if outliers else self.sde.latent.parts

    def regimes(self) -> list[StateSpaceModel]:
        """Each alone, without the chain or the jumps."""
        return [replace(self, sde=replace(sde, latent=Latent())) for sde in self.sde.regimes]

    def part_spans(self) -> list[tuple[Part, slice]]:
        """Each part of the observation model and of the latent one, with its parameters' place."""
        parts = [*self.observation.parts, *self.sde.latent.parts]
        sizes = (len(part.parameters) for part in parts)
        edges = itertools.accumulate(sizes, initial=self.spans()[-1][1].stop)
        pairs = zip(parts, itertools.pairwise(edges), strict=True)
        return [(part, slice(*ends)) for part, ends in pairs]

    def offsets_span(self) -> slice:
        count = self.spans()[-1][1].stop
        first = count + len(self.observation.parameters) + len(self.sde.latent.parameters)
        return slice(first, first + count * (self.sde.latent.regimes - 1))

    def for_each_regime(self, values: Tensor) -> Tensor:
        """A copy of something that θ has one of each, in which an offset has its parameter's."""
        own = values[: self.spans()[-1][1].stop].repeat(self.sde.latent.regimes - 1)
        return torch.cat([values[: self.offsets_span().start], own])

    def bounds(self) -> Iterator[tuple[int, float, float]]:
        """The place of each part's parameter, and its limits in the next step."""
        for part, span in self.part_spans():
            for place, (low, high) in enumerate(part.bounds, span.start):
                yield place, low, high

    def with_functions(self, functions: list[Function]) -> StateSpaceModel:
        return replace(self, sde=self.sde.with_functions(functions))

    def spans(self) -> list[tuple[Function, slice]]:
        """Each of the SDE's functions, with the place of its parameters."""
        functions = self.sde.functions()
        edges = itertools.accumulate((len(function.theta) for function in functions), initial=0)
        pairs = zip(functions, itertools.pairwise(edges), strict=True)
        return [(function, slice(*ends)) for function, ends in pairs]

    def chosen(self) -> Tensor:
        """Which parameters are in the model: all but the terms that are only candidates."""
        theta = self.theta()
        chosen = torch.ones_like(theta, dtype=torch.bool)
        for function, span in self.spans():
            if isinstance(function, Terms):
                chosen[span] = theta[span] != 0
        chosen[self.offsets_span()] = theta[self.offsets_span()] != 0
        return chosen

    def kept(self) -> Tensor:
        """Which parameters `pruned` keeps: those that are chosen in any regime."""
        chosen, count = self.chosen(), self.spans()[-1][1].stop
        chosen[:count] |= (
            chosen[self.offsets_span()].view(self.sde.latent.regimes - 1, count).any(0)
        )
        return self.for_each_regime(chosen)

    def pruned(self) -> StateSpaceModel:
        """Without the terms that are only candidates."""
        kept = self.kept()
        return self.with_functions(
            [f.among(kept[span]) if isinstance(f, Terms) else f for f, span in self.spans()]
        )

    def directions(self, chosen: Tensor) -> Tensor:
        """The matrix of zeros and ones that maps the free parameters to θ. A constant that two
        formulas share is one free parameter, with two places in θ."""
        keys: list[Hashable] = list(range(len(chosen)))
        for function, span in self.spans():
            if isinstance(function, Formula):
                keys[span] = function.constants
        span, count = self.offsets_span(), self.spans()[-1][1].stop
        keys[span] = [(r, key) for r in range(1, self.sde.latent.regimes) for key in keys[:count]]
        rows = chosen.nonzero()[:, 0].tolist()
        columns = {key: k for k, key in enumerate(dict.fromkeys(keys[row] for row in rows))}
        directions = torch.zeros(len(chosen), len(columns), dtype=torch.float64)
        directions[rows, [columns[keys[row]] for row in rows]] = 1
        return directions.to(chosen.device)
