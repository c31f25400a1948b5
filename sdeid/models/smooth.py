"""`model=smooth`: a penalised polynomial basis, linear in its parameters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.errors import require_count
from sdeid.models import chebyshev
from sdeid.models.function import Function, Orders
from sdeid.resources import CACHED_VALUES, chunks

FIRST_TERMS = 40
PURE_DEGREE = 4
MAX_DEGREE = 100  # of a widened series
IDLE = 0.1
DETERMINED = 0.3  # a term counts as used when the data fix this share of it


@dataclass(frozen=True, eq=False)
class Series(Function):
    """scale · Σ θ_α T_α(x), where each θ_α has a Gaussian prior of log precision

        s + (penalties for odd αⱼ and odd |α|) + Σⱼ (aⱼ αⱼ + bⱼ αⱼ² + cⱼ αⱼ⁴) + d |α|² + e k

    and k + 1 variables take part in α. This is a Gaussian process. The evidence finds any symmetry,
    the smoothness along each axis (a, b, c) and overall (d), and how far the variables interact
    (e). The set of terms grows while the data still determine those at its edge, and to at most
    `max_terms` in any dimension.
    """

    exponents: chebyshev.Exponents
    max_terms: int

    linear = True

    @functools.cached_property
    def _basis(self) -> chebyshev.Basis:
        return chebyshev.basis(self.exponents, self.theta.device)

    @property
    def full(self) -> bool:
        return len(self.exponents) >= 0.6 * self.max_terms

    @property
    def _signed(self) -> int:
        return self.box.shape[1] + 2

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        return SharedTerms([(self, orders)])(points)[0]

    @staticmethod
    def together(requests: Sequence[tuple[Series, Orders]]) -> SharedTerms:
        return SharedTerms(requests)

    @staticmethod
    def responses(functions: Sequence[Series], points: Tensor, weights: Tensor) -> list[Tensor]:
        basis, places = chebyshev.union(tuple(f.exponents for f in functions), points.device)
        parts = chunks(
            points.shape[1], 2 * CACHED_VALUES // basis.size // len(weights), points.device
        )
        pieces = (basis(functions[0].normalise(points[:, part])) for part in parts)
        terms = torch.cat([p.view(basis.size, -1, len(weights)) @ weights for p in pieces], dim=1)
        pairs = zip(functions, places, strict=True)
        return [(terms.index_select(0, place) * f.scale).T[:, None] for f, place in pairs]

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        _, groups, size = points.shape
        terms = self._differentiate(self._basis(self.normalise(points)), orders)
        terms = terms.view(-1, len(self.theta), groups, size).permute(2, 0, 3, 1).flatten(1, 2)
        return (cotangent * self.units(orders)[:, None]).flatten(2) @ terms

    def sensitivity(self, points: Tensor, orders: Orders, weights: Tensor) -> Tensor:
        terms = self._basis(self.normalise(points)).view(len(self.theta), -1, len(weights))
        terms = self._differentiate(terms @ weights, orders)
        return (terms * self.units(orders)[:, None, None]).permute(2, 0, 1)

    def hyperprior_features(self) -> tuple[Tensor, Tensor]:
        features = self._features(self.exponents).to(self.theta)
        floor = torch.zeros_like(self.settings)
        floor[: self._signed] = -math.inf
        return features, floor

    def randomised(self, generator: torch.Generator) -> Self:
        first = self.restarted()
        decay = torch.tensor([3.0 ** -max(0, sum(term) - 2) for term in first.exponents])
        theta = (torch.randn(len(decay), generator=generator) * decay / 3).to(self.theta)
        return replace(first, theta=theta)

    def restarted(self) -> Self:
        """With the terms and the prior that a fit begins with."""
        first = Smooth(self.max_terms).build(self.states, self.box, self.scale, torch.Generator())[
            0
        ]
        return replace(self, exponents=first.exponents, settings=first.settings, theta=first.theta)

    def constant(self) -> Self:
        return self.restarted()._with_terms({self.exponents[0]})

    def enlarged(self, determined: Tensor) -> Self:
        used = list(itertools.compress(self.exponents, (determined > DETERMINED).tolist()))
        if not used:
            return self
        # A new term needs a prior variance near that of the faintest term in use.
        limit = float((self._features(tuple(used)) @ self.settings.cpu()).max()) + 3

        needed = chebyshev.with_lower_terms(set(used))

        def wanted(stride: float) -> set[tuple[int, ...]]:
            near = tuple(_beyond(used, stride))
            likely = (self._features(near) @ self.settings.cpu() < limit).tolist()
            terms = set(itertools.compress(near, likely)) | set(near) & set(self.exponents)
            return self._most_likely(chebyshev.with_lower_terms(terms), needed)

        if wanted(stride=0) <= set(self.exponents):
            return self
        return self._with_terms(wanted(stride=0.25))

    def trimmed(self, determined: Tensor) -> Self:
        used = itertools.compress(self.exponents, (determined > IDLE).tolist())
        return self._with_terms(chebyshev.with_lower_terms({self.exponents[0], *used}))

    def widened(self) -> Self:
        variables = self.box.shape[1]
        degrees = [k for k in range(MAX_DEGREE) if math.comb(variables + k, k) <= self.max_terms]
        terms = {*chebyshev.up_to_degree(variables, degrees[-1]), *self.exponents}
        return replace(self._with_terms(terms), settings=torch.zeros_like(self.settings))

    def _with_terms(self, terms: set[tuple[int, ...]]) -> Self:
        exponents = chebyshev.in_order(terms)
        old = dict(zip(self.exponents, self.theta.tolist(), strict=True))
        theta = self.theta.new_tensor([old.get(term, 0.0) for term in exponents])
        return replace(self, exponents=exponents, theta=theta)

    def _features(self, exponents: chebyshev.Exponents) -> Tensor:
        return _features(exponents, (self.box.sum(0) == 0).cpu())

    def _most_likely(
        self, terms: set[tuple[int, ...]], needed: set[tuple[int, ...]]
    ) -> set[tuple[int, ...]]:
        """The needed terms, and others up to `max_terms`, by prior variance. That falls with
        degree, so none is orphaned."""
        if len(terms) <= self.max_terms:
            return terms
        ordered = chebyshev.in_order(terms)
        cost = self._features(ordered)[:, self._signed :] @ (
            self.settings[self._signed :].cpu() + 1e-6
        )
        others = (
            ordered[k] for k in cost.argsort(stable=True).tolist() if ordered[k] not in needed
        )
        return {*needed, *itertools.islice(others, max(0, self.max_terms - len(needed)))}

    def _differentiate(self, terms: Tensor, orders: Orders) -> Tensor:
        if orders == (0,):
            return terms[None]
        _, operator = self._basis.operator(self.states, orders, terms.dtype)
        return torch.sparse.mm(operator, terms).view(-1, *terms.shape)

    def units(self, orders: Orders) -> Tensor:
        """The chain rule's factor from normalised to true coordinates, for each derivative."""
        per_axis = 1 / self.half_width[: self.states]
        return torch.cat(
            [functools.reduce(torch.kron, [per_axis] * order, self.scale) for order in orders]
        )


