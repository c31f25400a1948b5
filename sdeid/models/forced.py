"""A Hamiltonian system that is also damped or driven."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.models import chebyshev
from sdeid.models.fields import FieldModel
from sdeid.models.fitted import Block, FittedSDE, Part
from sdeid.models.hamiltonian import HamiltonianModel
from sdeid.models.smooth import Series
from sdeid.sde.boxes import place, unit_box, volume_points

GAUGE_DEGREE, GAUGE_TERMS, GAUGE_POINTS, GAUGE_TIMES = 24, 120, 512, 64


@dataclass(frozen=True, eq=False)
class ForcedModel(FittedSDE):
    """dp = (−∂H0/∂q + F) dt and dq = ∂H0/∂p dt, with the noise of a `HamiltonianModel`.

    The drift functions are H0 and then the forces F. Adding any V(q) to H0 and ∇V to F leaves the
    SDE as it is, so a fit leaves V to the prior. `energies` and `force_field` then take the V for
    which F averages to zero over time at p = 0. Formulas stay as they are written.
    """

    periodic: bool = False  # whether forces that are not symbolic see the points `on_circles`

    linear_noise = False

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        f, g = self._conservative.coefficients(points)
        return self._with_forces(f, points), g

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        f, g = self._conservative.stratonovich(points)
        return self._with_forces(f, points), g

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        values = self._conservative.kramers_moyal(points, part)
        return values if part == "noise" else self._with_forces(values, points)

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        blocks = self._conservative.jacobian(points, weights, part)
        if part != "noise":
            blocks[1:1] = self._forces.jacobian(points, weights, "drift")
        return blocks

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        noise = self._conservative.with_constant_noise(points, covariance).noise_functions
        return self.with_functions(list(noise), "noise")

    def energies(self, points: Tensor) -> Tensor:
        values = self._conservative.energies(points)
        return torch.cat([values[:1] + self._gauge_term(points, 0), values[1:]])

    def force_field(self, points: Tensor) -> Tensor:
        return self._forces.kramers_moyal(points, "drift") + self._gauge_term(points, 1)

    @functools.cached_property
    def _conservative(self) -> HamiltonianModel:
        energy = self.drift_functions[:1]
        return HamiltonianModel(self.structure, self.box, energy, self.noise_functions)

    @functools.cached_property
    def _forces(self) -> FieldModel:
        forces = self.drift_functions[1:]
        return FieldModel(self.structure.plain, self.box, forces, (), periodic=self.periodic)

    def _with_forces(self, values: Tensor, points: Tensor) -> Tensor:
        forces = self._forces.kramers_moyal(points, "drift")
        return torch.cat([values[: len(forces)] + forces, values[len(forces) :]])

    def _gauge_term(self, points: Tensor, order: int) -> Tensor | float:
        if all(function.symbolic for function in self.drift_functions[1:]):
            return 0.0
        rest = points[self.structure.dimension // 2 :]
        return self._gauge.to(points.device, points.dtype).derivatives(rest, (order,))

    @functools.cached_property
    def _gauge(self) -> Series:
        """V(q, u), whose gradient is the least-squares fit to −⟨F(0, q, u, t)⟩."""
        structure, half = self.structure, self.structure.dimension // 2
        box = self.box[:, half : structure.dimension + len(structure.inputs)]
        count = box.shape[1]
        # Chebyshev's density of points keeps the fit stable at the edges.
        unit = volume_points(unit_box(count), GAUGE_POINTS)
        points = place(box, torch.sin(math.pi / 2 * unit).square())
        degrees = range(1, GAUGE_DEGREE + 1)
        degree = max(k for k in degrees if math.comb(count + k, k) <= GAUGE_TERMS)
        terms = chebyshev.up_to_degree(count, degree)
        numbers = box.new_ones(1), box.new_zeros(len(terms)), box.new_zeros(0)
        series = Series(half, box, *numbers, terms, len(terms))
        width = series.half_width[:half]
        rows = series.sensitivity(points[..., None], (1,), box.new_ones(1)) * width[:, None]
        slopes = -self._mean_force_at_rest(points).T * width
        fit = torch.linalg.lstsq(rows.flatten(0, 1), slopes.reshape(-1, 1), driver="gelsd")
        return replace(series, theta=fit.solution[:, 0])

    def _mean_force_at_rest(self, places: Tensor) -> Tensor:
        """The mean over time is weighted by a Hann window. A plain mean of a forcing over a range
        that ends in mid-period would be far from its mean over all time."""
        structure, half = self.structure, self.structure.dimension // 2
        rest = places.new_zeros(half).clamp(*self.box[:, :half])
        points = torch.cat([rest[:, None].expand(-1, places.shape[1]), places])
        if not structure.timed:
            return self._forces.kramers_moyal(points, "drift")
        first, last = self.box[:, -1].tolist()
        span = last - first if structure.trend else 4 * max(structure.forcing, default=1.0)
        shares = (torch.arange(GAUGE_TIMES).to(points) + 0.5) / GAUGE_TIMES
        times = (first + span * shares).expand(1, points.shape[1], -1)
        points = torch.cat([points[..., None].expand(-1, -1, GAUGE_TIMES), times])
        window = torch.sin(math.pi * shares).square()
        return self._forces.kramers_moyal(points, "drift") @ (window / window.sum())
