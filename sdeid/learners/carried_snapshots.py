"""Snapshots' equations for clouds of any shape: the samples themselves are carried forward."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.snapshots import Snapshots
from sdeid.models.fitted import FittedSDE
from sdeid.optim.levenberg_marquardt import Objective, Quadratic, factorise
from sdeid.resources import require_memory
from sdeid.sde.integrators import split
from sdeid.sde.matrices import clipped_cholesky, lower_triangle
from sdeid.sde.simulation import wiener
from sdeid.sde.structure import advanced
from sdeid.sde.time_scale import pace


class Effort(NamedTuple):
    samples: int  # the most that are carried from a snapshot
    pairs: int  # of paths wanted from it
    slope_pairs: int  # from it for the Jacobian, over all its columns
    steps: int  # the most in an interval
    step: float  # in the model's time scale, times the fourth root of the samples

    @classmethod
    def for_model(cls, model: FittedSDE) -> Effort:
        """A flexible model costs far more than a formula, and its own errors are larger."""
        if is_symbolic(model):
            return cls(5000, 2000, 6000, 200, 0.6)
        return cls(1000, 500, 1500, 40, 1.5)


MOST_PAIRS = 4  # from one sample
SHAPED = 100  # the samples from which a cloud's third and fourth powers are matched too
DIFFERENCE = 1e-3  # for derivatives, in unknowns whose standard errors are about 1
THINNEST = 1e-4  # a cloud's least width, as a share of the box
FLOOR = 1e-6  # the least sampling error, in the same units
SEED = 0, 0, 3


def is_symbolic(model: FittedSDE) -> bool:
    return all(function.symbolic for function in model.functions())


def feature_count(data: Snapshots) -> int:
    return len(data.moments) + (2 * data.box.shape[1] if data.counts.min() >= SHAPED else 0)


def inputs_of(model: FittedSDE, data: Snapshots) -> Tensor:
    return torch.cat([data.inputs, data.times[None]]) if model.structure.timed else data.inputs


def pace_of(model: FittedSDE, data: Snapshots) -> float:
    centres = data.moments[: model.structure.dimension]
    return pace(model, torch.cat([centres, inputs_of(model, data)]))


@dataclass(frozen=True)
class Paths:
    """Antithetic pairs of paths from the samples of some snapshots. Every model gets the same
    noise, so the ends are smooth in its parameters."""

    starts: Tensor  # (variables, pairs)
    durations: Tensor  # (pairs,)
    shapes: list[tuple[int, int]]  # for each snapshot, its samples and the pairs from each
    steps: int
    reach: Tensor  # (2, d): f and g are continued as constants beyond it, so that none overflows

    @classmethod
    def of(
        cls, data: Snapshots, model: FittedSDE, origins: Tensor, durations: Tensor, columns: int = 0
    ) -> Paths:
        """Fewer, if they are for a Jacobian with so many columns."""
        effort = Effort.for_model(model)
        most = min(effort.samples, effort.slope_pairs // columns) if columns else effort.samples
        starts, shapes, inputs = [], [], inputs_of(model, data)
        for k in origins.tolist():
            cloud = data.samples[k][:, :most]
            count = cloud.shape[1]
            shapes.append((count, max(1, min(MOST_PAIRS, min(effort.pairs, most) // count))))
            points = torch.cat([cloud, inputs[:, k, None].expand(-1, count)])
            starts.append(points.repeat_interleave(shapes[-1][1], dim=1))
        sizes = torch.tensor([points.shape[1] for points in starts])
        # The error goes as the step's square, and has to stay below the sampling error.
        step = effort.step / min(max(SHAPED, int(data.counts.max())), effort.samples) ** 0.25
        longest = float(data.times.diff()[data.beginnings].max())
        step = max(step / pace_of(model, data), longest / effort.steps)
        steps = 2 * math.ceil(float(durations.max()) / step / 2)
        reach = data.box + data.box.diff(dim=0) * data.box.new_tensor([[-1], [1]])
        return cls(torch.cat(starts, 1), durations.repeat_interleave(sizes), shapes, steps, reach)

    def walk(self, model: FittedSDE, stride: int = 1) -> Iterator[Tensor]:
        """The states, (d, 2, pairs), after each stride of steps. Time runs from 0 to 1."""
        x, inputs = self.starts[:, None].expand(-1, 2, -1).tensor_split([self.reach.shape[1]])
        low, high = self.reach[..., None, None]
        noises = model.coefficients(self.starts[:, :1])[1].shape[1]
        draw, roots, h = wiener(noises, self.starts, SEED), self.durations.sqrt(), 1 / self.steps

        def increment(t: float, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
            later = advanced(inputs, t * self.durations, model.structure.timed)
            points = torch.cat([x.clamp(low, high), later])
            if not len(dw):
                return model.ito_drift(points) * (h * self.durations)
            f, g = model.coefficients(points)
            return f * (h * self.durations) + (g * dw).sum(1)

        for step in range(0, self.steps, stride):
            dw = roots * sum(draw(h) for _ in range(stride))
            x = split(increment, step * h, x, stride * h, torch.stack([dw, -dw], 1))
            yield x

    def ends(self, model: FittedSDE, stride: int) -> list[Tensor]:
        """For each snapshot, (d, 2, samples, pairs)."""
        (last,) = deque(self.walk(model, stride), 1)
        ends = last.split([math.prod(s) for s in self.shapes], dim=2)
        return [end.unflatten(2, shape) for end, shape in zip(ends, self.shapes, strict=True)]


class _Features:
    """φ: the products of uⱼ = zⱼ / √(zⱼ² + 4) to the second degree, and then uⱼ³ and uⱼ⁴, where z
    is whitened by one cloud. They are bounded, since the samples of a cloud with a long tail show
    neither the mean of x² nor its error."""

    def __init__(self, cloud: Tensor, box: Tensor, count: int) -> None:
        width, d = box.diff(dim=0)[0], len(cloud)
        factor = clipped_cholesky(cloud.cov().view(d, d), (THINNEST * width).clamp_min(1e-100))
        self._centre, self._count = cloud.median(1, keepdim=True).values, count
        whitening = torch.linalg.solve_triangular(factor, torch.eye(d).to(factor), upper=False)
        # The mean distance is less swayed by a tail. For a Gaussian it is 0.8 deviations.
        spread = (whitening @ (cloud - self._centre)).abs().mean(1, keepdim=True) / 0.8
        self._whitening = whitening / spread.clamp_min(0.3)
        # Identical samples have no sampling error, but the integration has an error still.
        self.floor = FLOOR * float((self._whitening.diagonal() * width).max())

    def __call__(self, x: Tensor) -> Tensor:
        z = self._whitening @ (x.flatten(1) - self._centre)
        u = (z * (z.square() + 4).rsqrt()).view(x.shape)
        squares = u.square()
        powers = [u, lower_triangle(u[:, None] * u), squares * u, squares.square()]
        return torch.cat(powers)[: self._count]


class CarriedSnapshots(Objective):
    """The method of simulated moments (McFadden, 1989), from each snapshot's samples xₖ:

        rₖ = mean φₖ₊₁(xₖ₊₁) − mean ψₖ(xₖ; θ),    ψₖ(x) = the mean of φₖ₊₁ over paths from x.

    A sample enters rₖ₋₁ by φₖ and rₖ by ψₖ, so their joint covariance over the samples gives
    Cov[r], with the paths' own noise in it. The weights and the step are those of `model`.
    A loss costs samples × steps × 18 to 72 evaluations, and a Jacobian at most about three losses.
    """

    def __init__(
        self, data: Snapshots, model: FittedSDE, model_at: Callable[[Tensor], FittedSDE]
    ) -> None:
        k, q = data.beginnings, feature_count(data)
        paths = (
            len(k) * 2 * min(MOST_PAIRS * int(data.counts.max()), Effort.for_model(model).samples)
        )
        size = 32 * ((q * len(k)) ** 2 + paths * 4 * q)
        require_memory(size, torch.device("cpu"), "These snapshots", "Use fewer states or times.")
        self._model_at = model_at
        self._paths_of = functools.partial(Paths.of, data, model, k, data.times.diff()[k])
        self._paths = self._paths_of()
        clouds = [data.samples[j + 1] for j in k.tolist()]
        self._features = [_Features(cloud, data.box, q) for cloud in clouds]
        observed = [of(cloud) for of, cloud in zip(self._features, clouds, strict=True)]
        self._observed = torch.cat([values.mean(1) for values in observed])

        carried = self._carried(self._paths, model)
        covariance = self._observed.new_zeros(len(k), q, len(k), q)
        for i, (seen, paths_features) in enumerate(zip(observed, carried, strict=True)):
            paths_features = paths_features.nan_to_num(0)
            after, before = _influences(seen), _influences(paths_features.mean((1, 3)))
            # Few samples miss some directions of their scatter, which the paths fill in.
            filling = paths_features.flatten(1).cov() * q / (2 * seen.shape[1] ** 2)
            floor = self._features[i].floor ** 2 * torch.eye(q)
            covariance[i, :, i] = after @ after.T + before @ before.T + filling + floor
            if i and k[i] == k[i - 1] + 1:
                shared = -before @ _influences(observed[i - 1])[:, : before.shape[1]].T
                covariance[i, :, i - 1], covariance[i - 1, :, i] = shared, shared.T
        self._factor = factorise(covariance.view(len(k) * q, -1))

    def loss(self, theta: Tensor) -> float:
        return float(self._misses(self._predicted(self._paths, theta)).square().sum()) / 2

    def linearise(self, theta: Tensor) -> Quadratic:
        """By forward differences, on fewer paths if the unknowns are many."""
        misses = self._misses(self._predicted(self._paths, theta))[:, 0]
        paths = self._paths_of(len(theta))
        trials = [*(theta + DIFFERENCE * torch.eye(len(theta)).to(theta)), theta]
        moved = self._misses(torch.cat([self._predicted(paths, trial) for trial in trials], 1))
        jacobian = (moved[:, :-1] - moved[:, -1:]) / DIFFERENCE
        return Quadratic(float(misses @ misses) / 2, misses @ jacobian, jacobian.T @ jacobian)

    def _carried(self, paths: Paths, model: FittedSDE) -> list[Tensor]:
        """Extrapolated from two steps (Talay and Tubaro, 1990), which gives weak order 2 for any
        noise. At first order, a noise that grows with the state comes out too small."""
        ends = zip(self._features, paths.ends(model, 1), paths.ends(model, 2), strict=True)
        return [2 * of(fine) - of(coarse) for of, fine, coarse in ends]

    def _predicted(self, paths: Paths, theta: Tensor) -> Tensor:
        carried = self._carried(paths, self._model_at(theta))
        return torch.cat([values.flatten(1).mean(1, keepdim=True) for values in carried])

    def _misses(self, predicted: Tensor) -> Tensor:
        misses = predicted - self._observed[:, None]
        return torch.linalg.solve_triangular(self._factor, misses, upper=False)


def _influences(values: Tensor) -> Tensor:
    """Each sample's share in the error of the mean, so that their outer products sum to its
    covariance."""
    count = values.shape[1]
    return (values - values.mean(1, keepdim=True)) / math.sqrt(count * (count - 1))
