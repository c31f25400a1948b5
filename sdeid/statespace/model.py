"""The state-space model: an SDE, and the observation model through which it was recorded."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.models.function import Function
from sdeid.models.terms import Terms
from sdeid.statespace.observation import ObservationModel


@dataclass(frozen=True)
class StateSpaceModel:
    """dx = f dt + g dW, and y ~ observation(x). The recorded states come first."""

    sde: FittedSDE
    observation: ObservationModel = field(default_factory=ObservationModel)

    def theta(self) -> Tensor:
        """The drift's parameters, the noise's, and then the observation model's."""
        own = self.sde.theta()
        return torch.cat([own, own.new_tensor(self.observation.parameters)])

    def with_theta(self, theta: Tensor) -> StateSpaceModel:
        count = self.spans()[-1][1].stop
        observation = self.observation.with_parameters(theta[count:].tolist())
        return StateSpaceModel(self.sde.with_theta(theta[:count]), observation)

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
        return chosen

    def pruned(self) -> StateSpaceModel:
        """Without the terms that are only candidates."""
        functions = self.sde.functions()
        return self.with_functions([f.pruned() if isinstance(f, Terms) else f for f in functions])

    def directions(self, chosen: Tensor) -> Tensor:
        """The matrix of zeros and ones that maps the free parameters to θ. A constant that two
        formulas share is one free parameter, with two places in θ."""
        keys: list[int | str] = list(range(len(chosen)))
        for function, span in self.spans():
            if isinstance(function, Formula):
                keys[span] = function.constants
        rows = chosen.nonzero()[:, 0].tolist()
        columns = {key: k for k, key in enumerate(dict.fromkeys(keys[row] for row in rows))}
        directions = torch.zeros(len(chosen), len(columns), dtype=torch.float64)
        directions[rows, [columns[keys[row]] for row in rows]] = 1
        return directions.to(chosen.device)
