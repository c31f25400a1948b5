"""How finely to follow the flow: just enough for the error to hide in the sampling noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from sdeid.learners.transition.blur import carry_exposed
from sdeid.learners.transition.estimate import Estimate
from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.models.terms import Terms
from sdeid.sde.matrices import clipped_cholesky, diagonal, inverse_lower, product
from sdeid.statespace.propagation import Carried, Propagator, entries_among

STEP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # in the longest interval
LONGEST_STEP = 0.7  # in the flow's usual time scale
HIDDEN = 0.4  # the χ², summed over all the data, that an error may add
OWN_FLOOR = 0.02
# A G that is linear in its parameters can cross zero among the data. Until it is known not to, no
# row may weigh more than ten usual ones.
FLOORS = (0.1, 0.005, 1e-4, 1e-6, 1e-9)
FASTEST = 6.0  # the rate times the step beyond which a step tells nothing


@dataclass(frozen=True)
class Resolution:
    usual: Tensor  # (recorded,): the usual variance of an innovation
    floor: float = FLOORS[0]
    roughness: float = 1.0  # the variance of a squared innovation, over a normal one's
    level: int = 0  # in STEP_COUNTS
    step: float = math.inf
    cumulant_closure: bool = False
    turn: float = 0.0  # the usual |A| Δt, in units of the noise
    rate: float = 0.0  # the largest of the usual eigenvalues of A Δt
    wide: bool = False  # whether a cloud is wide enough to feel the rates' curvature
    doubt: float = 0.0  # the relative change of a variance between the two closures

    def factor(self, covariance: Tensor, usual: Tensor | None = None) -> Tensor:
        """A Cholesky factor for weights. Its floors, shares of each variance and of the usual one,
        keep one quiet row, or one noise-free direction, from outweighing all the others."""
        usual = self.usual if usual is None else usual
        least = (OWN_FLOOR * diagonal(covariance)).maximum(self.floor * usual[:, None])
        return clipped_cholesky(covariance, least.sqrt())

    def finer_than(self, other: Resolution) -> bool:
        return self.level > other.level or self.cumulant_closure > other.cumulant_closure

    def propagator(self, model: FittedSDE) -> Propagator:
        structure = model.structure
        box = model.box[:, : structure.dimension].to(self.usual, copy=True)
        entries = entries_among(structure.unknown if model.noise_functions else [])
        if type(model) is FieldModel and all(isinstance(f, Terms) for f in model.noise_functions):
            # With many states, most entries of a sparse G are zero.
            live = [bool(function.theta.any()) for function in model.noise_functions]
            model = model.with_functions(list(compress(model.noise_functions, live)), "noise")
            entries = tuple(compress(entries, live))
        angles = [structure.states.index(name) for name in structure.angles]
        return Propagator(
            model.kramers_moyal_of_all, box, entries, self.step, self.cumulant_closure, angles
        )

    def suited_to(
        self, estimate: Estimate, points: Tensor, times: Tensor, count: int
    ) -> Resolution:
        """Judged on a few intervals, which begin at `points` and stand for `count` in all."""
        if not len(times):
            return self
        model = estimate.model
        d, longest = model.structure.dimension, float(times.max())
        x, inputs = points[:d], points[d:]

        def carry(steps: int, cumulant_closure: bool) -> Carried:
            propagator = replace(
                self, step=longest / steps, cumulant_closure=cumulant_closure
            ).propagator(model)
            return carry_exposed(
                propagator, estimate.instrument, x, x.new_zeros(d, *x.shape), inputs, times
            )

        def excess(coarse: Carried, fine: Carried) -> float:
            whitener = inverse_lower(self.factor(fine.covariance, self._usual(fine)))
            half = product(whitener, coarse.covariance - fine.covariance).transpose(0, 1)
            chi = product(whitener, coarse.mean - fine.mean).square().sum(0)
            chi += product(whitener, half).square().sum((0, 1)) / 2
            # One wild probe must not set the step for all; rough data hide more.
            chi = chi.nan_to_num(1).clamp_max(1).sort().values[: len(chi) - len(chi) // 100]
            return count * float(chi.mean()) / HIDDEN / self.roughness**2

        level, cumulant_closure, before = max(0, self.level - 1), self.cumulant_closure, math.inf
        while True:
            steps = STEP_COUNTS[level]
            fine = carry(2 * steps, cumulant_closure)
            rates = _rates(fine.integrated_jacobian)
            if (rate := float(rates.quantile(0.9))) > FASTEST:
                return replace(self, rate=rate)
            needed = longest * float((rates / times.cpu()).quantile(0.9)) / LONGEST_STEP
            if (
                needed <= steps
                and 1 < (error := excess(carry(steps, cumulant_closure), fine)) < before / 3
            ):
                # χ² falls about as h⁸. Where it does not, a kink is the limit.
                needed, before = steps * min(error**0.1, 2.5), error
            if needed > steps and steps < STEP_COUNTS[-1]:
                level = sum(count < needed for count in STEP_COUNTS[:-1])
                continue
            other = carry(2 * STEP_COUNTS[level], not cumulant_closure)
            if cumulant_closure or excess(fine, other) < 1:
                break
            cumulant_closure, before = True, math.inf

        spread = self._usual(fine).sqrt()[:d]
        turns = fine.integrated_jacobian.nan_to_num(0, 0, 0) * (spread / spread[:, None])[..., None]
        change = (diagonal(other.covariance - fine.covariance)[:d] / spread[:, None] ** 2).abs()
        return Resolution(
            self.usual,
            self.floor,
            self.roughness,
            level,
            longest / STEP_COUNTS[level],
            cumulant_closure and excess(other, fine) > 0.5,
            float(turns.square().sum(1).mean().sqrt()),
            rate,
            bool((spread**2 > 0.08 * x.var(1)).any()),
            float(change.nan_to_num(1).clamp_max(1).mean(1).max()),
        )

    def _usual(self, carried: Carried) -> Tensor:
        """The same for every state. One that is not recorded has only the model's word."""
        hidden = diagonal(carried.covariance)[len(self.usual) :].nan_to_num(0, 0, 0).abs().mean(1)
        return torch.cat([self.usual, hidden + 1e-300])


def _rates(stretch: Tensor) -> Tensor:
    matrices = stretch.nan_to_num(1e6, 1e6, -1e6).permute(2, 0, 1).cpu()
    return torch.linalg.eigvals(matrices).abs().amax(1)