class SharedTerms:
    """Evaluates several series on one box from a single table of all their terms."""

    def __init__(self, requests: Sequence[tuple[Series, Orders]]) -> None:
        first = requests[0][0]
        self._normalise = first.normalise
        sets = tuple(series.exponents for series, _ in requests)
        self._basis, places = chebyshev.union(sets, first.theta.device)
        blocks = []
        for (series, orders), place in zip(requests, places, strict=True):
            theta = series.theta.new_zeros(self._basis.size).index_copy(0, place, series.theta)
            if orders != (0,):
                operator, _ = self._basis.operator(series.states, orders, theta.dtype)
                theta = torch.sparse.mm(operator, theta[:, None])
            blocks.append(theta.view(-1, self._basis.size) * series.units(orders)[:, None])
        self._matrix, self._rows = torch.cat(blocks), [len(block) for block in blocks]

    def __call__(self, points: Tensor) -> tuple[Tensor, ...]:
        unit = self._normalise(points)
        if unit.is_cpu and unit.shape[1] * self._basis.size > 2 * CACHED_VALUES:
            pieces = unit.split(CACHED_VALUES // self._basis.size, dim=1)
            values = torch.cat([self._matrix @ self._basis(piece) for piece in pieces], dim=1)
        else:
            values = self._matrix @ self._basis(unit)
        return values.view(-1, *points.shape[1:]).split(self._rows)


def _features(exponents: chebyshev.Exponents, centred: Tensor) -> Tensor:
    """The first `variables + 2` columns are free in sign; the rest grow with the degree."""
    powers = torch.tensor(exponents, dtype=torch.float64)
    total = powers.sum(1, keepdim=True)
    partners = ((powers > 0).sum(1, keepdim=True) - 1).clamp_min(0)
    odd = powers % 2 * centred  # a symmetry can show only in a box centred on zero
    level, parity = [torch.ones_like(total)], [odd, odd.sum(1, keepdim=True) % 2]
    decay = [powers, powers**2 / 10, powers**4 / 1000, total**2 / 10, partners]
    return torch.cat(level + parity + decay, dim=1)


def _beyond(terms: list[tuple[int, ...]], stride: float) -> set[tuple[int, ...]]:
    """Look at least two degrees ahead: an even function has no odd terms to show the way."""
    return chebyshev.with_lower_terms(
        {
            (*term[:j], power + 2 + int(stride * power), *term[j + 1 :])
            for term in terms
            for j, power in enumerate(term)
        }
    )


@dataclass(frozen=True)
class Smooth:
    """Builds one `Series` an output, so that each has its own terms and smoothness."""

    max_terms: int = 300

    def __post_init__(self) -> None:
        require_count("model.max_terms", self.max_terms, least=10, most=3000)

    def build(
        self, states: int, box: Tensor, scale: Tensor, generator: torch.Generator
    ) -> tuple[Series, ...]:
        variables = box.shape[1]
        few = min(FIRST_TERMS, self.max_terms)
        degree = max((k for k in range(9) if math.comb(variables + k, k) <= few), default=0)
        # With many variables, products of two could mimic a missing x³ and use up the budget.
        pure = chebyshev.pure_powers(variables, PURE_DEGREE if degree < 3 else 0)
        exponents = tuple(dict.fromkeys(chebyshev.up_to_degree(variables, max(2, degree)) + pure))
        settings = box.new_zeros(4 * variables + 4)
        settings[0], settings[variables + 2 : 2 * variables + 2] = -2, 1
        theta = box.new_zeros(len(exponents))
        return tuple(
            Series(states, box, size[None], theta, settings, exponents, self.max_terms)
            for size in scale
        )

    def check(self, hamiltonian: bool) -> None:
        """A series can stand for any smooth field or Hamiltonian."""
