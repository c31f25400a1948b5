"""Identical particles that feel an outer field and a central force from each other."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from sdeid.models.network import NetworkModel
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.simulation import Forcing, Simulator, wiener
from sdeid.sde.structure import Structure

CHUNK_ROWS = 2048
# The four uniform cubic B-splines on an interval (rows), by the powers of its coordinate.
SPLINES = torch.tensor([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]).double() / 6


class Neighbours:
    """Which points, (variables, n), are near each other in the same frame, by k-d trees. In a
    periodic state a distance is that to the nearest image."""

    def __init__(self, points: Tensor, frames: Tensor, structure: Structure) -> None:
        self.positions, self._frames = points[: structure.dimension], frames.cpu().numpy()
        self._periods = [structure.period(x) * (x in structure.angles) for x in structure.states]

    def pairs(self, reach: float) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """In chunks: some rows; each pair's places i and j among them; and xᵢ − xⱼ."""
        for rows, tree in self._trees(reach):
            i, j = torch.from_numpy(tree.query_pairs(reach, output_type="ndarray").T.copy())
            i, j, own = i.to(rows.device), j.to(rows.device), self.positions[:, rows]
            yield rows, i, j, self._shortest([x[i] - x[j] for x in own])

    def nearest(self, rank: int = 1) -> tuple[Tensor, Tensor]:
        """Each point's neighbour of that rank, and xᵢ − xⱼ. One that has none gets itself."""
        partners = torch.arange(len(self._frames), device=self.positions.device)
        width = float((self.positions.amax(1) - self.positions.amin(1)).norm()) + sum(self._periods)
        for rows, tree in self._trees(width):
            places = tree.query(tree.data, [rank + 1], distance_upper_bound=width)[1][:, 0]
            partners[rows] = rows[np.where(places < tree.n, places, np.arange(tree.n))]
        return partners, self._shortest([x - x[partners] for x in self.positions])

    def _shortest(self, separations: Sequence[Tensor]) -> Tensor:
        both = zip(separations, self._periods, strict=True)
        return torch.stack([s - side * (s / side).round() if side else s for s, side in both])

    def _trees(self, reach: float) -> Iterator[tuple[Tensor, Any]]:
        """A tree holds several frames, which a further coordinate keeps out of reach."""
        order, values = self._frames.argsort(kind="stable"), self.positions.detach().cpu().numpy()
        order = order[np.isfinite(values).all(0)[order]]
        frames = self._frames[order]
        edges = np.unique([*np.searchsorted(frames, frames[::CHUNK_ROWS]), len(order)])
        for low, high in itertools.pairwise(edges):
            # Twice, since −1e-20 modulo a period rounds to the period.
            both = zip(values[:, order[low:high]], self._periods, strict=True)
            own = [x % side % side if side else x for x, side in both]
            apart = (frames[low:high] - frames[low]) * 2 * (reach + np.ptp(own, axis=1).max())
            sides = [*self._periods, 0] if any(self._periods) else None
            tree = scipy.spatial.cKDTree(
                np.stack([*own, apart], 1), balanced_tree=False, boxsize=sides
            )
            yield torch.from_numpy(order[low:high]).to(self.positions.device), tree


