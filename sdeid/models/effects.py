"""Random effects: what may differ between tracks, and the SDE given each track's deviations."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.models.fitted import Block, FittedSDE, Part
from sdeid.models.formula import Formula
from sdeid.models.function import Function
from sdeid.models.positive import PositiveModel
from sdeid.models.printing import labelled
from sdeid.models.terms import Terms
from sdeid.sde.matrices import clipped_cholesky, symmetric

DIFFERENCE = 1e-6  # of a deviation, in its unit


@dataclass(frozen=True)
class Effect:
    """A track's deviation u multiplies some parameters by exp u, or is added to a signed one.

    Without an equation it is a formula's constant. Without a term it is a factor on the equation.
    """

    equation: str = ""  # such as f[x]; f or G alone stands for all of their entries
    term: str = ""
    signed: bool = False

    @property
    def part(self) -> Part:
        return "noise" if self.equation.startswith("G") else "drift" if self.equation else "both"

    def covers(self, label: str) -> bool:
        return self.equation in (label, label.partition("[")[0])

    def places(self, sde: FittedSDE) -> Tensor:
        """Which of the SDE's parameters it acts on."""
        places: list[bool] = []
        for function, (label, *_) in labelled(sde):
            if isinstance(function, Formula):
                places += [not self.equation and c == self.term for c in function.constants]
            elif self.term and isinstance(function, Terms):
                places += [self.covers(label) and term == self.term for term in function.library]
            else:
                places += [self.covers(label) and not self.term] * len(function.theta)
        return torch.tensor(places, dtype=torch.bool, device=sde.theta().device)

    def suits(self, sde: FittedSDE) -> bool:
        if not self.equation:
            return bool(self.places(sde).any())
        own = [function for function, (label, *_) in labelled(sde) if self.covers(label)]
        if isinstance(sde, PositiveModel) and self.part == "noise":
            return self == Effect("G")
        fitting = all(isinstance(f, Terms) if self.term else f.linear for f in own)
        return bool(own) and fitting and not sde.structure.hamiltonian

    def anchor(self, sde: FittedSDE) -> int | None:
        """The place of the one constant that it changes; None if it is a factor on several."""
        used = self.places(sde) & ((sde.theta() != 0) | bool(self.term))
        places = used.nonzero()[:, 0].tolist()
        return places[0] if places and (self.term or len(places) == 1) else None

    def typical(self, sde: FittedSDE) -> float:
        """Its constant in the typical track."""
        place = self.anchor(sde)
        return float(not self.signed) if place is None else float(sde.theta()[place])

    def position(self, sde: FittedSDE) -> int | None:
        """The variable on whose axis its constant is a place, if any."""
        formulas = (f for f in sde.functions() if isinstance(f, Formula) and not self.equation)
        return next((j for formula in formulas for j in formula.axes_of(self.term)), None)

    def as_signed(self, sde: FittedSDE) -> Effect | None:
        """The signed effect on the same constant, if that is one constant of the drift."""
        place, single = self.anchor(sde), self._single(sde)
        in_drift = place is not None and place < len(sde.theta("drift"))
        return replace(single, signed=True) if single and in_drift else None

    def name(self, sde: FittedSDE) -> str:
        if not (single := self._single(sde)):
            return f"factor on {self.equation}"
        if single.term == "1" and single.part == "noise":
            return single.equation
        return f"{single.term} in {single.equation}" if single.equation else single.term

    def _single(self, sde: FittedSDE) -> Effect | None:
        """The same as an effect on one constant or term, if it acts on no other."""
        if self.term or self.anchor(sde) is None:
            return self if self.term else None
        terms = (
            Effect(label, term)
            for function, (label, *_) in labelled(sde)
            if self.covers(label) and isinstance(function, Terms)
            for term in function.pruned().library
        )
        return next(terms, None)


def with_their_terms(sde: FittedSDE, effects: tuple[Effect, ...]) -> FittedSDE:
    """With every term that an effect acts on, even if it is zero in the typical track."""
    functions = []
    for function, (label, *_) in labelled(sde):
        for effect in effects:
            if effect.term and effect.covers(label) and not effect.places(sde).any():
                assert isinstance(function, Terms)
                theta = torch.cat([function.theta, function.theta.new_zeros(1)])
                function = replace(function, library=(*function.library, effect.term), theta=theta)
        functions.append(function)
    return sde.with_functions(functions)


