"""The derived quantities, as methods of true systems and of results. docs/analyses.md has more."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdeid.analysis import entropy, passage, tipping
from sdeid.analysis.barriers import Barrier, barriers
from sdeid.analysis.generator import Unresolved
from sdeid.analysis.held import Array, Held
from sdeid.analysis.landscape import Stationary
from sdeid.analysis.regions import Region
from sdeid.analysis.stable_states import StableState, stable_states
from sdeid.analysis.uncertainty import Quantity, Uncertainty
from sdeid.errors import FitWarning, SdeidError, require_count, unknown
from sdeid.sde.base import SDE
from sdeid.sde.boxes import volume_points
from sdeid.sde.clock import as_times
from sdeid.sde.inputs import as_numbers


class Analysable(SDE):
    """`u` holds one value for each input; those left out have their usual values. An SDE that
    depends on time is frozen at `t`, except for tipping. Regions are inequalities, such as
    "x < -1". `seed` matters only where the answer has to be simulated.
    """

    @property
    def parameter_uncertainty(self) -> Uncertainty:
        """A true system has none."""
        return Uncertainty(lambda z: self)

    @property
    def visited(self) -> tuple[tuple[float, ...], ...]:
        """The first and the last point of the data, if there were any."""
        return ()

    def draws(self, count: int, seed: int = 0) -> list[SDE]:
        """Independent models from the uncertainty of the parameters. A true system is its own."""
        require_count("count", count, most=10**6)
        require_count("seed", seed, least=0)
        return self.parameter_uncertainty.draws(count, seed)

    def potential(
        self, x: Any, u: Any = None, t: Any = None, states: Sequence[str] | None = None
    ) -> Any:
        """−ln of the stationary density, zero at its minimum: (n, d) to (n,). It is infinite where
        the density is too small to resolve. With `states`, or with columns for the recorded states
        alone, it is that of their marginal density."""
        recorded = self.structure.without_hidden(velocities=True).states
        if states is None and as_numbers(x, "The states").shape[-1:] == (len(recorded),):
            states = recorded
        sde, kept = Held(self, u, t), self._indices(states)

        def compute(points: Array) -> Array:
            covered = points if sde.structure.dimension == 1 else None
            try:
                return Stationary.of(sde, covered).marginal(kept).potential(points)
            except Unresolved:
                return Stationary.simulated(sde, kept).potential(points)

        return self._on_rows(x, kept, compute)

    def current(self, x: Any, u: Any = None, t: Any = None) -> Any:
        """The stationary probability current f p − ∇·(G p) / 2: (n, d) to (n, d)."""
        sde = Held(self, u, t)
        sde.require_no_jumps("a local current")
        return self._on_rows(x, self._indices(None), lambda x: Stationary.of(sde).current(x).T)

    def barriers(
        self, u: Any = None, t: Any = None, states: Sequence[str] | None = None
    ) -> list[Barrier]:
        """From each minimum of the potential to each neighbouring one: the pass and its height."""
        kept, stationary = self._indices(states), Stationary.of(Held(self, u, t))
        return barriers(stationary, kept, self.parameter_uncertainty)

    def stable_states(self, u: Any = None, t: Any = None, seed: int = 0) -> tuple[StableState, ...]:
        """The stable zeros of the drift, each with its mean time to reach another."""
        return stable_states(Held(self, u, t), self.parameter_uncertainty, seed)

    def committor(self, x: Any, source: str, target: str, u: Any = None, t: Any = None) -> Any:
        """The chance of reaching the target before the source: (n, d) to (n,)."""
        sde = Held(self, u, t)
        regions = _regions(sde, source, target)
        return self._on_rows(x, self._indices(None), lambda x: passage.committor(sde, x, *regions))

    def passage_time(
        self, source: str, target: str, u: Any = None, t: Any = None, seed: int = 0
    ) -> Quantity:
        """The mean time from arriving in the source to arriving in the target."""
        sde = Held(self, u, t)
        regions = _regions(sde, source, target)
        if self.parameter_uncertainty.rank:
            _warn_if_unvisited(sde, regions)
        return passage.passage_time(sde, *regions, self.parameter_uncertainty, seed)

    def transition_rate(
        self, source: str, target: str, u: Any = None, t: Any = None, seed: int = 0
    ) -> Quantity:
        """Transitions for each unit of time since the source was last visited."""
        return self.passage_time(source, target, u, t, seed).reciprocal()

    def entropy_production(
        self, u: Any = None, t: Any = None, odd: Sequence[str] | None = None, seed: int = 0
    ) -> Quantity:
        """In k_B for each unit of time. The states `odd` change sign when time is reversed; by
        default those are the velocities and the momenta."""
        return entropy.entropy_production(Held(self, u, t), self.parameter_uncertainty, odd, seed)

    def tipping_time(self, x0: Any = None, u: Any = None, t: Any = None) -> Quantity | None:
        """When the stable state nearest to `x0` at time `t` vanishes or turns unstable, or None.

        By default they are those of the data's last row, or the middle of a system's domain at the
        start of its times. A state that vanished within the data gives that time.
        """
        uncertainty = self.parameter_uncertainty
        time = tipping.tipping_time(self._course(x0, u, t), uncertainty)
        if time or x0 is not None or t is not None or not (self.visited and self.structure.timed):
            return time
        first, last = self.visited
        course = self._course(first[: self.structure.dimension], u, first[-1])
        time = tipping.tipping_time(course, uncertainty)
        return time if time and time.value <= last[-1] else None

    def tipping_chance(
        self,
        before: Any,
        target: str | None = None,
        x0: Any = None,
        u: Any = None,
        t: Any = None,
        seed: int = 0,
    ) -> Quantity:
        """The chance that a path from `x0` at time `t` has tipped by a time or a date, whether by
        the bifurcation or by the noise. `target` is the region that counts as tipped."""
        still = replace(self.structure, inputs={}, timed=False)
        region = None if target is None else Region.read(target, still, "target")
        course = self._course(x0, u, t)
        if x0 is None and not self.visited:
            course = course.settled() or course
        end = self._instant(before, "before")
        return tipping.tipping_chance(course, end, region, self.parameter_uncertainty, seed)

    def _course(self, x0: Any, u: Any, t: Any) -> tipping.Course:
        d, timed = self.structure.dimension, self.structure.timed
        middle = [*self.box.mean(0)[:d].tolist(), float(self.box[0, -1])]
        usual = self.visited[-1] if self.visited else middle
        state = np.array(usual[:d]) if x0 is None else as_numbers(x0, "x0").numpy().ravel()
        if state.shape != (d,) or not np.isfinite(state).all():
            raise SdeidError(f"Give x0 one number each for {', '.join(self.structure.states)}.")
        time = (usual[-1] if timed else 0.0) if t is None else self._instant(t, "t")
        return tipping.Course(self, u, time, state.astype(float))

    def _instant(self, time: Any, key: str) -> float:
        times = as_times(time, self.structure.time_unit)
        if times.numel() != 1:
            raise SdeidError(f"Give {key} as one time or one date.")
        return float(times)

    def _indices(self, states: Sequence[str] | None) -> list[int]:
        names = self.structure.states
        chosen = [states] if isinstance(states, str) else dict.fromkeys(states or names)
        for name in chosen:
            if name not in names:
                raise unknown("state", name, names)
        return [names.index(name) for name in chosen]

    def _on_rows(self, x: Any, kept: list[int], compute: Callable[[Array], Array]) -> Any:
        """From one point a row, in the user's kind of array."""
        rows, names = as_numbers(x, "The states"), [self.structure.states[j] for j in kept]
        if rows.ndim not in (1, 2) or rows.shape[-1] != len(kept) or not rows.isfinite().all():
            raise SdeidError(
                f"The states have shape {tuple(rows.shape)}. Give finite numbers of shape "
                f"(n, {len(kept)}), with columns {', '.join(names)}."
            )
        values = compute(torch.atleast_2d(rows).detach().cpu().double().numpy().T)
        values = values if rows.ndim == 2 else values[0]
        return torch.as_tensor(values, device=x.device) if isinstance(x, Tensor) else values


def _regions(sde: Held, source: str, target: str) -> tuple[Region, Region]:
    return Region.read(source, sde.structure, "source"), Region.read(
        target, sde.structure, "target"
    )


def _warn_if_unvisited(sde: Held, regions: Iterable[Region]) -> None:
    points = torch.cat([volume_points(sde.box, 4096), sde.box.T], dim=1).numpy()
    for region in regions:
        if not (region.level(points) <= 0).any():
            message = (
                f"The data never reached {region.text}. The answer extrapolates the fitted "
                "equation, and its interval does not allow for that."
            )
            warnings.warn(message, FitWarning, stacklevel=3)
