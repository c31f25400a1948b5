"""What a family of functions must provide to be part of a fitted SDE."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

# Which derivatives in the states are wanted: (0,) is the value, (1, 2) the gradient and Hessian.
Orders = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Function(ABC):
    """A function of the points, with its parameters. Fitting makes changed copies.

    It does not depend on any last variables, such as the time, that its box lacks.
    """

    states: int  # derivatives are taken in the first so many variables
    box: Tensor  # (2, variables): mapped to [−1, 1], so that units do not matter
    scale: Tensor  # (outputs,): multiplies the outputs, for the same reason
    theta: Tensor
    settings: Tensor  # of the prior on theta; see `hyperprior_features`

    linear: ClassVar[bool] = False  # in theta
    symbolic: ClassVar[bool] = False  # as a formula, which holds beyond the box too
    gives_factor: ClassVar[bool] = False  # as the noise: a triangular L, not G = L Lᵀ itself

    @property
    def full(self) -> bool:
        """Whether it has little room left to grow."""
        return True

    @property
    def terms(self) -> int:
        """How many values an evaluation holds for each point."""
        return len(self.theta)

    def is_polynomial(self, degree: int) -> bool:
        """Whether it is known to be one in the states alone, of at most this degree."""
        return False

    @abstractmethod
    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        """The wanted derivatives at points (variables, ...), flattened and stacked: (J, ...).

        Only a function with one output has derivatives beyond order 0.
        """

    @abstractmethod
    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        """Σⱼₛ cotangent[i, r, j, s] ∂derivativeⱼ(points[:, i, s]) / ∂θ, as (i, r, parameters)."""

    @functools.cached_property
    def kin(self) -> tuple[Any, ...]:
        """Functions of one kind on one box can share their work."""
        return type(self), *self.box.flatten().tolist()

    @staticmethod
    def responses(functions: Sequence[Any], points: Tensor, weights: Tensor) -> list[Tensor]:
        """The `sensitivity` of the value of each of several that are kin."""
        return [function.sensitivity(points, (0,), weights) for function in functions]

    @staticmethod
    def together(requests: Sequence[tuple[Any, Orders]]) -> Callable[[Tensor], Sequence[Tensor]]:
        """A way to evaluate several that are kin at once."""
        return lambda points: [f.derivatives(points, orders) for f, orders in requests]

    @staticmethod
    def shifted(
        requests: Sequence[tuple[Any, Orders]], shifts: Sequence[Tensor]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """The same where each path adds its own shift, (parameters, paths), to θ. The paths are
        the points' last axis. It is right to first order, so exactly for a linear function."""

        def value(points: Tensor, function: Function, orders: Orders, shift: Tensor) -> Tensor:
            slopes = function.sensitivity(points.flatten(1)[..., None], orders, points.new_ones(1))
            slopes = slopes.permute(1, 2, 0).unflatten(2, (-1, shift.shape[1]))
            values = function.derivatives(points, orders)
            return values + (slopes * shift[:, None]).sum(1).view_as(values)

        pairs = list(zip(requests, shifts, strict=True))
        return lambda points: [value(points, *request, shift) for request, shift in pairs]

    def hyperprior_features(self) -> tuple[Tensor, Tensor]:
        """The matrix that maps `settings` to the log prior precisions, and the least settings.

        A symbolic function has no settings, and no prior.
        """
        return self.theta.new_zeros(len(self.theta), 0), self.settings

    def zeroed(self) -> Self:
        """A copy whose outputs are zero, until it is fitted or `randomised`."""
        return replace(self, theta=torch.zeros_like(self.theta))

    def randomised(self, generator: torch.Generator) -> Self:
        """A fresh starting point, with outputs of about `scale`, if the family has random ones."""
        return self

    def sensitivity(self, points: Tensor, orders: Orders, weights: Tensor) -> Tensor:
        """Σₛ weights[s] ∂derivativeⱼ(points[:, i, s]) / ∂θ, as (i, j, parameters)."""
        rows = sum(len(self.scale) * self.states**order for order in orders)
        cotangent = torch.eye(rows).to(weights)[..., None] * weights
        return self.pullback(points, orders, cotangent.expand(points.shape[1], -1, -1, -1))

    def imitating(self, points: Tensor, orders: Orders, values: Tensor) -> Self:
        """A copy whose derivatives are near the constants `values`, (J,), at points (variables, n).

        Of all such copies it aims at the one that the prior favours.
        """
        function, one = self, points.new_ones(1)
        precision = (self.hyperprior_features()[0] @ self.settings).exp()
        for _ in range(1 if self.linear else 4):
            rows = function.sensitivity(points[..., None], orders, one)
            miss = values - function.derivatives(points, orders).T
            # Each row in its own units: the size of its response to the parameters.
            unit = rows.square().sum(2).mean(0).sqrt()
            unit = unit.where(unit > 0, torch.inf)  # a row may have no parameters
            rows, miss = (rows / unit[:, None]).flatten(0, 1), (miss / unit).flatten()
            step = torch.linalg.solve(rows.T @ rows + torch.diag(1e-4 * precision), rows.T @ miss)
            function = replace(function, theta=function.theta + step)
        return function

    def enlarged(self, determined: Tensor) -> Self:
        """A copy with more terms where the data could use them; itself if there is no need."""
        return self

    def trimmed(self, determined: Tensor) -> Self:
        """A copy without the terms that the data have no use for."""
        return self

    def widened(self) -> Self:
        """A copy with all the terms that it may have, for features too fine for `enlarged`."""
        return self

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float64) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self,
            **{k: v.to(device, dtype) for k, v in values.items() if isinstance(v, Tensor)},  # type: ignore[arg-type]
        )

    @functools.cached_property
    def half_width(self) -> Tensor:
        return (self.box[1] - self.box[0]) / 2

    @functools.cached_property
    def _to_unit(self) -> tuple[Tensor, Tensor]:
        return (-self.box.mean(0) / self.half_width)[:, None], 1 / self.half_width[:, None]

    def normalise(self, points: Tensor) -> Tensor:
        """Flatten points to (variables, n), with the box mapped to [−1, 1]."""
        offset, factor = self._to_unit
        return torch.addcmul(offset, points[: len(offset)].flatten(1), factor)


class Family(Protocol):
    """What a file in conf/model builds."""

    def build(
        self, states: int, box: Tensor, scale: Tensor, generator: torch.Generator
    ) -> tuple[Function, ...]:
        """Functions that together have one output for each entry of `scale`."""
        ...

    def check(self, hamiltonian: bool) -> None:
        """Refuse a structure that the family cannot express."""
        ...
