"""An SDE of many states, each with a few terms and a noise of its own."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sdeid.models.fields import FieldModel
from sdeid.resources import CACHED_VALUES, chunks
from sdeid.sde.batch import Batch
from sdeid.sde.simulation import Simulator


@dataclass(frozen=True, eq=False)
class NetworkModel(FieldModel):
    """dxᵢ = fᵢ(x) dt + √Gᵢᵢ(xᵢ) dWᵢ, with one `Terms` for each fᵢ and each Gᵢᵢ. A step costs as
    much as there are terms."""

    step: float = field(default=1.0, kw_only=True)  # that resolves its motion among the data
    longest: float = field(default=1.0, kw_only=True)  # of the recording's steps that it was fit to
    # A row for each edge: the source j, the target i, and the mean and the RMS of ∂fᵢ/∂xⱼ.
    edges: Tensor | None = field(default=None, kw_only=True, repr=False)

    diagonal = True

    @property
    def reported_rows(self) -> list[int]:
        return list(range(2 * self.structure.dimension))

    def ito_drift(self, points: Tensor) -> Tensor:
        return self._sums(points, 0)

    def variances(self, points: Tensor) -> Tensor:
        """The diagonal of G."""
        return self._sums(points, 1).clamp_min(0)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        amplitudes = self.variances(points).sqrt().movedim(0, -1)
        return self.ito_drift(points), amplitudes.diag_embed().movedim((-2, -1), (0, 1))

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        u = u.expand(-1, *x.shape[1:])
        points = torch.cat([x, u])
        change = h * self.ito_drift(points) if h else torch.zeros_like(x)
        if h and not ito:  # f − G′/4. Each Gᵢᵢ depends on xᵢ alone, so all are shifted at once
            shift = 1e-6 * self.box.diff(dim=0)[0, : len(x)].to(x).view(-1, *[1] * (x.ndim - 1))
            ahead, behind = (self.variances(torch.cat([x + s, u])) for s in (shift, -shift))
            change -= h * (ahead - behind) / (8 * shift)
        return change + self.variances(points).sqrt() * dw if len(dw) else change

    def integrator(self, method: str | None, step: float | None) -> Simulator:
        return Simulator(method, self.step if step is None and not method else step)

    @functools.cached_property
    def parents(self) -> list[list[int]]:
        """The variables in each state's drift."""
        (batch, owners, _), found = self._batches[0], defaultdict(set)
        for owner, used in zip(owners.tolist(), batch.uses, strict=True):
            found[owner].update(used)
        return [sorted(found[i]) for i in range(self.structure.dimension)]

    def _sums(self, points: Tensor, part: int) -> Tensor:
        (batch, owners, theta), d = self._batches[part], self.structure.dimension
        flat = points.flatten(1)
        theta = theta.to(points).expand(-1, flat.shape[1])
        parts = chunks(flat.shape[1], CACHED_VALUES // max(d, len(theta)), flat.device)
        pieces = [batch.sums(flat[:, some], owners, d, theta[:, some]) for some in parts]
        return torch.cat(pieces, dim=1).view(d, *points.shape[1:])

    @functools.cached_property
    def _batches(self) -> list[tuple[Batch, Tensor, Tensor]]:
        """Of the drift and of G: the terms, their states, and their θ on each path."""
        theta = self.theta()[:, None] + (self.shifts[0] if self.shifts else 0)
        batches = []
        for functions in (self.drift_functions, self.noise_functions):
            libraries = [getattr(function, "library", ()) for function in functions]
            owners = torch.tensor(
                [i for i, own in enumerate(libraries) for _ in own], dtype=torch.long
            )
            batch = Batch.of([term for own in libraries for term in own], self.structure.variables)
            batches.append((batch, owners, theta[: len(owners)]))
            theta = theta[len(owners) :]
        return batches