@dataclass(frozen=True, eq=False)
class PairForce:
    """F(r) = Σ θₖ Bₖ(r), in cubic B-splines. It is constant below `least`, and vanishes smoothly at
    `reach`. The knots are even in log(r − least + spacing), so closer near the particle."""

    least: float
    spacing: float
    reach: float
    theta: Tensor
    covariance: Tensor
    extent: float = 0.0  # the distance up to which the data show a force

    def distance(self, knot: float) -> float:
        return self.least + self.spacing * math.expm1(knot * self._width)

    @property
    def fading(self) -> float:
        """The distance from which the splines bring any force, and its band, to zero."""
        return self.distance(len(self.theta) - 3)

    def basis(self, distances: Tensor) -> Tensor:
        """(splines, n)."""
        intervals, powers = self._located(distances)
        values = distances.new_zeros(len(self.theta) + 3, len(distances))
        places = intervals + torch.arange(4, device=distances.device)[:, None]
        return values.scatter_(0, places, SPLINES.to(powers) @ powers)[:-3]

    def __call__(self, distances: Tensor) -> Tensor:
        intervals, powers = self._located(distances)
        return powers.mul_(self._polynomials.to(powers).index_select(1, intervals)).sum(0)

    def deviations(self, distances: Tensor) -> Tensor:
        basis = self.basis(distances)
        return ((self.covariance.to(basis) @ basis) * basis).sum(0).clamp_min(0).sqrt()

    def total(self, neighbours: Neighbours) -> Tensor:
        """Σⱼ F(|xᵢ − xⱼ|) (xᵢ − xⱼ) / |xᵢ − xⱼ| on each particle i: (d, n)."""
        forces = torch.zeros_like(neighbours.positions)
        for rows, i, j, separations in neighbours.pairs(self.reach) if self.extent else ():
            distances = separations.square().sum(0).sqrt().clamp_min(1e-150)
            separations *= self(distances) / distances
            for row, push in zip(forces, separations, strict=True):
                row[rows] = push.new_zeros(len(rows)).index_add_(0, i, push).index_add_(0, j, -push)
        return forces

    def features(self, neighbours: Neighbours) -> Tensor:
        """The same for each spline alone: (d, splines, n)."""
        (d, n), count = neighbours.positions.shape, len(self.theta)
        features = neighbours.positions.new_zeros(d, count, n)
        for rows, i, j, separations in neighbours.pairs(self.reach):
            distances = separations.square().sum(0).sqrt().clamp_min(1e-150)
            intervals, powers = self._located(distances)
            splines, size = SPLINES.to(powers) @ powers / distances, len(rows)
            i, j = i + size * intervals, j + size * intervals
            for own, along in zip(features, separations, strict=True):
                sums = along.new_zeros((count + 3) * size)
                for k, push in enumerate(splines * along):
                    sums[k * size :].index_add_(0, i, push).index_add_(0, j, push.neg_())
                own[:, rows] = sums.view(-1, size)[:-3]
        return features

    def _located(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Each distance's interval, and the powers of its coordinate there."""
        knots = ((distances - self.least).clamp_min_(0) / self.spacing).log1p_() / self._width
        intervals = knots.clamp_max(len(self.theta) - 1).long()
        t = (knots - intervals).clamp_max_(1)
        return intervals, torch.stack([torch.ones_like(t), t, t * t, t * t * t])

    @property
    def _width(self) -> float:
        return math.log1p((self.reach - self.least) / self.spacing) / len(self.theta)

    @functools.cached_property
    def _polynomials(self) -> Tensor:
        """(powers, intervals)."""
        padded = torch.nn.functional.pad(self.theta.cpu(), (0, 3))
        return (padded.unfold(0, 4, 1) @ SPLINES).T.contiguous()


@dataclass(frozen=True, eq=False)
class ParticleModel(NetworkModel):
    """dxᵢ = [f(xᵢ) + Σⱼ F(rᵢⱼ) (xᵢ − xⱼ) / rᵢⱼ] dt + √G dWᵢ. Its terms are the outer field f. The
    points at which it is evaluated are the particles of one frame."""

    pair: PairForce = field(kw_only=True, repr=False)
    # In a cropped field of view, it was fit to the steps that begin so far inside.
    margin: float = field(default=0.0, kw_only=True)
    is_cramped: bool = field(default=False, kw_only=True)  # the view allows no wider cut-off

    def outer_drift(self, points: Tensor) -> Tensor:
        return super().ito_drift(points)

    def ito_drift(self, points: Tensor, frames: Tensor | None = None) -> Tensor:
        flat = points.flatten(1)
        frames = torch.zeros(flat.shape[1]) if frames is None else frames
        pushes = self.pair.total(Neighbours(flat, frames, self.structure))
        return (self.outer_drift(flat) + pushes).unflatten(1, points.shape[1:])

    def integrator(self, method: str | None, step: float | None) -> Simulator:
        return _Together(method or self.default_method, self.step if step is None else step)


class _Together(Simulator):
    """Particles cannot be cut into chunks, as independent paths are."""

    def run(
        self,
        sde: Dynamics,
        starts: Tensor,
        times: Sequence[float],
        seed: int,
        forcing: Forcing | None = None,
    ) -> Tensor:
        noise, suited = (
            wiener(sde.structure.noises, starts, seed),
            self.suited_to(sde, starts, times),
        )
        return torch.stack(list(suited.walk(sde, starts, times, noise)))
