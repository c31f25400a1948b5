"""An SDE made of functions with parameters, as the learners see it."""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.models.function import Function, Orders
from sdeid.resources import CACHED_VALUES
from sdeid.sde.base import SDE
from sdeid.sde.latent import Latent
from sdeid.sde.structure import Structure

Part = Literal["drift", "noise", "both"]


class Block(NamedTuple):
    """The nonzero rows of a Jacobian in one function's parameters."""

    rows: slice
    values: Tensor  # (groups, rows, parameters)


class Slope(NamedTuple):
    """One row j of a Jacobian, in the parameters on which it depends."""

    columns: Tensor
    values: Tensor  # (groups, columns)

    def times(self, matrix: Tensor) -> Tensor:
        """jᵀM for each group, where M has a row for every parameter."""
        return self.values @ matrix[self.columns]

    def variance(self, covariance: Tensor) -> Tensor:
        """jᵀΣj for each group."""
        return (self.times(covariance[:, self.columns]) * self.values).sum(1).clamp_min(0)


@dataclass(frozen=True, eq=False)
class FittedSDE(SDE):
    """Learners match its Kramers–Moyal coefficients to data: the Itô drift f, then the lower
    triangle of G = g gᵀ, both for the states whose equations are not known."""

    structure: Structure
    box: Tensor = field(repr=False)
    drift_functions: tuple[Function, ...] = field(repr=False)
    noise_functions: tuple[Function, ...] = field(repr=False)
    # The covariance of `theta()`.
    posterior: Tensor | None = field(default=None, kw_only=True, repr=False)
    latent: Latent = field(default_factory=Latent, kw_only=True)
    # The functions are the first regime's. Each other regime adds its row to `theta()`.
    offsets: Tensor | None = field(default=None, kw_only=True, repr=False)
    # In a forecast, what each path adds to `theta()` in each regime: (parameters, paths).
    shifts: tuple[Tensor, ...] = field(default=(), kw_only=True, metadata={"saved": False})

    diagonal: ClassVar[bool] = False  # whether the noise functions give only the diagonal of G

    @abstractmethod
    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        """The rows of the coefficients that belong to `part`, (rows, ...)."""

    def kramers_moyal_of_all(self, points: Tensor) -> Tensor:
        """The same with f of every state, known or not."""
        return self.kramers_moyal(points)

    @abstractmethod
    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        """∂/∂θ of Σₛ weights[s] kramers_moyal(points[:, i, s]), for each of `functions(part)`."""

    @abstractmethod
    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        """A copy whose G is about `covariance`, (d, d), at points (variables, n)."""

    @property
    @abstractmethod
    def linear_noise(self) -> bool:
        """Whether G is linear in its parameters, so that its fit has no local minima."""

    def functions(self, part: Part = "both") -> tuple[Function, ...]:
        drift = self.drift_functions if part != "noise" else ()
        return drift + (self.noise_functions if part != "drift" else ())

    def with_functions(self, functions: list[Function], part: Part = "both") -> Self:
        split = len(self.drift_functions) if part != "noise" else 0
        new = replace(
            self,
            posterior=None,
            drift_functions=tuple(functions[:split]) if part != "noise" else self.drift_functions,
            noise_functions=tuple(functions[split:]) if part != "drift" else self.noise_functions,
        )
        return new if self.offsets is None else new.with_latent_of(self)

    def with_latent_of(self, other: FittedSDE) -> Self:
        """With the other's jumps and chain, and its offsets in the terms that both have."""
        offsets, theta = other.offsets, self.theta()
        if offsets is not None and (keys := self._keys()) != (others := other._keys()):
            places = {key: k for k, key in enumerate(others)}
            offsets = torch.nn.functional.pad(offsets, (0, 1))[:, [places.get(k, -1) for k in keys]]
        offsets = None if offsets is None else offsets.to(theta)
        return replace(self, latent=other.latent, offsets=offsets)

    def _keys(self) -> list[tuple[int, str]]:
        """What each parameter is, in a way that outlasts a change of the candidate terms."""
        keys, row = [], 0
        for function in self.functions():
            names = getattr(function, "library", None) or getattr(function, "constants", None)
            keys += [(row, name) for name in names or [""] * len(function.theta)]
            row += len(function.scale)
        return keys

    @functools.cached_property
    def regimes(self) -> tuple[FittedSDE, ...]:
        if self.offsets is None:
            return (self,)
        first = replace(self, latent=replace(self.latent, chain=None), offsets=None)
        every = first, *(first.with_theta(self.theta() + offset) for offset in self.offsets)
        return tuple(replace(sde, shifts=self.shifts[k : k + 1]) for k, sde in enumerate(every))

    def chunk_points(self, part: Part = "both") -> int:
        """How many points to evaluate at once, for the terms at all of them to stay in cache."""
        return CACHED_VALUES // max(function.terms for function in self.functions(part))

    def theta(self, part: Part = "both") -> Tensor:
        return torch.cat([function.theta for function in self.functions(part)])

    def with_theta(self, theta: Tensor, part: Part = "both") -> Self:
        old = self.functions(part)
        pieces = theta.split([len(function.theta) for function in old])
        new = [replace(function, theta=piece) for function, piece in zip(old, pieces, strict=True)]
        return self.with_functions(new, part)

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float64) -> Self:
        moved = self.with_functions([function.to(device, dtype) for function in self.functions()])
        return replace(moved, posterior=self.posterior)

    @property
    def reported_rows(self) -> list[int]:
        """The rows of the coefficients that hold f, and then those that hold the diagonal of G."""
        d = len(self.structure.unknown)
        return [*range(d), *(d + j * (j + 3) // 2 for j in range(d) if self.noise_functions)]

    def sensitivities(self, points: Tensor, weights: Tensor) -> list[Slope]:
        """The reported rows of the whole Jacobian."""
        blocks = self.jacobian(points, weights, "both")
        sizes = [values.shape[2] for _, values in blocks]
        columns = torch.arange(sum(sizes), device=points.device).split(sizes)
        slopes = []
        for row in self.reported_rows:
            parts = [
                (own, values[:, row - span.start])
                for own, (span, values) in zip(columns, blocks, strict=True)
                if span.start <= row < span.stop
            ]
            slopes.append(Slope(*(torch.cat(part, dim=-1) for part in zip(*parts, strict=True))))
        return slopes

    def deviations(self, points: Tensor) -> Tensor:
        """The posterior standard deviations of the reported rows at points (variables, n)."""
        if self.posterior is None:
            raise SdeidError("This model has no posterior. Fit it to the end with optimizer=lm.")
        pieces = []
        for some in points.cpu().split(1024, dim=1):
            slopes = self.sensitivities(some[..., None], some.new_ones(1))
            pieces.append(torch.stack([slope.variance(self.posterior) for slope in slopes]).sqrt())
        return torch.cat(pieces, dim=1).to(points)

    def uncertainty(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """Posterior standard deviations, (n, 2, d): of the drift, and of the diagonal of G. The
        model must have been fitted with `optimizer=lm`."""

        def by_state(points: Tensor) -> Tensor:
            free = self.structure.unknown
            values = self.deviations(points).unflatten(0, (-1, len(free)))
            result = points.new_zeros(2, self.structure.dimension, points.shape[1])
            result[: len(values), free] = values
            return result

        return self._at(x, u, by_state, t)

    def seen_by(self, kind: type[Function], points: Tensor) -> Tensor:
        """The points in the form that a kind of function takes."""
        return points

    def evaluate(self, points: Tensor, drift: Orders = (), noise: Orders = ()) -> list[Tensor]:
        """The given derivatives of each drift function, and then of each noise function."""
        key = drift, noise, points.device
        if key not in self._evaluators:
            here = self if self.functions()[0].theta.device == key[2] else self.to(key[2])
            orders = [drift] * len(here.drift_functions) + [noise] * len(here.noise_functions)
            every = list(zip(here.functions(), orders, strict=True))
            kins = [function.kin for function, wanted in every if wanted]

            def evaluator(kin: Any) -> Any:
                own = [
                    k
                    for k, (function, wanted) in enumerate(every)
                    if wanted and function.kin == kin
                ]
                if not self.shifts:
                    return kin[0].together([every[k] for k in own])
                shifts = self.shifts[0].split([len(function.theta) for function, _ in every])
                return kin[0].shifted([every[k] for k in own], [shifts[k] for k in own])

            self._evaluators[key] = kins, {kin: evaluator(kin) for kin in set(kins)}
        kins, evaluators = self._evaluators[key]
        ready = {kin: iter(of(self.seen_by(kin[0], points))) for kin, of in evaluators.items()}
        return [next(ready[kin]) for kin in kins]

    @functools.cached_property
    def _evaluators(self) -> dict[Any, Any]:
        return {}
