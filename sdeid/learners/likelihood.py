"""`likelihood`: the Euler–Maruyama likelihood, as in Example 4 of Cheng, Wang and Cao (2024)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.moments import moments
from sdeid.errors import SdeidError
from sdeid.learners.base import ShortStepLearner
from sdeid.learners.equations import Equations, Mismatch
from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.resources import require_memory
from sdeid.sde.matrices import lower_triangle, outer
from sdeid.sde.structure import Structure

STARTS = 20_000
NUGGET = 0.05
BYTES_AN_ENTRY = 500  # of G, for each step: every step keeps its own weights through a fit


@dataclass(frozen=True)
class Likelihood(ShortStepLearner):
    """Maximise Σ log N(Δx; f(x) h, G(x) h) over single steps, for the states not listed as known.

    Its score equations say E[r] = 0 and E[r rᵀ] = G h for r = Δx − f h, weighted by the
    model's own G. Solving them with those weights is Fisher scoring. A small nugget in the weights
    keeps a singular G usable, and adds no bias. The Euler step is wrong by O(h).

    f and G take the known states at the share `known_at` of the step; the paper takes the end.
    They take the time at the middle of the step.
    Costs one evaluation a start a pass.
    """

    known_at: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.known_at <= 1:
            raise SdeidError(f"learner.known_at is {self.known_at}. Set it between 0 and 1.")

    def assumed(self, structure: Structure) -> Structure:
        if not structure.noises:
            raise SdeidError("A system without noise has no likelihood. Use learner=gauss3.")
        assumed = super().assumed(structure)
        return assumed if assumed.hamiltonian else replace(assumed, known=structure.known)

    def design(self, design: Design, structure: Structure) -> Design:
        return replace(super().design(design, structure), starts=STARTS, paths=1)

    def equations(self, data: Ensemble, structure: Structure) -> Equations:
        if data.paths > 1 and data.states[0].diff().any():  # perturbed: each path is its own start
            inputs = data.inputs.repeat_interleave(data.paths, dim=1)
            data = replace(data, states=data.states.flatten(2)[..., None], inputs=inputs)
        size = BYTES_AN_ENTRY * math.comb(structure.dimension + 1, 2) * data.starts
        what = f"learner=likelihood on {data.starts:,} steps"
        require_memory(size, data.states.device, what, "Use learner=transition.")
        return _Equations(data, structure, self.known_at)


class _Equations(Equations):
    def __init__(self, data: Ensemble, structure: Structure, known_at: float) -> None:
        self.structure, self._h, self._paths = structure, data.times[1], data.paths
        # Paths from one start enter the likelihood only through their mean and covariance.
        mean, covariance = moments(data.states[1] - data.states[0])
        self._free = free = structure.unknown
        self._mean = mean[free]
        self._covariance = covariance[free][:, free] * (1 - 1 / data.paths)
        shift = known_at * mean
        shift[free] = 0
        self._at = data.with_inputs(data.states[0].mean(-1) + shift, self._h / 2)
        self.points, self.weights = self._at[..., None, None], mean.new_tensor([self._h])
        self._floor = (0.01 * self.sizes()[1].square()).diag()[..., None].float()
        self.items, self.points_an_item = data.starts, 1

    def sizes(self) -> tuple[Tensor, Tensor]:
        size = (self._mean.square().mean(1) + self._covariance.mean(2).diagonal()).sqrt()
        return size, size

    def mismatch(self, model: FittedSDE) -> Mismatch:
        drift, noise = (
            self._h * model.kramers_moyal(self._at, part) for part in ("drift", "noise")
        )
        mean = self._mean - drift
        second = self._covariance + outer(mean[:, None])
        usual = second.mean(2).diagonal()
        _, g = model.coefficients(self._at)
        spread = outer(g[self._free]) * self._h
        spread = spread + NUGGET * torch.diag_embed(usual + 2 * spread.diagonal()).permute(1, 2, 0)
        if not noise.any():
            spread = usual.diag()[..., None].expand_as(second)
        return Mismatch(torch.cat([mean, lower_triangle(second) - noise]), spread, self._paths)

    def for_descent(self, model: FittedSDE) -> FittedSDE:
        """Keep g positive: the loss diverges where g crosses zero, and Adam then inflates g."""
        return replace(model, positive=True) if isinstance(model, FieldModel) else model

    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """The negative log-likelihood, ½ [log det 2πΣ + tr Σ⁻¹ r rᵀ] with Σ = G h."""
        f, g = model.coefficients(self._at[:, items].float())
        mean = self._mean[:, items].float() - self._h * f[self._free]
        second = self._covariance[..., items].float() + outer(mean[:, None])
        spread = outer(g[self._free]) * self._h
        # The floor is added to the model and the data alike, so it moves no minimum. Without it
        # Adam's steps blow up whenever g comes near zero.
        spread, second = ((matrix + self._floor).permute(2, 0, 1) for matrix in (spread, second))
        trace = torch.linalg.solve_ex(spread, second)[0].diagonal(dim1=1, dim2=2).sum()
        return (torch.logdet(2 * math.pi * spread).sum() + trace) / 2
