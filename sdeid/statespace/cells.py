"""The innovations pooled by where they happened, as local estimates of what a model misses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.partition import equal_cells
from sdeid.sde.structure import Structure
from sdeid.statespace.innovations import Innovations

MOST_ROWS = 200_000
MOST_CELLS = 512
ROWS_A_CELL = 40


class Cells(NamedTuple):
    centres: Tensor  # (variables, cells)
    misses: Tensor  # what the data would add there to the model's Kramers–Moyal coefficients
    errors: Tensor  # their standard errors
    bulk: Tensor  # (2, variables): the box around the data, without any far stragglers


def counted_rows(innovations: Innovations) -> Tensor:
    """All of them, or an even share if they are many."""
    rows = innovations.counted.nonzero()[:, 0]
    return rows[:: 1 + len(rows) // MOST_ROWS]


def located(innovations: Innovations, structure: Structure) -> tuple[Tensor, Tensor]:
    """Some counted rows, and where their intervals began, with the angles wrapped."""
    rows = counted_rows(innovations)
    return rows, structure.wrapped(innovations.origin[:, rows])


def coordinates(points: Tensor, structure: Structure) -> Tensor:
    """The points with the forcing's phases, which take the time's place if there is no trend."""
    if not structure.forcing:
        return points[:-1] if structure.timed and not structure.trend else points
    phases = torch.stack(structure.phases(points)) % math.tau
    return torch.cat([points if structure.trend else points[:-1], phases])


def pooled(innovations: Innovations, rows: Tensor, points: Tensor, members: Tensor) -> Cells:
    """`members`, (cells, size), says which of the located rows make up each cell."""
    misses, time = innovations.misses[:, rows[members]], innovations.duration[rows[members]].sum(1)
    low, high = points.quantile(points.new_tensor([1e-3, 1 - 1e-3]), dim=1)
    bulk = torch.stack(points.aminmax(dim=1)).clamp(low.lerp(high, -0.15), low.lerp(high, 1.15))
    return Cells(points[:, members].mean(2), misses.sum(2) / time, misses.norm(dim=2) / time, bulk)


def cells(innovations: Innovations, structure: Structure) -> Cells:
    rows, points = located(innovations, structure)
    count = min(MOST_CELLS, max(8, len(rows) // ROWS_A_CELL))
    members = equal_cells(coordinates(points, structure), count)
    result = pooled(innovations, rows, points, members)
    if structure.forcing:  # the mean of times at one phase is not at that phase
        result.centres[-1] = points[-1, members[:, members.shape[1] // 2]]
    return result
