"""`shnn`: the corrected symplectic network, Example 1 of Cheng, Wang and Cao (2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.errors import SdeidError
from sdeid.learners.base import Learner
from sdeid.learners.equations import Equations, Mismatch
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family
from sdeid.models.midpoint import MidpointModel
from sdeid.sde.structure import Structure


@dataclass(frozen=True)
class SHNN(Learner):
    """Fit Ȟ to the midpoint rule, (y_h − y_0) / h = J⁻¹∇Ȟ((y_0 + y_h) / 2), then correct it to H.

    h is half the horizon, and the error left is O(h⁴). The method is David and Méhats's, for
    Hamiltonian systems without noise. Costs one evaluation a start a pass.
    """

    def assumed(self, structure: Structure) -> Structure:
        assumed = super().assumed(structure)
        if structure.noises or structure.forces or not assumed.hamiltonian:
            raise SdeidError(
                "shnn fits only Hamiltonian systems without noise or forces, such as "
                "system=harmonic. For this system use learner=gauss3."
            )
        return assumed

    def design(self, design: Design, structure: Structure) -> Design:
        return design.observed_at([0.5])

    def equations(self, data: Ensemble, structure: Structure) -> Equations:
        return _Equations(data, structure)


class _Equations(Equations):
    def __init__(self, data: Ensemble, structure: Structure) -> None:
        self.structure, self._h = structure, data.horizon / 2
        first, last = data.at([0, self._h]).mean(-1)
        self._change = last - first
        self._middle = data.with_inputs((first + last) / 2, self._h / 2)
        self.points, self.weights = self._middle[..., None, None], first.new_tensor([self._h])
        self.items, self.points_an_item = data.starts, 1

    def sizes(self) -> tuple[Tensor, Tensor]:
        size = self._change.square().mean(1).sqrt()
        return size, 0 * size

    def new_model(self, family: Family, generator: torch.Generator) -> FittedSDE:
        model = super().new_model(family, generator)
        return MidpointModel(model.structure, model.box, model.drift_functions, (), self._h)

    def mismatch(self, model: FittedSDE) -> Mismatch:
        """No noise sets the weights, so a fit counts as good at 0.01% of the increments."""
        residuals = self._change - self._h * model.kramers_moyal(self._middle)
        spread = (1e-4 * self.sizes()[0]).square().diag()[..., None].expand(-1, -1, self.items)
        return Mismatch(residuals, spread, 1)

    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        velocity = self._change[:, items].float() / self._h
        return (velocity - model.kramers_moyal(self._middle[:, items].float())).square().sum()
