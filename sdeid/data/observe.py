"""Observe a simulated SDE according to a design."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.moments import Moments, summarised
from sdeid.data.tracks import Tracks
from sdeid.resources import require_memory
from sdeid.sde.base import SDE
from sdeid.sde.boxes import contains
from sdeid.sde.simulation import Forcing, Noise, Simulator, diverged, end_diverged, wiener
from sdeid.sde.structure import advanced
from sdeid.sde.time_scale import local_rates

Data = Tracks | Moments
Seed = tuple[int, ...]

RUNAWAY = 0.25  # how far outside the domain, as a share of its width
RESOLVED = 0.5  # the longest graded horizon, in the time scales of its start
MOST_HALVINGS = 10


def require_room(design: Design, dimension: int, device: torch.device) -> None:
    values = len(design.times) * dimension * design.starts
    if design.reduced:
        size = 200 * values * dimension**2 + 500 * design.paths * dimension**2
    else:
        # The states with the learner's working copies, and each row's time.
        size = (24 * values + 9 * len(design.times) * design.starts) * design.paths
    what = f"{design.starts:,} starts with {design.paths:,} paths each"
    require_memory(size, device, what, "Lower sampler.budget or design.paths.")


def observe(
    sde: SDE,
    starts: Tensor,
    design: Design,
    simulator: Simulator,
    seed: Seed,
    forcing: Forcing | None = None,
) -> Data:
    """Simulate the design's paths from each of `starts`, (variables, n).

    A reduced design keeps only each cloud's moments, so memory does not grow with the paths.
    An interval is a gap for all the paths of a start if one of them hit a wall or had diverged.
    """
    if design.graded or design.common_noise:
        return _in_parts(sde, starts, design, simulator, seed, forcing)
    d, count, times = sde.structure.dimension, starts.shape[1], design.times
    simulator = simulator.suited_to(sde, starts, times, forcing)
    single = design.reduced and _single_precision_will_do(sde, starts, simulator, times)
    gaps = torch.zeros(count, len(times), dtype=torch.bool, device=starts.device)
    lost = starts.new_zeros(count)  # the share of each start's paths that diverged
    errors: dict[int, Noise] = {}  # of the measurement, for each chunk
    moments = [(d, count), (d, d, count), (d, count)]
    shapes = moments + moments if design.reduced else [(d, design.paths, count)]
    kept = [starts.new_empty(*shape, len(times)) for shape in shapes]

    def keep(part: slice, index: int, cloud: Tensor, hit: Tensor | None) -> None:
        if hit is not None:
            gaps[part, index] = hit.any(-1)
        if design.noise:
            if not index:
                errors[part.start] = wiener(d, cloud, (*seed, part.start, 2))
            cloud = cloud + errors[part.start](design.noise**2)
        summaries = summarised(cloud) if design.reduced else [cloud.mT]
        for store, values in zip(kept, summaries, strict=True):
            store[..., part, index] = values
        if design.reduced and index == len(times) - 1:
            lost[part] = diverged(cloud).to(lost).mean(-1)

    points = starts.float() if single else starts
    simulator.spread(sde, points, times, seed, keep, design.paths, design.perturbation, forcing)
    if not design.reduced:
        return _tracks(sde, starts, design, kept[0], gaps, forcing)
    means, covariances, thirds = kept[:3]
    if lost.any() or diverged(thirds).any():
        deviations = covariances.diagonal().movedim(-1, 0).sqrt()
        gaps |= _runaway(sde, torch.stack([means - deviations, means + deviations], dim=1))
    return Moments.of(tuple(times), kept, starts[d:], gaps[:, 1:], design.paths, float(lost.mean()))


def horizons(sde: SDE, starts: Tensor, design: Design) -> Tensor:
    """Each start's horizon. A graded one is halved until it resolves the motion there."""
    usual = torch.full(starts.shape[1:], design.horizon, dtype=torch.float64)
    if not design.graded:
        return usual
    excess = (local_rates(sde, starts.cpu()) * design.horizon / RESOLVED).nan_to_num(1, 1)
    return usual / 2 ** excess.log2().ceil().clamp(0, MOST_HALVINGS)


