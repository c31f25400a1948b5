"""A Hamiltonian fitted through the implicit midpoint rule, with that rule's error taken out."""

from dataclasses import dataclass

from torch import Tensor

from sdeid.models.fitted import Part
from sdeid.models.hamiltonian import HamiltonianModel, flow


@dataclass(frozen=True, eq=False)
class MidpointModel(HamiltonianModel):
    """The function is Ȟ, and the SDE is that of H = Ȟ − (h²/24) ∇²Ȟ(v, v), where v = J⁻¹∇Ȟ."""

    step: float

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        return super().stratonovich(points)[0]

    def kramers_moyal_of_all(self, points: Tensor) -> Tensor:
        return self.stratonovich(points)[0]

    def energies(self, points: Tensor) -> Tensor:
        v, hessian, _ = self._derivatives(points)
        return super().energies(points) - self.step**2 / 24 * (v[:, None] * hessian * v).sum((0, 1))

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        v, hessian, third = self._derivatives(points)
        bent = (hessian * v).sum(1)
        slope = (third * v[:, None] * v).sum((1, 2)) - 2 * (hessian * flow(bent)).sum(1)
        return v - self.step**2 / 24 * flow(slope), v.new_zeros(len(v), 0, *v.shape[1:])

    def _derivatives(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d = self.structure.dimension
        gradient, hessian, third = self.evaluate(points, drift=(1, 2, 3))[0].split([d, d**2, d**3])
        return flow(gradient), hessian.unflatten(0, (d, d)), third.unflatten(0, (d, d, d))
