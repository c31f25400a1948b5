"""Points that fill a box, which is given by its corners as (2, variables)."""

import torch
from torch import Tensor

EDGE = 0.01  # the share of a box that random starts leave open at its edges


def unit_box(variables: int) -> Tensor:
    return torch.tensor([[0.0], [1.0]], dtype=torch.float64).repeat(1, variables)


def free_variables(box: Tensor) -> int:
    """How many variables have a range. Only the time, which comes last, can lack one."""
    return int((box[1] > box[0]).sum())


def place(box: Tensor, unit: Tensor) -> Tensor:
    """Map points of the unit cube, (variables, n), into the box. A fixed time needs no row."""
    unit = torch.nn.functional.pad(unit, (0, 0, 0, box.shape[1] - len(unit)))
    return torch.lerp(box[0, :, None], box[1, :, None], unit)


def grid(box: Tensor, side: int) -> Tensor:
    """An even grid that includes the box's edges, as (variables, side, ..., side)."""
    axes = [torch.linspace(low, high, side, dtype=box.dtype) for low, high in box.T.tolist()]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def volume_points(box: Tensor, count: int = 4096) -> Tensor:
    """Points for a mean over the box: the same Sobol set every time, in any dimension."""
    engine = torch.quasirandom.SobolEngine(box.shape[1], scramble=True, seed=0)
    return place(box, engine.draw(count, dtype=box.dtype).T)


def contains(box: Tensor, points: Tensor, slack: float = 0) -> Tensor:
    """Whether each of the points, (variables, n), is in the box, give or take a share of it."""
    low, high = box[..., None]
    return ((points >= low - slack * (high - low)) & (points <= high + slack * (high - low))).all(0)
