"""The stationary density."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdeid.analysis import landscape
from sdeid.analysis.generator import Unresolved
from sdeid.analysis.held import Array, Held
from sdeid.errors import SdeidError, require_count, require_positive
from sdeid.resources import chunks, parallel_map
from sdeid.sde.base import SDE
from sdeid.sde.boxes import EDGE, contains, volume_points
from sdeid.sde.chains import Populations
from sdeid.sde.definition import read_box
from sdeid.sde.simulation import Simulator, wiener
from sdeid.sde.time_scale import pace
from sdeid.sde.views import frozen

SNAPSHOTS = 500
BURN_IN = 0.25  # the share of the duration that is not recorded
CHUNK = 8192


@dataclass(frozen=True)
class Density:
    """`evaluation.density`."""

    box: dict[str, list[float]]  # of the first one or two states
    at: dict[str, list[float]] = field(default_factory=dict)  # values of one input
    scan: int = 0  # so many values across that range, in search of a P-bifurcation
    bins: int = 24
    paths: int = 4000
    duration: float | None = None  # by default, 200 times the time scale
    step: float | None = None

    def __post_init__(self) -> None:
        require_count("evaluation.density.scan", self.scan, least=0, most=1000)
        require_count("evaluation.density.bins", self.bins, least=4, most=1000)
        require_count("evaluation.density.paths", self.paths, least=2, most=10**7)
        if self.duration is not None:
            require_positive("evaluation.density.duration", self.duration)


class Stationary(NamedTuple):
    edges: list[NDArray[np.float64]]
    values: NDArray[np.float64]  # the mean density in each bin
    noise: float  # the relative L2 size of its error: Monte Carlo's, or a coarser grid's
    beyond: float  # the share of the density outside the SDE's own box


def stationary_density(
    sde: SDE, settings: Density, u: Any = None, seed: int = 0, t: Any = None
) -> Stationary:
    """Of the first one or two states: from the generator where a grid resolves it, else by
    simulation. An angle's density repeats, and sums to one over each turn.

    A timed SDE has none, so this is the density of the SDE frozen at `t`. The real one follows it
    only if the time dependence is slow.
    """
    sde = frozen(sde, t)
    if not isinstance(settings, Density):
        raise SdeidError("Give the settings as Density(box={state: [low, high]}, ...).")
    box = read_box(settings.box, sde.structure.states[:2], "box")
    edges = [np.linspace(low, high, settings.bins + 1) for low, high in box.T.tolist()]
    cell = math.prod(edge[1] - edge[0] for edge in edges)
    if not isinstance(sde.latent.chain, Populations):  # a mixture of those is simulated
        with contextlib.suppress(Unresolved):
            solved = landscape.Stationary.of(Held(sde, u))
            fine, rough = (_binned(one, edges) for one in (solved.fine, solved.rough))
            noise = float(np.linalg.norm(fine - rough) / (np.linalg.norm(fine) + 1e-300))
            outside = _outside(sde, sde.points(solved.fine.grid.nodes.T, u)).numpy()
            return Stationary(edges, fine / cell, noise, max(solved.fine.shares @ outside, 0.0))
    first, second, beyond = _simulate(sde, box, settings, u, seed)
    noise = float(np.linalg.norm(first - second) / np.linalg.norm(first + second))
    return Stationary(edges, (first + second) / cell, noise, beyond)


def _binned(whole: landscape.Landscape, edges: list[Array]) -> Array:
    """The probability of each bin, from a spline through the cumulative one."""
    own = whole.marginal(list(range(len(edges))))
    grid, shares = own.grid, own.shares.reshape(own.grid.shape)
    for j, ((low, high), edge) in enumerate(zip(grid.box.T, edges, strict=True)):
        totals = np.insert(np.moveaxis(shares, j, -1).cumsum(-1), 0, 0, axis=-1)
        turns = (edge - low) // (high - low) if grid.periodic[j] else 0
        spline = scipy.interpolate.CubicSpline(
            np.linspace(low, high, grid.side + 1), totals, axis=-1
        )
        totals = spline((edge - turns * (high - low)).clip(low, high)) + turns * totals[..., -1:]
        shares = np.moveaxis(np.diff(totals), -1, j)
    return shares.clip(0)


def _outside(sde: SDE, points: Tensor) -> Tensor:
    """Which points are beyond the SDE's box. An angle is not, if any of its images is within."""
    return ~contains(sde.box, _in_turn(sde, points, sde.box[0]), EDGE)


def _in_turn(sde: SDE, points: Tensor, lows: Tensor) -> Tensor:
    """With each of the first states that is an angle in the turn that starts at its low."""
    points, structure = points.clone(), sde.structure
    for j, name in enumerate(structure.states[: len(lows)]):
        if name in structure.angles:
            points[j] = lows[j] + (points[j] - lows[j]) % structure.period(name)
    return points


def _simulate(
    sde: SDE, box: Tensor, settings: Density, u: Any, seed: int
) -> tuple[Any, Any, float]:
    """Histograms of two independent halves of the paths, and the share outside the SDE's box."""
    d, bins = sde.structure.dimension, settings.bins
    shape = (bins,) * box.shape[1]
    region = torch.cat([box, sde.box[:, 2:d]], dim=1)
    inner = region.mean(0) + (region - region.mean(0)) / 2
    starts = sde.points(volume_points(inner, settings.paths).T, u)
    duration = settings.duration or 200 / pace(sde, starts)
    times = [0, *np.linspace(BURN_IN * duration, duration, SNAPSHOTS).tolist()]
    # One scheme for every SDE, so that a comparison shows the models and not the integrators.
    simulator = Simulator("split", settings.step).suited_to(sde, starts, times)
    # Snapshots fall on whole steps, or each interval would be cut into shorter ones.
    assert simulator.step
    steps = np.unique(np.round(np.array(times) / simulator.step))
    times = (steps * simulator.step).tolist()

    def count(part: slice) -> tuple[Tensor, float]:
        points = starts[:, part]
        counts, outside = torch.zeros(math.prod(shape), dtype=torch.float64), 0.0
        noise = wiener(sde.structure.noises, points, (seed, part.start))
        with torch.inference_mode():
            walk = simulator.walk(sde, points, times, noise)
            next(walk)
            for x in walk:
                cells = (
                    (_in_turn(sde, x[:2], box[0]) - box[0, :, None]) / box.diff(dim=0).T * bins
                ).floor()
                *row, column = cells[:, ((cells >= 0) & (cells < bins)).all(0)].long()
                counts = counts + torch.bincount(sum(row) * bins + column, minlength=len(counts))
                outside += float(_outside(sde, torch.cat([x, points[d:]])).sum())
        return counts, outside

    pairs = len(chunks(settings.paths, 2 * CHUNK, box.device))
    parts = chunks(settings.paths, -(-settings.paths // (2 * pairs)), box.device)
    counts, outside = zip(*parallel_map(count, parts, box.device), strict=True)
    total = settings.paths * (len(times) - 1)
    first, second = ((torch.stack(counts[k::2]).sum(0) / total).view(shape).numpy() for k in (0, 1))
    if not first.any():
        raise SdeidError("No path stays in evaluation.density.box. Widen it, or check the system.")
    return first, second, sum(outside) / total
