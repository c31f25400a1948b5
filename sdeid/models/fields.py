"""An SDE whose drift and noise are fitted as plain fields."""

import functools
import math
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from sdeid.models.fitted import Block, FittedSDE, Part
from sdeid.models.function import Function
from sdeid.sde import formulas
from sdeid.sde.matrices import clipped_cholesky, lower_triangle, outer, symmetric
from sdeid.sde.program import Program
from sdeid.sde.structure import Structure


def on_circles(structure: Structure, points: Tensor) -> Tensor:
    """The points with each angle's cosine in its place and its sine at the end, and then the cosine
    and sine of each phase of the forcing. The time itself stays only if there is a trend."""
    rows = list(points[:-1] if structure.timed and not structure.trend else points)
    for name in structure.angles:
        j = structure.states.index(name)
        radians = points[j] * (2 * math.pi / structure.period(name))
        rows += [radians.sin()]
        rows[j] = radians.cos()
    for phase in structure.phases(points):
        rows += [phase.cos(), phase.sin()]
    return torch.stack(rows)


def box_on_circles(structure: Structure, box: Tensor) -> Tensor:
    """The box around what `on_circles` gives."""
    names = (
        structure.variables[:-1] if structure.timed and not structure.trend else structure.variables
    )
    circle = box.new_tensor([-1.0, 1.0])
    sides = [circle if name in structure.angles else box[:, j] for j, name in enumerate(names)]
    return torch.stack(sides + [circle] * (len(structure.angles) + 2 * len(structure.forcing)), 1)


