"""How finely the filter follows the flow: just enough for the error to hide in sampling noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.models.terms import Terms
from sdeid.sde.matrices import clipped_cholesky, diagonal, inverse_lower, product
from sdeid.statespace.linearisation import Linearisation, is_linear
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.propagation import Carried, Propagator, entries_among

STEP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # in the longest interval
LONGEST_STEP = 0.7  # in the flow's usual time scale
TOLERANCE = 0.4  # the χ², summed over all the data, that the integration's error may add
FASTEST = 6.0  # time scales, after which a state's past has no measurable effect
# The moment closure is not trusted to resolve a conditional variance below this share of the
# state's own, so a direction without noise cannot outweigh all the others.
THINNEST_VARIANCE = 0.02


class Probes(NamedTuple):
    """A few of the data's intervals."""

    points: Tensor  # (variables, n): where they begin
    durations: Tensor
    precision: Tensor  # (recorded,): the deviation below which an innovation is rounding error


def weight_factor(covariance: Tensor, least: Tensor) -> Tensor:
    """The Cholesky factor by which innovations are whitened. No pivot is below `least`."""
    thinnest = (THINNEST_VARIANCE * diagonal(covariance)).clamp_min(0).sqrt()
    return clipped_cholesky(covariance, thinnest.maximum(least))


@dataclass(frozen=True)
class Discretisation:
    """The integration's settings, and the properties of the flow from which they follow."""

    step: float = math.inf
    level: int = 0  # in STEP_COUNTS
    cumulant_closure: bool = False
    tolerance: float = math.inf  # the χ² for which these were chosen
    horizon: float = 0.0  # the longest gap that the model can be followed across
    rate: float = 0.0  # the largest of the usual eigenvalues of A Δt
    rotation: float = 0.0  # the usual |A| Δt, with each state in units of its noise
    wide: bool = False  # whether a cloud is wide enough to feel the curvature of f and G
    closure_error: float = 0.0  # the relative change of a variance between the two closures

    def finer_than(self, other: Discretisation) -> bool:
        return self.level > other.level or self.cumulant_closure > other.cumulant_closure

    def propagator(self, sde: FittedSDE) -> Propagator:
        sde, structure = sde.regimes[0], sde.structure
        box = sde.box[:, : structure.dimension].to(sde.functions()[0].theta, copy=True)
        linear = None
        if is_linear(sde):
            zero = box.new_zeros(len(structure.variables), 1)
            linear = Linearisation.of(sde, zero, box.abs().amax(0))
        entries = entries_among(structure.unknown if sde.noise_functions else [])
        if type(sde) is FieldModel and all(isinstance(f, Terms) for f in sde.noise_functions):
            # With many states, most entries of a sparse G are zero.
            live = [bool(function.theta.any()) for function in sde.noise_functions]
            sde = sde.with_functions(list(compress(sde.noise_functions, live)), "noise")
            entries = tuple(compress(entries, live))
        angles = [structure.states.index(name) for name in structure.angles]
        settings = self.step, self.cumulant_closure, angles, structure.timed, linear
        return Propagator(sde.kramers_moyal_of_all, box, entries, *settings)

    def suited_to(
        self, model: StateSpaceModel, probes: Probes, count: float, tolerance: float = TOLERANCE
    ) -> Discretisation:
        """By step doubling on the probes, which stand for `count` intervals in all."""
        if not len(probes.durations):
            return replace(self, tolerance=tolerance)
        trial, times = _Trial(model, probes, count / tolerance), probes.durations.cpu()
        level, closure, last_error = max(0, self.level - 1), self.cumulant_closure, math.inf
        while True:
            steps = STEP_COUNTS[level]
            fine = trial.carry(2 * steps, closure)
            rates = _spectral_radii(fine.integrated_jacobian)
            if (rate := float(rates.quantile(0.9))) > FASTEST:
                return replace(self, rate=rate, tolerance=tolerance)
            speed = float((rates / times).quantile(0.9)) + 1e-300
            needed = trial.longest * speed / LONGEST_STEP
            if needed <= steps:
                # χ² falls about as h⁸. Where it does not, a kink is the limit and not the step.
                error = trial.error(trial.carry(steps, closure), fine)
                if 1 < error < last_error / 3:
                    needed, last_error = steps * min(error**0.1, 2.5), error
            if needed > steps and steps < STEP_COUNTS[-1]:
                level = sum(count < needed for count in STEP_COUNTS[:-1])
                continue
            other = trial.carry(2 * steps, not closure)
            if closure or trial.error(fine, other) < 1:
                break
            closure, last_error = True, math.inf

        d = model.sde.structure.dimension
        spread = trial.deviations(fine)[:d]
        turns = fine.integrated_jacobian.nan_to_num(0, 0, 0) * (spread / spread[:, None])[..., None]
        change = (diagonal(other.covariance - fine.covariance)[:d] / spread[:, None] ** 2).abs()
        # Where one step does for every probe, a rare long gap need not be cut up so finely.
        slowest = min([1 / speed, *model.sde.structure.forcing])
        return Discretisation(
            step=trial.longest / steps if level else max(trial.longest, slowest / 10),
            level=level,
            cumulant_closure=closure and trial.error(other, fine) > 0.5,
            tolerance=tolerance,
            horizon=FASTEST / 2 / speed,
            rate=rate,
            rotation=float(turns.square().sum(1).mean().sqrt()),
            wide=bool((spread**2 > 0.08 * probes.points[:d].var(1)).any()),
            closure_error=float(change.nan_to_num(1).clamp_max(1).mean(1).max()),
        )


@dataclass(frozen=True)
class _Trial:
    model: StateSpaceModel
    probes: Probes
    weight: float  # the number of intervals, over the tolerance

    @property
    def longest(self) -> float:
        return float(self.probes.durations.max())

    def carry(self, steps: int, cumulant_closure: bool) -> Carried:
        (points, durations, precision), sde = self.probes, self.model.sde
        x, inputs = points.tensor_split([sde.structure.dimension])
        propagator = Discretisation(self.longest / steps, 0, cumulant_closure).propagator(sde)
        start, exposure = (x, x.new_zeros(len(x), *x.shape)), self.model.observation.exposure
        return propagator.carry_exposed(start, inputs, durations, exposure, len(precision))

    def deviations(self, carried: Carried) -> Tensor:
        """Each state's usual deviation at the end of an interval, with its observation's error."""
        variances = diagonal(carried.covariance).nan_to_num(0, 0, 0).abs().mean(1) + 1e-300
        recorded = len(self.probes.precision)
        errors = self.model.observation.variance(carried.mean[:recorded]).mean(1)
        variances[:recorded] += errors + self.probes.precision.square()
        return variances.sqrt()

    def error(self, coarse: Carried, fine: Carried) -> float:
        """The χ² between two predictions, summed over all the data, as a share of the tolerance."""
        whitener = inverse_lower(weight_factor(fine.covariance, self.deviations(fine)[:, None] / 3))
        half = product(whitener, coarse.covariance - fine.covariance).transpose(0, 1)
        chi = product(whitener, coarse.mean - fine.mean).square().sum(0)
        chi += product(whitener, half).square().sum((0, 1)) / 2
        # The worst hundredth is left out, so that one extreme probe does not set the step for all.
        chi = chi.nan_to_num(1).clamp_max(1).sort().values[: len(chi) - len(chi) // 100]
        return self.weight * float(chi.mean())


def _spectral_radii(matrices: Tensor) -> Tensor:
    finite = matrices.nan_to_num(1e6, 1e6, -1e6).permute(2, 0, 1).cpu()
    return torch.linalg.eigvals(finite).abs().amax(1)