def _in_parts(
    sde: SDE,
    starts: Tensor,
    design: Design,
    simulator: Simulator,
    seed: Seed,
    forcing: Forcing | None,
) -> Data:
    """Observe both halves of the starts with one seed, or the starts of each horizon in turn."""
    plain = replace(design, graded=False, common_noise=False)
    if design.common_noise:
        simulator = simulator.suited_to(sde, starts, design.times, forcing)
        parts = [(half, plain, seed) for half in starts.chunk(2, dim=1)]
    else:
        each = horizons(sde, starts, design)
        parts = [
            (starts[:, each == h], replace(plain, horizon=h), (*seed, 0, 0, k) if k else seed)
            for k, h in enumerate(each.unique().flip(0).tolist())
        ]
    observed = (observe(sde, some, own, simulator, key, forcing) for some, own, key in parts)
    data = functools.reduce(joined, observed)
    assert isinstance(data, Tracks)
    return replace(data, design=design)


def scheduled_inputs(system: SDE) -> Forcing | None:
    """Makes the inputs that are formulas in t follow them."""
    if not system.schedule:
        return None

    def forcing(held: Tensor, part: slice, row: int, t: float) -> Tensor:
        clock = held[-1] if system.structure.timed else torch.full_like(held[0], t)
        rows = held.clone()
        for name, formula in system.schedule.items():
            rows[list(system.structure.inputs).index(name)] = formula(clock)
        return rows

    return forcing


def joined(data: Data, more: Data) -> Data:
    """Two simulations of one design, as if all their starts had been given at once."""
    if isinstance(data, Moments):
        assert isinstance(more, Moments)
        return data.joined(more)
    assert data.design is not None
    shape = (data.design.paths, -1)

    def both(name: str) -> Tensor:
        parts = [getattr(tracks, name).unflatten(-1, shape) for tracks in (data, more)]
        return torch.cat(parts, dim=-1).flatten(-2)

    return replace(
        data, times=both("times"), states=both("states"), inputs=both("inputs"), first=both("first")
    )


def share_diverged(data: Data) -> float:
    if isinstance(data, Moments):
        return data.diverged
    assert data.design is not None
    length = len(data.design.times)
    return float(data.states[0, length - 1 :: length].isnan().double().mean())


def _tracks(
    sde: SDE, starts: Tensor, design: Design, states: Tensor, gaps: Tensor, forcing: Forcing | None
) -> Tracks:
    """From states (d, paths, starts, times). The rows hold one path of every start and then the
    next, so that any long stretch of them covers the domain."""
    structure, times = sde.structure, design.times
    end_diverged(states.movedim(-1, 0))
    if states[0, ..., -1].isnan().any():
        gaps |= _runaway(sde, states)
    gaps[:, 0] = True
    held = starts[len(states) :, :, None]
    origin = float(sde.box[0, -1]) if structure.timed else 0.0
    clock = starts.new_tensor(times) + (held[-1] - origin if structure.timed else 0)
    if forcing:
        rows = [
            forcing(advanced(held, t, structure.timed), slice(None), row, t)
            for row, t in enumerate(times)
        ]
        held = torch.cat(rows, dim=2)
    shape = states.shape[1:]
    inputs = held[: len(structure.inputs), None].expand(-1, *shape)
    clock, first = clock.expand(shape).flatten(), gaps.expand(shape).flatten()
    return Tracks(clock, states.flatten(1), inputs.flatten(1), first, origin=origin, design=design)


def _runaway(sde: SDE, states: Tensor) -> Tensor:
    """For states (d, paths, starts, times): whether a start has lost a path by each time.

    A path that is about to diverge has values which the step no longer resolves. So once any has
    diverged, a path counts as lost when it is well outside the domain.
    """
    near = contains(sde.box[:, : len(states)].to(states), states.flatten(1), slack=RUNAWAY)
    return (~near).view(states.shape[1:]).any(0).cumsum(1) > 0


def _single_precision_will_do(
    sde: SDE, starts: Tensor, simulator: Simulator, times: list[float]
) -> bool:
    """Whether every state, and the time, moves by thousands of rounding errors in one step."""
    if not simulator.step:  # a black box
        return False
    h = min(simulator.step, times[1])
    if sde.structure.timed and h < 1e-3 * (float(starts[-1].abs().max()) + times[-1]):
        return False
    f, g = sde.coefficients(starts)
    move = (f.abs() * h + g.norm(dim=1) * math.sqrt(h)).mean(1)
    size = starts[: len(f)].abs().amax(1)
    in_range = (move > 1e-10) & (size < 1e10)  # cubes must fit too
    return bool(g.numel() and ((move > 1e-3 * size) & in_range).all())
