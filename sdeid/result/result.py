"""The result of a fit."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.draws import parameter_uncertainty
from sdeid.analysis.forecasting import Forecaster
from sdeid.analysis.individuals import groups_table, per_track_table
from sdeid.analysis.smoothing import smoothed_table
from sdeid.analysis.uncertainty import Uncertainty
from sdeid.analysis.verdict import Verdict
from sdeid.data.measurements import Measurements, Source
from sdeid.errors import SdeidError, require_count
from sdeid.learners.estimate import Estimate
from sdeid.models.fitted import FittedSDE
from sdeid.models.module import ModuleFunction
from sdeid.result import finding, latent_views, views
from sdeid.result.shown import Shown
from sdeid.result.written import Written, expressions_of
from sdeid.sde.base import SDE
from sdeid.sde.clock import as_times
from sdeid.sde.expressions import Expressions
from sdeid.sde.latent import Latent
from sdeid.sde.structure import Structure
from sdeid.statespace.model import StateSpaceModel
from sdeid.validation import typed

if TYPE_CHECKING:
    from pandas import DataFrame

    from sdeid.figures.overview import Figures


@dataclass(frozen=True)
class Reading:
    """What was read of a recording."""

    notes: tuple[str, ...]
    step: float  # the median
    tracks: int | None = None
    starts: int | None = None
    observations: int | None = None
    shared_motion: dict[str, dict[str, float]] = field(default_factory=dict)  # its G, by state
    digest: str = ""  # of the values


@dataclass(frozen=True, eq=False, repr=False)
class Result(Shown):
    """A fitted SDE, with all that its fit found. The printed text, `summary`, metrics.json and the
    report are views of it. What it does not define itself is its model's."""

    model: FittedSDE  # with the covariance of its parameters
    estimate: Estimate | None = None  # from a likelihood fit
    reading: Reading | None = None  # of a fit to measurements,
    assessment: Assessment | None = None  # and how the model stands against them
    # The run's status, labels and times, and any errors against a true system, as in JSON.
    run: dict[str, Any] = field(default_factory=dict)
    measurements: Measurements | None = field(default=None, metadata={"saved": False})  # to plot

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model":  # as when it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return self.model.default_method

    @property
    def latent(self) -> Latent:  # type: ignore[override]
        return self.model.latent

    @functools.cached_property
    def regimes(self) -> tuple[SDE, ...]:
        """The SDE of each regime or population, with the covariance of its parameters."""
        if self.latent.regimes == 1:
            return (self,)
        assert self.estimate
        return tuple(map(Result, latent_views.regime_models(self.state_space, self.estimate)))

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return (self.model.averaged if self.latent.regimes > 1 else self.model.coefficients)(points)

    def ito_drift(self, points: Tensor) -> Tensor:
        return (
            super().ito_drift(points) if self.latent.regimes > 1 else self.model.ito_drift(points)
        )

    def energies(self, points: Tensor) -> Tensor:
        return self.model.energies(points)

    def force_field(self, points: Tensor) -> Tensor:
        return self.model.force_field(points)

    def potential_field(self, points: Tensor) -> Tensor:
        return self.model.potential_field(points)

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.stratonovich(points)

    @property
    def state_space(self) -> StateSpaceModel:
        estimate = self.estimate or Estimate()
        individuals = estimate.spread.individuals if estimate.spread else None
        return StateSpaceModel(self.model, estimate.observation, individuals)

    @functools.cached_property
    def parameter_uncertainty(self) -> Uncertainty:
        """What `draws` and every interval of a derived quantity come from."""
        if self.model.posterior is None:
            return super().parameter_uncertainty
        estimate = self.estimate or Estimate()

        def drawn(model: StateSpaceModel) -> Result:
            known = Estimate(model.observation, order=estimate.order)
            return Result(model.sde, replace(known, period_errors=estimate.period_errors))

        return parameter_uncertainty(self.state_space, estimate, drawn)

    @property
    def visited(self) -> tuple[tuple[float, ...], ...]:
        return self.assessment.visited if self.assessment else ()

    @property
    def recorded(self) -> Structure:
        """The model's structure, without the velocities and hidden states that it added."""
        return self.model.structure.without_hidden((self.estimate or Estimate()).order == 2)

    def smooth(self, data: Any, dt: float | str | None = None, **reading: Any) -> DataFrame:
        """Every state at each row of the data, given all the rows of its track, with `<state>_sd`.

        The data, `dt` and the keys that say how to read them are as in `sdeid.fit`.
        """
        return smoothed_table(self.state_space, self._read(data, dt, reading).tracks, like=data)

    def plot(
        self, data: Any = None, dt: float | str | None = None, seed: int = 0, **reading: Any
    ) -> Figures:
        """The report's figures, as a dict of Matplotlib figures that a notebook shows.

        They set the model beside the data that it was fitted to, or beside others, read as in
        `sdeid.fit`. A saved model has no data of its own, and without any shows only itself.
        """
        from sdeid.figures.overview import Figures  # late: Matplotlib is slow to import
        from sdeid.figures.scene import Evidence, Scene

        require_count("seed", seed, least=0, most=2**62)
        if data is None and (dt is not None or reading):
            raise SdeidError(f"{next(iter(reading), 'dt')} says how to read data. Give data too.")
        measured = self.measurements if data is None else self._read(data, dt, reading)
        evidence = Evidence(measured, self.forecaster) if measured else None
        return Figures.of(Scene(self, evidence, seed))

    def _read(
        self, data: Any, dt: Any, reading: dict[str, Any], for_fit: bool = True
    ) -> Measurements:
        """An array has the fitted data's step, and a table's columns their roles in the fit."""
        source, structure = typed(Source, reading | {"data": None}, ""), self.recorded
        if dt is None and self.reading and isinstance(data, np.ndarray | Tensor | list):
            dt = self.reading.step
        if {*structure.states, *structure.inputs} <= set(getattr(data, "columns", ())):
            roles = {"state": list(structure.states), "inputs": list(structure.inputs) or None}
            source = replace(source, columns=roles | source.columns)
        return Measurements.of(replace(source, data=data, dt=dt), structure, for_fit)

    def forecast(
        self,
        past: Any,
        times: Any,
        paths: int = 1000,
        seed: int = 0,
        u: Any = None,
        dt: float | str | None = None,
        **reading: Any,
    ) -> np.ndarray:
        """Draws of one track's measurements at these times: (times, paths, recorded states).

        `past` is read as in `sdeid.fit`; an array has the step of the fitted data, unless `dt` is
        given. The times are numbers or dates on its clock. `u` holds the future inputs as in
        `simulate`, and by default their last values.
        """
        tracks = self._read(past, dt, reading, for_fit=False).tracks
        if tracks.starts > 1:
            raise SdeidError(f"The past has {tracks.starts} tracks. Forecast one at a time.")
        instants = as_times(times, self.structure.time_unit)
        return self.forecaster.draws(tracks, instants, paths, seed, u).contiguous().numpy()

    @functools.cached_property
    def forecaster(self) -> Forecaster:
        return Forecaster(self.state_space, self.estimate or Estimate())

    @property
    def per_track(self) -> DataFrame | None:
        """Each track's own constants, with their 95% intervals; None if it has none."""
        spread = self.estimate and self.estimate.spread
        return per_track_table(spread) if spread else None

    @property
    def groups(self) -> DataFrame | None:
        """The medians of those constants in each group, and their ratios to the first group's."""
        spread = self.estimate and self.estimate.spread
        return groups_table(spread) if spread else None

    @property
    def tables(self) -> dict[str, DataFrame]:
        """Those that a run writes as CSV, by name."""
        tables = {"per_track": self.per_track, "groups": self.groups}
        return {name: table for name, table in tables.items() if table is not None}

    def pair_force(self, distance: Any) -> Any:
        raise SdeidError("This model has no pair force. Fit the particles with interacting=true.")

    @property
    def modules(self) -> dict[str, nn.Module]:
        """Copies of the user's own modules, by role, with the fitted parameters."""
        own = [f for f in self.model.functions() if isinstance(f, ModuleFunction)]
        return {function.role: function.fitted_module() for function in own}

    @property
    def remarks(self) -> list[str]:
        """What the data leave open."""
        return views.remarks(self.model, self.estimate or Estimate())

    @functools.cached_property
    def written(self) -> list[Written]:
        return [
            Written.of_model(regime.model, self.regime_title(k), regime.remarks)  # type: ignore[attr-defined]
            for k, regime in enumerate(self.regimes)
        ]

    def expressions(self) -> Expressions:
        """The SymPy matrices `f` (Itô), `g`, `G` and `D`, with all their digits, and their
        `variables`. `sources` has any Hamiltonians or potential. Each regime has its own."""
        self._require_one_regime()
        return expressions_of(self.model).with_plain_symbols()

    @property
    def verdict(self) -> Verdict | None:
        """Whether the model fits its data, with its `text`, `problems`, `cause` and `remedy`."""
        return self.assessment.verdict if self.assessment else None

    @property
    def finding(self) -> list[str]:
        """What kind of process it is, in a few plain sentences."""
        return finding.sentences(self.model, self.estimate or Estimate(), self.assessment)

    @property
    def parts(self) -> list[str]:
        """What was found beside the equation, in sentences."""
        if not self.estimate:
            return []
        mixed = latent_views.sentences(self.state_space, self.estimate)
        return mixed + views.parts(self.model, self.estimate)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """All that a run's metrics.json holds."""
        summary = self.run | {"fitted": views.families(self.model)}
        if reading := self.reading:
            summary |= {"reading": list(reading.notes), "time_unit": self.structure.time_unit}
            summary |= {"step": reading.step, "n_tracks": reading.tracks}
            summary |= {"n_starts": reading.starts, "n_observations": reading.observations}
            summary |= {"shared_motion": reading.shared_motion} if reading.shared_motion else {}
        if self.estimate or self.reading:
            summary |= views.equation_metrics(self.model) | {"description": self.description}
        if self.estimate:
            summary |= views.estimate_metrics(self.model, self.estimate)
            summary |= latent_views.metrics(self.state_space, self.estimate)
        if self.assessment:
            summary |= self.assessment.metrics()
        return views.as_json(summary)
