"""Where a model rests, and for how long."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from sdeid.analysis import splitting
from sdeid.analysis.absorbed import Absorbed
from sdeid.analysis.domain import first_box
from sdeid.analysis.equilibria import linearised
from sdeid.analysis.generator import Generator, Unresolved
from sdeid.analysis.held import Array, Held
from sdeid.analysis.passage import timed_on_grid
from sdeid.analysis.predictive import CORE, residence_times, simulate_like
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.uncertainty import Quantity, Uncertainty
from sdeid.errors import SdeidError

QUICK_WORK = (
    120  # wells × parameters × states², up to which a fit gives escape times their intervals
)


@dataclass(frozen=True)
class StableState:
    state: tuple[float, ...]
    escape_time: float | None  # the mean time to reach another, where one was found
    # The 95% intervals, where they are known.
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    escape_low: float | None = None
    escape_high: float | None = None

    @property
    def escape(self) -> Quantity | None:
        if self.escape_time is None:
            return None
        ends = (self.escape_low, self.escape_high)
        return Quantity.spanning(self.escape_time, *(e or self.escape_time for e in ends))

    def with_escape(self, time: Quantity) -> "StableState":
        if math.isinf(time.value):
            return self
        return replace(self, escape_time=time.value, escape_low=time.low, escape_high=time.high)


def stable_states(sde: Held, uncertainty: Uncertainty, seed: int = 0) -> tuple[StableState, ...]:
    """The stable zeros of the Itô drift in the box, each with its mean time to reach another."""
    sde.require_one_regime("stable states")
    states = _located(sde, uncertainty)
    if len(states) < 2 or not sde.structure.noises:
        return states
    return tuple(s.with_escape(_escape(sde, k, uncertainty, seed)) for k, s in enumerate(states))


def quick_stable_states(
    diagnostics: ResidualDiagnostics, uncertainty: Uncertainty, seed: int
) -> tuple[StableState, ...]:
    """What every fit reports, at the inputs' usual values; none with time dependence or regimes.

    Escape times that would take long to solve for are counted in a simulation, with no interval.
    """
    structure = diagnostics.model.structure
    if structure.timed or diagnostics.model.latent.regimes > 1:
        return ()
    sde = Held(diagnostics.model)
    states = _located(sde, uncertainty)
    if len(states) < 2 or not diagnostics.model.noise_functions:
        return states
    if structure.dimension + bool(sde.latent) <= 2:
        work = len(states) * uncertainty.rank * (structure.dimension + bool(sde.latent)) ** 2
        cheap = work <= QUICK_WORK
        known = uncertainty if cheap else replace(uncertainty, rank=0)
        with contextlib.suppress(SdeidError), warnings.catch_warnings(action="ignore"):
            times = [_escape(sde, k, known, None) for k in range(len(states))]
            states = tuple(map(StableState.with_escape, states, times))
            if known.rank:
                return states
            return tuple(replace(s, escape_low=None, escape_high=None) for s in states)
    if structure.inputs or structure.angles:
        return states
    simulation, wells = simulate_like(diagnostics, seed), torch.from_numpy(sde.wells)
    gap, spread = simulation.tracks.usual_step, diagnostics.visited.std(1)
    counted = residence_times(simulation.states, gap, wells, spread)
    pairs = zip(states, counted, strict=True)
    return tuple(replace(s, escape_time=time if time < math.inf else None) for s, time in pairs)


def _located(sde: Held, uncertainty: Uncertainty) -> tuple[StableState, ...]:
    """To first order, a change of the drift moves an equilibrium by −(∇f)⁻¹ δf."""
    wells, widths = torch.from_numpy(sde.wells), sde.box.diff(dim=0)[0]
    if not wells.numel():
        return ()
    inverses, singular = torch.linalg.inv_ex(linearised(sde.ito_drift, wells, widths)[1])
    if singular.any():  # a whole line of states is at rest, as under friction alone
        return ()

    def moved(model: Held) -> Array:
        return (wells.T - (inverses @ model.ito_drift(wells).T[..., None])[..., 0]).numpy()

    digits = [4 - math.floor(math.log10(width)) for width in widths.tolist()]

    def rounded(state: Array) -> tuple[float, ...]:
        return tuple(round(x, k) + 0.0 for x, k in zip(state.tolist(), digits, strict=True))

    reach = np.zeros_like(sde.wells.T)
    if uncertainty.rank:
        reach = np.diff(uncertainty.linear_ends(lambda m: moved(sde.like(m))), axis=0)[0] / 2
    return tuple(
        StableState(rounded(x), None, rounded(x - half), rounded(x + half))
        for x, half in zip(sde.wells.T, reach, strict=True)
    )


def _escape(sde: Held, k: int, uncertainty: Uncertainty, seed: int | None) -> Quantity:
    """From the well k. Without a seed, what no grid resolves is not simulated."""
    start, target = sde.wells[:, [k]], _others(sde, k)

    def mean_time(generator: Generator) -> float:
        grid = generator.grid
        process = Absorbed(generator, target(grid.nodes))
        return float(generator.starting_at(start) @ process.exit_time())

    try:
        return timed_on_grid(sde, first_box(sde), start, target, mean_time, uncertainty)
    except Unresolved:
        if seed is None:
            raise
        return splitting.passage_time(sde, start, None, target, uncertainty, seed)


def _others(sde: Held, k: int) -> Callable[[Array], Array]:
    """The level of the region in which a path has reached another well. With one state that is the
    neighbour itself, and with more a ball around it."""
    others = [j for j in range(sde.wells.shape[1]) if j != k]
    if sde.structure.dimension > 1:
        return functools.partial(_beyond_core, sde, others)
    home, apart = sde.wells[0, k], sde.wells[0, others] - sde.wells[0, k]
    if not sde.structure.angles:
        left, right = apart[apart < 0].max(initial=-np.inf), apart[apart > 0].min(initial=np.inf)
        return lambda x: np.minimum(x[0] - home - left, right - x[0] + home)
    period = sde.structure.period(sde.structure.states[0])
    ahead, behind = (apart % period).min(), (-apart % period).min()
    middle, half = home + (ahead - behind) / 2, 0.495 * (ahead + behind)
    return lambda x: half - np.abs((x[0] - middle + period / 2) % period - period / 2)


def _beyond_core(sde: Held, wells: list[int], x: Array) -> Array:
    """The distance from the nearest of these wells, less a share of that well's from the next."""

    def distances(x: Array) -> Array:
        apart = sde.structure.wrapped(torch.from_numpy(x[:, None] - sde.wells[..., None])).numpy()
        return np.linalg.norm(apart / sde.box.diff(dim=0).numpy().T[..., None], axis=0)

    radii = CORE * np.sort(distances(sde.wells), axis=1)[:, 1:2]
    return (distances(x) - radii)[wells].min(0)
