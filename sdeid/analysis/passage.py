"""Committors and passage times between regions."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from sdeid.analysis import splitting
from sdeid.analysis.absorbed import Absorbed
from sdeid.analysis.domain import (
    MOST_ROUNDS,
    Solved,
    Unconfined,
    enclosing,
    first_box,
    grown,
    refined,
)
from sdeid.analysis.generator import Generator, Unresolved
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.analysis.regions import Region
from sdeid.analysis.uncertainty import INFINITE, Quantity, Uncertainty
from sdeid.errors import SdeidError
from sdeid.sde.base import SDE

Level = Callable[[Array], Array]
ROUND_TRIPS = 6  # between the regions, after which a path has forgotten where it began


def committor(sde: Held, x: Array, source: Region, target: Region) -> Array:
    """The chance of reaching the target before the source: L q = 0 between them."""
    sde.require_noise("committor")
    box, levels = box_with(sde, [source, target], x), (source.level, target.level)
    x = _in_turn(sde, box, x)
    between = (source.level(x) > 0) & (target.level(x) > 0)
    chances, starts = (target.level(x) <= 0).astype(float), x[:, between]

    def either(grid: Grid) -> Absorbed:
        return Absorbed(Generator(sde, grid), np.minimum(*_on(grid, *levels)))

    def mass(grid: Grid) -> Array:
        process = either(grid)
        return process.occupation(process.generator.starting_at(starts))

    def solve(grid: Grid) -> Array:
        process = either(grid)
        return process.at(process.chance(1.0 * (target.level(grid.nodes) <= 0)), starts)

    def distance(solved: Solved) -> float:
        return 2 * float(np.sqrt(np.mean((solved.values - solved.rough_values) ** 2)))

    if between.any():
        try:
            with contextlib.suppress(Unconfined):  # paths that wander far still come back
                box = _up_to(sde, box, starts, lambda x: np.minimum(levels[0](x), levels[1](x)))
                box = enclosing(sde, box, mass)
            chances[between] = refined(sde, box, solve, distance, least=2).values.clip(0, 1)
        except Unresolved:
            chances[between] = splitting.committor(sde, starts, *_turning(sde, box, *levels))
    return chances


def passage_time(
    sde: Held, source: Region, target: Region, uncertainty: Uncertainty, seed: int = 0
) -> Quantity:
    """The mean time from arriving in the source, coming from the target, to arriving there again.

    It is the solution of L T = −1, averaged over the places of arrival. Those are found by sending
    a distribution to and fro. Its reciprocal is the rate of transition path theory.
    """
    sde.require_noise("passage time")
    box = box_with(sde, [source, target])
    start = _doorstep(sde, box, source, target)

    def mean_time(generator: Generator) -> float:
        grid = generator.grid
        back, there = (
            Absorbed(generator, level) for level in _on(grid, source.level, target.level)
        )
        arrivals = generator.starting_at(start)
        with contextlib.suppress(Unresolved):  # there may be no way back
            for _ in range(ROUND_TRIPS):
                arrivals = back.arrivals(there.arrivals(arrivals))
        return float(arrivals @ there.exit_time())

    try:
        return timed_on_grid(sde, box, start, target.level, mean_time, uncertainty)
    except Unresolved:
        home, goal = _turning(sde, box, source.level, target.level)
        return splitting.passage_time(sde, start, home, goal, uncertainty, seed)


def timed_on_grid(
    sde: Held,
    box: Array,
    start: Array,
    target: Level,
    mean_time: Callable[[Generator], float],
    uncertainty: Uncertainty,
) -> Quantity:
    """A `mean_time` of paths that go from about `start` to the target, with its interval."""

    def mass(grid: Grid) -> Array:
        process = Absorbed(Generator(sde, grid), _on(grid, target)[0])
        return process.occupation(process.generator.starting_at(start))

    def distance(solved: Solved) -> float:
        fine, rough = solved.values[0], solved.rough_values[0]
        return abs(math.log(fine / rough)) if fine > 0 and rough > 0 else math.inf

    try:
        box = enclosing(sde, _up_to(sde, box, start, target), mass)
    except Unconfined:
        return INFINITE
    solved = refined(sde, box, lambda grid: np.array([mean_time(Generator(sde, grid))]), distance)
    value = solved.values[0]

    def of_model(model: SDE) -> float:
        try:
            time = mean_time(Generator(sde.like(model), solved.rough, sde.wells))
        except Unresolved:
            return math.inf
        return time * value / solved.rough_values[0] if time > 0 else math.inf

    return Quantity.spanning(value, *(uncertainty.ends(of_model) if uncertainty.rank else [value]))


def box_with(sde: Held, regions: list[Region], covered: Array | None = None) -> Array:
    """A box that reaches into each of the regions, which must not overlap."""
    box = first_box(sde, covered)
    angles = np.isin(sde.structure.states, sde.structure.angles)
    for _ in range(MOST_ROUNDS):
        # An angle runs over the turn of the SDE's box, or else from zero.
        for trial in (box, np.where(angles, box - box[0], box)):
            x = splitting.probes(trial)
            inside = np.array([region.level(x) <= 0 for region in regions])
            if inside.any(1).all():
                if (inside.sum(0) > 1).any():
                    raise SdeidError("The source and the target overlap. Move them apart.")
                # The boundary of a region may have only just come in.
                return trial if inside.mean(1).min() > 0.02 else grown(sde, trial, 0.3)
        box = grown(sde, box)
    empty = regions[int(inside.any(1).argmin())]
    raise SdeidError(f"No state that paths can reach has {empty.text}. Check it, or widen it.")


def _up_to(sde: Held, box: Array, starts: Array, level: Level) -> Array:
    """Without any large part of the box that lies deep in an absorbing region."""
    for _ in range(MOST_ROUNDS):
        x, widths = splitting.probes(box), box[1] - box[0]
        free = np.hstack([x[:, level(x) > 0], starts])
        margin = np.ptp(free, axis=1) / 10 + widths / 100
        tight = np.stack([free.min(1) - margin, free.max(1) + margin]).clip(*box)
        shrinks = (tight[1] - tight[0] < widths / 2) & ~np.isin(
            sde.structure.states, sde.structure.angles
        )
        if not shrinks.any():
            break
        box = np.where(shrinks, tight, box)
    return box


def _doorstep(sde: Held, box: Array, source: Region, target: Region) -> Array:
    """A state in the source, (d, 1): a well if it holds one, else central and near the target."""
    wells = _in_turn(sde, box, sde.wells)
    if (held := source.level(wells) <= 0).any():
        return wells[:, held][:, :1]
    x = splitting.probes(box)
    x, goal = x[:, source.level(x) <= 0], x[:, target.level(x) <= 0].mean(1, keepdims=True)
    return x[:, [np.square((x - goal).T / (box[1] - box[0])).sum(1).argmin()]]


def _in_turn(sde: Held, box: Array, x: Array) -> Array:
    """With each angle in the box's turn."""
    angles = np.isin(sde.structure.states, sde.structure.angles)[:, None]
    low, high = box[..., None]
    return np.where(angles, low + (x - low) % (high - low), x)


def _turning(sde: Held, box: Array, *levels: Level) -> list[Level]:
    """For paths whose angles go round and round."""
    return [lambda x, level=level: level(_in_turn(sde, box, x)) for level in levels]  # type: ignore[misc]


def _on(grid: Grid, *levels: Level) -> list[Array]:
    values = [level(grid.nodes) for level in levels]
    if not all((some <= 0).any() for some in values):
        raise Unresolved
    return values
