"""Make an unfitted model that suits the data's structure and size."""

from dataclasses import replace

import torch
from torch import Tensor

from sdeid.models.fields import FieldModel, box_on_circles
from sdeid.models.fitted import FittedSDE
from sdeid.models.forced import ForcedModel
from sdeid.models.function import Family, Function
from sdeid.models.hamiltonian import HamiltonianModel, flow
from sdeid.models.modules import Modules
from sdeid.sde.matrices import lower_triangle
from sdeid.sde.structure import Structure


def bounding_box(points: Tensor) -> Tensor:
    """The corners of a box around the points. A variable that never changes gets some width."""
    low = points.flatten(1).nan_to_num(torch.inf).amin(1)
    high = points.flatten(1).nan_to_num(-torch.inf).amax(1)
    margin = torch.where(high > low, 0, high.abs() + (high == 0))
    return torch.stack([low - margin, high + margin])


def basis_box(box: Tensor, margin: float) -> Tensor:
    """A little larger. One that straddles zero is centred on it, so that a symmetry can show."""
    low, high = box
    reach = torch.maximum(-low, high)
    straddle = torch.minimum(-low, high) > reach / 2
    low, high = torch.where(straddle, -reach, low), torch.where(straddle, reach, high)
    return torch.stack([low - margin * (high - low), high + margin * (high - low)])


def build_model(
    family: Family,
    structure: Structure,
    box: Tensor,
    drift_size: Tensor,
    noise_size: Tensor,
    generator: torch.Generator,
    periodic: bool = False,
) -> FittedSDE:
    """The sizes are typical values of fⱼ and √Gⱼⱼ for each state whose equation is not known."""
    d, half_width = structure.dimension, (box[1] - box[0]) / 2
    periodic = periodic and bool(structure.angles or structure.forcing)
    periodic = periodic and not structure.gradient and not isinstance(family, Modules)
    seen = box_on_circles(structure, box) if periodic else box

    def built(role: str, box: Tensor, scale: Tensor) -> tuple[Function, ...]:
        if isinstance(family, Modules):
            return family.build(d, box, scale, generator, role)
        return family.build(d, box, scale, generator)

    if structure.hamiltonian:
        reach = flow(half_width[:d]).abs()  # of the variable conjugate to each state
        own = box[:, :-1] if structure.timed and "hamiltonians" in structure.autonomous else box
        drift = built("hamiltonian", own, (drift_size * reach).max()[None])
        size = (noise_size * reach).max()[None]
        roles = [f"noise_hamiltonians[{k}]" for k in range(structure.noises)]
        others = tuple(built(role, own, size)[0] for role in roles)
        if structure.forces:
            untimed = structure.timed and "forces" in structure.autonomous
            drift += built("forces", box[:, :-1] if untimed else seen, drift_size[: d // 2])
            periodic = periodic and not untimed
        return assemble(structure, box, drift, others, periodic)

    if structure.gradient:
        drift = built("potential", box, (drift_size * half_width[:d]).max()[None])
    else:
        drift = built("drift", seen, drift_size)
    noise: tuple[Function, ...] = ()
    if structure.noises:
        columns = torch.ones_like(noise_size) if drift[0].gives_factor else noise_size
        noise = built("diffusion", seen, lower_triangle(noise_size[:, None] * columns))
    return assemble(structure, box, drift, noise, periodic)


def assemble(
    structure: Structure,
    box: Tensor,
    drift: tuple[Function, ...],
    noise: tuple[Function, ...],
    periodic: bool = False,
) -> FittedSDE:
    if structure.hamiltonian:
        parts = replace(structure, noises=len(noise)), box.cpu(), drift, noise
        return ForcedModel(*parts, periodic) if structure.forces else HamiltonianModel(*parts)
    structure = replace(structure, noises=len(structure.unknown) if noise else 0)
    return FieldModel(structure, box.cpu(), drift, noise, periodic=periodic)