@dataclass(frozen=True, eq=False)
class FieldModel(FittedSDE):
    """The Itô drift, and G for the states whose equations are not known.

    A linear family gives G's entries, which keeps the whole fit linear, and so does a formula or a
    user's module; G is made positive semi-definite when it is used. A network gives a triangular L
    with G = L Lᵀ. If the structure is a gradient's, the one drift function is U.
    """

    positive: bool = False  # pass L's diagonal through a softplus; for Adam only
    periodic: bool = False  # whether a function that is not symbolic sees the points `on_circles`
    # Whether such a function keeps, beyond the box, the value that it has at the edge.
    held: bool = field(default=False, kw_only=True, metadata={"saved": False})

    default_method = "split"

    @property
    def linear_noise(self) -> bool:
        return all(function.linear or function.symbolic for function in self.noise_functions)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        d = len(self.structure.unknown)
        values = self._values(points, "both")
        f, entries = values[:d], values[d:]
        if not self.noise_functions:
            g = f.new_zeros(d, 0, *f.shape[1:])
        elif not self._by_factor:
            g = clipped_cholesky(symmetric(self.linked(entries, "noise"), d))
        else:
            g = self._triangular(entries)
        if not self.structure.known:
            return f, g
        silent = g.new_zeros(len(self.structure.known), *g.shape[1:])
        return self._with_known(f, points), torch.cat([g, silent])[self._order]

    def ito_drift(self, points: Tensor) -> Tensor:
        return self._with_known(self.kramers_moyal(points, "drift"), points)

    def potential_field(self, points: Tensor) -> Tensor:
        if not self.structure.gradient:
            return super().potential_field(points)
        return self.evaluate(points, drift=(0,))[0][0]

    def kramers_moyal_of_all(self, points: Tensor) -> Tensor:
        return self._with_known(self.kramers_moyal(points), points)

    def linked(self, values: Tensor, part: Part) -> Tensor:
        """The Kramers–Moyal coefficients from the functions' values, unless a network gives G."""
        return values

    def seen_by(self, kind: type[Function], points: Tensor) -> Tensor:
        if kind.symbolic:
            return points
        if self.held:
            points = points.clamp(*self._held_box.to(points).view(2, -1, *[1] * (points.ndim - 1)))
        return on_circles(self.structure, points) if self.periodic else points

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        if not self._by_factor or part == "drift":
            return self.linked(self._values(points, part), part)
        covariance = lower_triangle(outer(self._factor(points)))
        if part == "noise":
            return covariance
        return torch.cat([self.kramers_moyal(points, "drift"), covariance])

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        blocks, row, functions = [], 0, self.functions(part)
        if self.structure.gradient and part != "noise":
            row, slopes = self.structure.dimension, functions[0].sensitivity(points, (1,), weights)
            blocks, functions = [Block(slice(0, row), -slopes)], functions[1:]
        direct = [f for f in functions if not self._by_factor or f in self.drift_functions]
        ready = {}
        for kin in {function.kin for function in direct}:
            kind, members = kin[0], [function for function in direct if function.kin == kin]
            ready[kin] = iter(kind.responses(members, self.seen_by(kind, points), weights))
        for function in functions:
            if function in direct:
                values = next(ready[function.kin])
            else:  # δG = δL Lᵀ + L δLᵀ
                factor = self._factor(points)
                units = self._triangular(torch.eye(len(function.scale)).to(factor))
                half = torch.einsum("acj,bcis->abjis", units, factor)
                cotangent = lower_triangle(half + half.transpose(0, 1)) * weights
                seen = self.seen_by(type(function), points)
                values = function.pullback(seen, (0,), cotangent.permute(2, 0, 1, 3))
            blocks.append(Block(slice(row, row + values.shape[1]), values))
            row += values.shape[1]
        return blocks

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        if self._by_factor:  # a column of zeros could never grow
            covariance = clipped_cholesky(covariance + 1e-2 * covariance.diagonal().diag())
        entries = lower_triangle(covariance).split([len(f.scale) for f in self.noise_functions])
        pairs = zip(self.noise_functions, entries, strict=True)
        functions = [f.imitating(self.seen_by(type(f), points), (0,), e) for f, e in pairs]
        return self.with_functions(functions, "noise")

    @property
    def _by_factor(self) -> bool:
        return any(function.gives_factor for function in self.noise_functions)

    def _values(self, points: Tensor, part: Part) -> Tensor:
        """The drift, and then what the noise functions give."""
        gradient = self.structure.gradient and part != "noise"
        drift = () if part == "noise" else (1,) if gradient else (0,)
        first, *others = self.evaluate(points, drift, () if part == "drift" else (0,))
        return torch.cat([-first if gradient else first, *others])

    def _with_known(self, values: Tensor, points: Tensor) -> Tensor:
        """With the known states' drifts in their places among the first rows."""
        if not self.structure.known:
            return values
        rows, d = values.unbind(), len(self.structure.unknown)
        drifts = [*rows[:d], *self._known(points.unbind()).unbind()]
        return torch.stack([*(drifts[k] for k in self._order), *rows[d:]])

    @functools.cached_property
    def _held_box(self) -> Tensor:
        """What wraps around is not held."""
        structure, box = self.structure, self.box.clone()
        free = [structure.states.index(name) for name in structure.angles]
        box[:, [*free, -1] if structure.forcing else free] = box.new_tensor(
            [[-math.inf], [math.inf]]
        )
        return box

    @functools.cached_property
    def _order(self) -> list[int]:
        """Where each state comes among the unknown ones followed by the known."""
        states = self.structure.states
        names = [states[i] for i in self.structure.unknown] + list(self.structure.known)
        return [names.index(name) for name in states]

    def _factor(self, points: Tensor) -> Tensor:
        return self._triangular(torch.cat(self.evaluate(points, noise=(0,))))

    def _triangular(self, entries: Tensor) -> Tensor:
        d = len(self.structure.unknown)
        mask = torch.ones(d, d, dtype=entries.dtype, device=entries.device).tril()
        mask = mask.view(d, d, *[1] * (entries.ndim - 1))
        factor = symmetric(entries, d) * mask
        if not self.positive:
            return factor
        unit = symmetric(self.noise_functions[0].scale.to(factor), d).view(mask.shape)
        diagonal = mask * mask.transpose(0, 1) > 0
        return torch.where(diagonal, unit * torch.nn.functional.softplus(factor / unit), factor)

    @functools.cached_property
    def _known(self) -> Program:
        names = {name: formulas.symbol(name) for name in self.structure.variables}
        drifts = [formulas.parse(text, names, name) for name, text in self.structure.known.items()]
        return Program(list(names.values()), drifts)
