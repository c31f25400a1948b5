"""Make an unfitted model that suits the data's structure and size."""

from dataclasses import replace

import torch
from torch import Tensor

from sdeid.models.fields import FieldModel, box_on_circles
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Family, Function
from sdeid.models.hamiltonian import HamiltonianModel, flow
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
    d = structure.dimension
    if structure.hamiltonian:
        reach = flow((box[1] - box[0])[:d] / 2).abs()  # of the variable conjugate to each state
        h0 = family.build(d, box, (drift_size * reach).max()[None], generator)
        size = (noise_size * reach).max()[None]
        others = [family.build(d, box, size, generator)[0] for _ in range(structure.noises)]
        return assemble(structure, box, h0, tuple(others))

    periodic = periodic and bool(structure.angles or structure.forcing)
    seen = box_on_circles(structure, box) if periodic else box
    drift, noise = family.build(d, seen, drift_size, generator), ()
    if structure.noises:
        columns = noise_size if drift[0].linear else torch.ones_like(noise_size)
        noise = family.build(d, seen, lower_triangle(noise_size[:, None] * columns), generator)  # type: ignore[assignment]
    return assemble(structure, box, drift, noise, periodic)


def assemble(
    structure: Structure,
    box: Tensor,
    drift: tuple[Function, ...],
    noise: tuple[Function, ...],
    periodic: bool = False,
) -> FittedSDE:
    if structure.hamiltonian:
        return HamiltonianModel(replace(structure, noises=len(noise)), box.cpu(), drift, noise)
    structure = replace(structure, noises=len(structure.unknown) if noise else 0)
    return FieldModel(structure, box.cpu(), drift, noise, periodic=periodic)
