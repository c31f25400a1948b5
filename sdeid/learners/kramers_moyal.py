"""`kramers_moyal`: Eqs. 30 and 31 of Cheng, Wang and Cao (2024)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.moments import moments
from sdeid.learners.base import ShortStepLearner
from sdeid.learners.equations import Equations, Mismatch
from sdeid.learners.quadrature import QuadratureEquations, require_paths
from sdeid.models.fitted import FittedSDE
from sdeid.sde.matrices import lower_triangle, outer
from sdeid.sde.rules import Rule
from sdeid.sde.structure import Structure

PATHS = 500
AT_START = Rule(np.array([0.0]), np.array([1.0]))
TRAPEZOID = Rule(np.array([0.0, 1.0]), np.array([0.5, 0.5]))


@dataclass(frozen=True)
class KramersMoyal(ShortStepLearner):
    """f(x) ≈ E[Δx] / Δt and G(x) ≈ E[Δx Δxᵀ] / Δt, over many paths from each start.

    Both are wrong by O(Δt): the second by f fᵀ Δt, which is 44% of the Kubo oscillator's G.
    `corrected` subtracts the drift, and averages f and G over both ends of the step, which leaves
    O(Δt²). The drift's sampling error grows as 1/√Δt. Costs starts × paths evaluations a pass.
    """

    corrected: bool = True

    def design(self, design: Design, structure: Structure) -> Design:
        return replace(super().design(design, structure), paths=PATHS if structure.noises else 1)

    def check(self, design: Design, structure: Structure) -> None:
        require_paths(design, structure)

    def equations(self, data: Ensemble, structure: Structure) -> Equations:
        return _Equations(data, structure, self.corrected)


class _Equations(QuadratureEquations):
    def __init__(self, data: Ensemble, structure: Structure, corrected: bool) -> None:
        self._lag = data.times[1]
        super().__init__(data, structure, TRAPEZOID if corrected else AT_START, self._lag)
        self.points_an_item = 1
        mean, covariance = moments(self._change)
        self._excess = torch.zeros_like(covariance) if corrected else outer(mean[:, None])
        self._targets = mean.float() / self._lag, (covariance + self._excess).float() / self._lag

    def mismatch(self, model: FittedSDE) -> Mismatch:
        mismatch = super().mismatch(model)
        if self.structure.noises:
            mismatch.residuals[self.structure.dimension :] += lower_triangle(self._excess)
        return mismatch

    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        f, g = model.coefficients(self._starts[:, items].float())
        drift, covariance = (target[..., items] for target in self._targets)
        loss = (f - drift).square().sum()
        return loss + (outer(g) - covariance).square().sum() if self.structure.noises else loss