def own_parameters(
    sde: FittedSDE, effects: tuple[Effect, ...], theta: Tensor, deviations: Tensor
) -> Tensor:
    """(..., parameters), from the typical ones and from deviations, (..., effects)."""
    places = torch.stack([effect.places(sde) for effect in effects]).to(deviations)
    signed = deviations.new_tensor([effect.signed for effect in effects])[:, None]
    added, scaled = places * signed, places * (1 - signed)
    if isinstance(sde, PositiveModel) and Effect("G") in effects:
        # A factor on G is added to the constant in the logarithm of each variance.
        k, start = effects.index(Effect("G")), 0
        scaled[k] = 0
        for row, function in enumerate(sde.functions()):
            if row in sde.reported_rows[len(sde.structure.unknown) :]:
                added[k, start] = 1 / float(function.scale)
            start += len(function.theta)
    return (theta + deviations @ added) * (deviations @ scaled).exp()


@dataclass(frozen=True, eq=False)
class ConditionalSDE(FittedSDE):
    """An SDE whose last inputs are a track's deviations, one for each effect.

    Whatever handles inputs, such as the filter and the simulator, so handles individuals.
    """

    source: FittedSDE
    effects: tuple[Effect, ...]

    linear_noise = False

    @classmethod
    def of(cls, sde: FittedSDE, effects: tuple[Effect, ...], reach: Tensor) -> Self:
        """The deviations lie within ±`reach`."""
        structure, at = sde.structure, sde.structure.dimension + len(sde.structure.inputs)
        names = (f"deviation {k}: {effect.name(sde)}" for k, effect in enumerate(effects, 1))
        structure = replace(structure, inputs=structure.inputs | dict.fromkeys(names, 0.0))
        sides = torch.stack([-reach, reach]).to(sde.box)
        box = torch.cat([sde.box[:, :at], sides, sde.box[:, at:]], dim=1)
        functions = sde.drift_functions, sde.noise_functions
        return cls(structure, box, *functions, sde, effects, posterior=sde.posterior)

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return self.source.default_method

    @functools.cached_property
    def typical(self) -> FittedSDE:
        return self.source.with_functions(list(self.functions()))

    def kramers_moyal_of_all(self, points: Tensor) -> Tensor:
        points, deviations = self.split(points)
        values = self._own(deviations).kramers_moyal_of_all(points)
        for k, rows, unit, size in self._terms:
            weight = deviations[k] if self.effects[k].signed else size * deviations[k].expm1()
            gradient = self.effects[k].equation == "U"
            shape = -unit.derivatives(points, (1,)) if gradient else unit.derivatives(points, (0,))
            values[rows] += weight * shape
        for k, rows in self._factors:
            values[rows] *= deviations[k].exp()
        return values

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        drift, noise = self.kramers_moyal_of_all(points).tensor_split([self.structure.dimension])
        drift = drift[self.structure.unknown]
        return {"drift": drift, "noise": noise, "both": torch.cat([drift, noise])}[part]

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if not (self._terms or self._factors):
            points, deviations = self.split(points)
            return self._own(deviations).coefficients(points)
        free = self.structure.unknown
        f, entries = self.kramers_moyal_of_all(points).tensor_split([self.structure.dimension])
        g = f.new_zeros(len(f), len(free), *f.shape[1:])
        g[free] = clipped_cholesky(symmetric(entries, len(free)))
        return f, g

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        points, deviations = self.split(points)
        blocks = self._own(deviations).jacobian(points, weights, part)
        factors = (deviations[..., 0].T @ self._scaled).exp()
        factors = factors[:, len(self.typical.theta("drift")) :] if part == "noise" else factors
        sizes = [values.shape[2] for _, values in blocks]
        pairs = zip(blocks, factors[:, : sum(sizes)].split(sizes, dim=1), strict=True)
        return [Block(rows, values * factor[:, None]) for (rows, values), factor in pairs]

    def effect_slopes(self, points: Tensor, skipped: int = 0, part: Part = "both") -> Tensor:
        """Of the Kramers–Moyal coefficients in each deviation: (effects, rows, ...)."""
        values, slopes = self.kramers_moyal(points, part), []
        for row in range(len(points))[self.deviation_rows][skipped:]:
            moved, step = points.clone(), DIFFERENCE * float(self.box[1, row])
            moved[row] += step
            slopes.append((self.kramers_moyal(moved, part) - values) / step)
        return torch.stack(slopes)

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        noise = self.typical.with_constant_noise(self.split(points)[0], covariance).noise_functions
        return self.with_functions(list(noise), "noise")

    @property
    def deviation_rows(self) -> slice:
        """Their place among the variables."""
        end = self.structure.dimension + len(self.structure.inputs)
        return slice(end - len(self.effects), end)

    def split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The typical SDE's points, and the deviations."""
        rows = self.deviation_rows
        return torch.cat([points[: rows.start], points[rows.stop :]]), points[rows]

    def _own(self, deviations: Tensor) -> FittedSDE:
        """With a value for each point in place of each constant of the formulas."""
        pairs = zip(self.effects, deviations, strict=True)
        constants = {effect.term: (effect.signed, u) for effect, u in pairs if not effect.equation}

        def own(function: Function) -> Function:
            if not isinstance(function, Formula):
                return function
            theta = function.theta.view(-1, *[1] * (deviations.ndim - 1))
            theta = theta.to(deviations).expand(-1, *deviations.shape[1:]).clone()
            for values, name in zip(theta, function.constants, strict=True):
                if name in constants:
                    signed, u = constants[name]
                    values.add_(u) if signed else values.mul_(u.exp())
            return replace(function, theta=theta)

        typical = self.typical
        return typical.with_functions([*map(own, typical.functions())]) if constants else typical

    @functools.cached_property
    def _scaled(self) -> Tensor:
        """(effects, parameters): 1 where a deviation multiplies a parameter."""
        places = [effect.places(self.typical) & (not effect.signed) for effect in self.effects]
        return torch.stack(places).to(self.typical.theta())

    @functools.cached_property
    def _terms(self) -> list[tuple[int, list[int], Terms, float]]:
        """For each effect on one term: its place, its rows, the term and its coefficient."""
        found, theta = [], self.typical.theta()
        for k, effect in enumerate(self.effects):
            for function, rows in self._covered(effect) if effect.term else ():
                assert isinstance(function, Terms)
                unit = replace(function, library=(effect.term,), theta=theta.new_ones(1))
                found.append((k, rows, unit, float(theta[effect.places(self.typical)].sum())))
        return found

    @functools.cached_property
    def _factors(self) -> list[tuple[int, list[int]]]:
        return [
            (k, [row for _, rows in self._covered(effect) for row in rows])
            for k, effect in enumerate(self.effects)
            if not effect.term
        ]

    def _covered(self, effect: Effect) -> Iterator[tuple[Function, list[int]]]:
        """The functions that an effect acts on, each with its rows of `kramers_moyal_of_all`."""
        d, free = self.structure.dimension, self.structure.unknown
        rows = [*free, *range(d, d + len(free) * (len(free) + 1) // 2)]
        for function, (label, *_) in labelled(self.typical):
            count = len(free) if label == "U" else len(function.scale)
            own, rows = rows[:count], rows[count:]
            if effect.covers(label):
                yield function, own


@dataclass(frozen=True, eq=False)
class ResponsiveSDE(ConditionalSDE):
    """The same with one more function in the drift and one in the noise. Their parameters stand
    for the deviations, so that a pass of the filter gives the scores of those too."""

    @classmethod
    def of(cls, sde: FittedSDE, effects: tuple[Effect, ...], reach: Tensor) -> Self:
        model, first = super().of(sde, effects, reach), sde.functions()[0]
        numbers = first.scale[:1], first.theta.new_zeros(len(effects)), first.settings[:0]
        extra = Terms(first.states, first.box, *numbers, (), ("1",) * len(effects))
        drift, noise = (*sde.drift_functions, extra), (*sde.noise_functions, extra)
        return replace(model, drift_functions=drift, noise_functions=noise, posterior=None)

    @functools.cached_property
    def typical(self) -> FittedSDE:
        return self.source.with_functions([*self.drift_functions[:-1], *self.noise_functions[:-1]])

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        blocks = super().jacobian(points, weights, part)
        own = (self.effect_slopes(points, part=part) @ weights).permute(2, 1, 0)
        d = 0 if part == "noise" else len(self.structure.unknown)
        if part != "noise":
            blocks.insert(len(self.drift_functions) - 1, Block(slice(0, d), own[:, :d]))
        return blocks if part == "drift" else [*blocks, Block(slice(d, own.shape[1]), own[:, d:])]
