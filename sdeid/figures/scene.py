"""What the figures of one model have in common."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from torch import Tensor

from sdeid.analysis.forecasting import Forecaster
from sdeid.analysis.outlook import Outlook
from sdeid.analysis.predictive import PredictiveSimulation, simulate_like
from sdeid.analysis.quantities import Analysable
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.verdict import Checks
from sdeid.data.measurements import Measurements
from sdeid.figures import style
from sdeid.sde.chains import Changes, Populations
from sdeid.sde.clock import SECONDS

DECADES = 2.5  # that the bulk of a positive state must span, to get a logarithmic axis


@dataclass(frozen=True)
class Evidence:
    """A recording, and how a model stands against it. What is not given is worked out on demand."""

    data: Measurements
    forecaster: Forecaster
    assessed: tuple[ResidualDiagnostics, Checks | None] | None = None
    outlook: Outlook | None = None

    @functools.cached_property
    def diagnostics(self) -> ResidualDiagnostics:
        if self.assessed:
            return self.assessed[0]
        return ResidualDiagnostics.of(self.forecaster.fitted, self.data.tracks)

    def checks(self, seed: int) -> Checks | None:
        if self.assessed or not self.diagnostics.model.noise_functions:
            return self.assessed[1] if self.assessed else None
        return Checks.of(self.diagnostics, self.forecaster.estimate.converged, seed)


@dataclass(frozen=True)
class Scene:
    sde: Analysable
    evidence: Evidence | None = None
    seed: int = 0

    @property
    def variables(self) -> tuple[str, ...]:
        """What each regime's f and G depend on. A change of regime alone needs no time."""
        structure = self.sde.structure
        steady = isinstance(self.sde.latent.chain, Changes) and not (
            structure.trend or structure.forcing
        )
        return structure.variables[:-1] if steady else structure.variables

    @property
    def varies_in_time(self) -> bool:
        return self.sde.structure.timed and self.variables == self.sde.structure.variables

    @functools.cached_property
    def visited(self) -> Tensor:
        """Where the data were, in the model's own variables: (variables, n)."""
        assert self.evidence
        diagnostics = self.evidence.diagnostics
        known = diagnostics.model.structure.variables  # with those of individuals
        return diagnostics.visited[[known.index(name) for name in self.sde.structure.variables]]

    @functools.cached_property
    def simulation(self) -> PredictiveSimulation:
        assert self.evidence
        return simulate_like(self.evidence.diagnostics, self.seed)

    @functools.cached_property
    def logarithmic(self) -> list[bool]:
        """For each variable, whether its axis is."""
        flags = [False] * len(self.sde.structure.variables)
        for j, values in enumerate(self.evidence.data.tracks.states if self.evidence else ()):
            low, high = np.nanquantile(values[:: 1 + len(values) // 10_000], [0.05, 0.95])
            flags[j] = bool(high > 10**DECADES * low and not (values <= 0).any())
        return flags

    def spaced(self, j: int, low: float, high: float, count: int) -> np.ndarray:
        """Values of a variable that are evenly spaced on its axis."""
        spacing = np.geomspace if self.logarithmic[j] and low > 0 else np.linspace
        return spacing(low, high, count)

    def label(self, j: int) -> str:
        """Of a variable, as the file has it."""
        structure = self.sde.structure
        name = structure.variables[j]
        if structure.timed and j == len(structure.variables) - 1:
            return self.timed("time")
        return self.evidence.data.labels.get(name, name) if self.evidence else name

    def timed(self, quantity: str) -> str:
        unit = self.sde.structure.time_unit
        return f"{quantity} ({unit})" if unit else quantity

    def instant(self, time: float) -> str:
        """To the digits that tell it from the other times of the model."""
        if self.evidence and self.evidence.data.dated:
            seconds = time * SECONDS[self.sde.structure.time_unit]
            by_day = self.sde.structure.time_unit == "days"
            return str(np.datetime64(round(seconds), "s").astype("M8[D]" if by_day else "M8[m]"))
        span = min([float(self.sde.box[:, -1].diff()), *self.sde.structure.forcing]) or 1
        return f"t = {round(time, 2 - math.floor(math.log10(span))) + 0.0:.12g}"

    def regime_name(self, k: int) -> str:
        kind = "population" if isinstance(self.sde.latent.chain, Populations) else "regime"
        return f"{kind} {k}" if self.sde.latent.regimes > 1 else "model"

    def clock_axis(self, panel: Axes) -> float:
        """Label a panel's x with the data's own clock. Return the factor on times drawn there."""
        if not (self.evidence and self.evidence.data.dated):
            panel.set_xlabel(self.timed("time"))
            return 1.0
        locator = dates.AutoDateLocator(minticks=2, maxticks=6)
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        panel.set_xlabel("date")
        return SECONDS[self.sde.structure.time_unit] / SECONDS["days"]

    def state_axis(self, axis: Any, j: int) -> None:
        """Label an axis with a variable, and give it that variable's scale and walls."""
        axis.set_label_text(self.label(j))
        if self.logarithmic[j]:
            style.log_axis(axis)
        line = axis.axes.axvline if axis.axis_name == "x" else axis.axes.axhline
        for wall in self.sde.structure.walls:
            if wall.state == j:
                line(wall.position, label="wall", **style.WALL)
