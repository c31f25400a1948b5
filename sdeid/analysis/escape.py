"""First escape from an interval: through which end, and how soon."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdeid.analysis.absorbed import Absorbed
from sdeid.analysis.generator import Generator
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Held
from sdeid.errors import SdeidError, is_number, require_count
from sdeid.sde.base import SDE
from sdeid.sde.integrators import RESOLUTION
from sdeid.sde.simulation import Simulator, wiener
from sdeid.sde.structure import advanced
from sdeid.sde.time_scale import pace

NODES = 1001
MAX_STEPS = 200_000
ONLY_DIFFUSIONS = "With jumps or a hidden chain, use sde.committor and sde.passage_time."


@dataclass(frozen=True)
class Escape:
    """`evaluation.escape`."""

    between: list[float]
    over: dict[str, list[float]] = field(default_factory=dict)  # one input's range
    paths: int = 0  # from each of a few starts, for a Monte Carlo check

    def __post_init__(self) -> None:
        _interval(self.between)
        require_count("evaluation.escape.paths", self.paths, least=0, most=10**6)


class Exit(NamedTuple):
    x: NDArray[np.float64]
    probability: NDArray[np.float64]  # of leaving through the lower end first
    time: NDArray[np.float64]  # the mean time to leave through either

    @property
    def through_lower(self) -> NDArray[np.float64]:
        return self.probability

    @property
    def through_upper(self) -> NDArray[np.float64]:
        return 1 - self.probability


def solve_escape(sde: SDE, between: Any, u: Any = None, t: Any = None) -> Exit:
    """From each `x` in the interval: the `probability` of leaving it through its lower end before
    its upper one, and the mean `time` to leave through either. For one state.

    It solves f P′ + ½ G P″ = 0 with P = 1 at the lower end and 0 at the upper, and
    f T′ + ½ G T″ = −1 with T = 0 at both. A timed SDE is frozen at `t`.
    """
    held = Held(sde, u, t)
    if sde.structure.dimension != 1 or not sde.structure.noises:
        raise SdeidError("The escape problem is solved for one noisy state. Use simulate_escape.")
    if held.latent:
        raise SdeidError(ONLY_DIFFUSIONS)
    x, dx = np.linspace(*_interval(between), NODES, retstep=True)
    if any(wall.behind(torch.from_numpy(x)[None]).any() for wall in sde.structure.walls):
        raise SdeidError("The escape interval reaches behind a wall. Use sde.passage_time.")
    # The first and the last node are the ends, where the process is absorbed.
    line = replace(held.structure, angles=(), walls=())
    grid = Grid(line, np.array([[x[0] - dx / 2], [x[-1] + dx / 2]]), NODES)
    steps = np.arange(NODES, dtype=float)
    process = Absorbed(Generator(held, grid), np.minimum(steps, steps[::-1]))
    return Exit(x, process.chance(1.0 * (steps == 0)).clip(0, 1), process.exit_time())


def simulate_escape(
    sde: SDE,
    x0: Any,
    between: Any,
    u: Any = None,
    paths: int = 4000,
    seed: int = 0,
    state: int = 0,
    t: Any = None,
) -> Exit:
    """The same by Monte Carlo from each row of `x0`, for one state of any number.

    A path also leaves with the chance exp(−2 a b / G h) that a Brownian bridge between distances a
    and b touches the end. Without that, crossings within a step are missed, an error of O(√h).
    For a timed SDE the paths start at `t`, and its clock runs on.
    """
    d, (low, high) = sde.structure.dimension, _interval(between)
    if sde.latent:
        raise SdeidError(ONLY_DIFFUSIONS)
    require_count("state", state, least=0, most=d - 1)
    require_count("paths", paths)
    starts = sde.points(np.reshape(x0, (-1, 1)) if d == 1 else np.atleast_2d(x0), u, t)
    if not ((starts[state] > low) & (starts[state] < high)).all():
        raise SdeidError(f"A start is not between {low:g} and {high:g}. Start inside the interval.")
    points = starts.repeat_interleave(paths, dim=1)
    method = sde.default_method
    crossing = (high - low) ** 2 / float(
        sde.coefficients(starts)[1][state].square().sum(0).max() + 1e-300
    )
    h = min(RESOLUTION[method] / pace(sde, starts), crossing / 100) / 2
    lower, times = torch.zeros(points.shape[1]), torch.zeros(points.shape[1]).double()
    inside, generator = torch.arange(points.shape[1]), torch.Generator().manual_seed(seed)

    def touched(before: Tensor, after: Tensor, variance: Tensor) -> Tensor:
        chance = torch.exp(-2 * before.clamp_min(0) * after.clamp_min(0) / (variance + 1e-300))
        return torch.rand(len(chance), generator=generator) < chance

    for step in range(MAX_STEPS):
        variance = sde.coefficients(points)[1][state].square().sum(0) * h
        noise = wiener(sde.structure.noises, points, (seed, step))
        *_, x = Simulator(method, h).walk(sde, points, [0, h], noise)
        below = touched(points[state] - low, x[state] - low, variance)
        left = below | touched(high - points[state], high - x[state], variance)
        lower[inside[below]], times[inside[left]] = 1, (step + 0.5) * h
        points = torch.cat([x, advanced(points[d:], h, sde.structure.timed)])
        points, inside = points[:, ~left], inside[~left]
        if not len(inside):
            means = (values.view(-1, paths).double().mean(1).numpy() for values in (lower, times))
            return Exit(starts[state].numpy(), *means)
    raise SdeidError(f"Some paths had not left by t = {MAX_STEPS * h:.3g}. Narrow the interval.")


def _interval(between: Any) -> tuple[float, float]:
    if np.shape(between) != (2,) or not all(map(is_number, between)) or between[0] >= between[1]:
        raise SdeidError(
            "Give the escape interval, `between`, as [low, high], with low below high."
        )
    return float(between[0]), float(between[1])
