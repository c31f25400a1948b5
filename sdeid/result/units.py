"""The results of fits to many units: a network of states, or interacting particles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from sdeid.analysis.forecasting import Forecaster
from sdeid.analysis.uncertainty import Uncertainty
from sdeid.chance import Z95
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.estimate import Estimate
from sdeid.models.fitted import FittedSDE
from sdeid.models.network import NetworkModel
from sdeid.models.particles import ParticleModel
from sdeid.result import views
from sdeid.result.result import Result
from sdeid.result.written import Formulas, Written
from sdeid.sde.formulas import NAME
from sdeid.sde.inputs import as_numbers
from sdeid.sde.simulation import Simulator
from sdeid.statespace.model import StateSpaceModel

if TYPE_CHECKING:
    from pandas import DataFrame

TABLE_POINTS = 200
NOT_FOR_NETWORKS = (
    "A network has no smoother, long-run quantities or suggested starts. Simulate it, or fit a few "
    "of its states with columns.state=[...]."
)
NOT_FOR_PARTICLES = (
    "Interacting particles have no forecast, smoother, formulas or long-run quantities for one "
    "track alone. In Python, sde.simulate(positions, times) moves them all together."
)


def result_class(model: FittedSDE) -> type[Result]:
    return {NetworkModel: NetworkResult, ParticleModel: ParticleResult}.get(type(model), Result)


class _Diagonal(Written):
    @property
    def other_noise(self) -> dict[str, Formulas]:
        """It would only repeat every state's G twice."""
        return {}


class _NetworkForecaster(Forecaster):
    """The rows are exact, so a path sets out from the last one, and no filter is needed."""

    def start(
        self, model: StateSpaceModel, past: Tracks, normals: Tensor
    ) -> tuple[Tensor, Tensor | None, float, float]:
        assert isinstance(model.sde, NetworkModel)
        if past.states[:, -1].isnan().any():
            raise SdeidError("The past's last row has missing states. End it at a complete row.")
        return past.states[:, -1:].expand_as(normals), None, past.usual_step, 0.2 / model.sde.step


@dataclass(frozen=True, eq=False, repr=False)
class UnitsResult(Result):
    model: NetworkModel

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        return self.model.increment(x, u, h, dw, ito)

    def covariance(self, x: Any, u: Any = None, t: Any = None) -> Any:
        return self._at(x, u, lambda p: self.model.variances(p).T.diag_embed().movedim(0, -1), t)

    def integrator(self, method: str | None, step: float | None) -> Simulator:
        return self.model.integrator(method, step)

    @functools.cached_property
    def written(self) -> list[Written]:
        return [_Diagonal.of_model(self.model, "", self.remarks)]

    def _refuse(self, *arguments: Any, **keys: Any) -> NoReturn:
        raise SdeidError(NOT_FOR_PARTICLES if self.structure.interacting else NOT_FOR_NETWORKS)

    smooth = potential = current = barriers = stable_states = committor = passage_time = _refuse
    entropy_production = tipping_time = tipping_chance = _refuse


@dataclass(frozen=True, eq=False, repr=False)
class NetworkResult(UnitsResult):
    @property
    def network(self) -> DataFrame:
        """A row for each edge: its `source`, its `target`, the `terms` that make it, and the mean
        (`slope`) and the RMS (`strength`) over the data of ∂f[target]/∂source."""
        import pandas as pd  # late: a simulation need not import it

        return pd.DataFrame(self._edges, columns=["source", "target", "terms", "slope", "strength"])

    @property
    def tables(self) -> dict[str, DataFrame]:
        return {"network": self.network}

    @functools.cached_property
    def _edges(self) -> list[dict[str, Any]]:
        names, edges = self.structure.variables, []
        for j, i, slope, strength in [] if self.model.edges is None else self.model.edges.tolist():
            source, terms = names[int(j)], self.model.drift_functions[int(i)].library  # type: ignore[attr-defined]
            own = ", ".join(term for term in terms if source in NAME.findall(term))
            edge = {"source": source, "target": names[int(i)], "terms": own}
            edges.append(edge | {"slope": slope, "strength": strength})
        return edges

    @functools.cached_property
    def parameter_uncertainty(self) -> Uncertainty:
        model = self.model
        if model.posterior is None:
            return Uncertainty(lambda z: self)
        return Uncertainty.of(
            lambda theta: NetworkResult(model.with_theta(theta)), model.theta(), model.posterior
        )

    def _read(self, data: Any, dt: Any, reading: dict[str, Any], for_fit: bool = True) -> Any:
        """The model tells that so many columns are states, and not tracks."""
        return super()._read(data, dt, {"layout": "long"} | reading, for_fit)

    @functools.cached_property
    def forecaster(self) -> Forecaster:
        return _NetworkForecaster(self.state_space, Estimate())

    @property
    def finding(self) -> list[str]:
        count, edges = self.structure.dimension, len(self._edges)
        return [f"The {count} states form a network with {edges} directed edges."]

    @property
    def parts(self) -> list[str]:
        assumed = "Each state's terms were selected apart, with exact rows and independent noises."
        return [*self.finding, assumed, *super().parts]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return super().summary | {"n_edges": len(self._edges), "network": self._edges}


@dataclass(frozen=True, eq=False, repr=False)
class ParticleResult(UnitsResult):
    """In `drift` and `simulate` the rows are the particles of one crowd, and feel each other."""

    model: ParticleModel

    def pair_force(self, distance: Any) -> Any:
        """The drift that a particle so far away gives to another. Positive repels."""
        return self._at_distances(distance, self.model.pair)

    def pair_force_band(self, distance: Any) -> tuple[Any, Any]:
        """The low and the high end of its 95% interval."""
        force = self.pair_force(distance)
        reach = Z95 * self._at_distances(distance, self.model.pair.deviations)
        return force - reach, force + reach

    def outer_field(self, x: Any, u: Any = None) -> Any:
        """The drift f of a particle that is alone: (n, d) to (n, d)."""
        return self._at(x, u, self.model.outer_drift)

    def _at_distances(self, distance: Any, function: Callable[[Tensor], Tensor]) -> Any:
        distances = as_numbers(distance, "The distances").double()
        if not (distances >= 0).all():
            raise SdeidError("A distance is negative or missing. Give numbers from 0 up.")
        values = function(distances.flatten()).view(distances.shape)
        return values if isinstance(distance, Tensor) else values.numpy()[()]

    forecast = expressions = draws = uncertainty = UnitsResult._refuse

    @functools.cached_property
    def parameter_uncertainty(self) -> Uncertainty:
        return Uncertainty(self._refuse)

    @property
    def tables(self) -> dict[str, DataFrame]:
        import pandas as pd  # late: a simulation need not import it

        pair = self.model.pair
        distances = torch.linspace(pair.least, pair.reach, TABLE_POINTS).double().numpy()
        values = distances, self.pair_force(distances), *self.pair_force_band(distances)
        names = "distance", "force", "low", "high"
        return {"pair_force": pd.DataFrame(dict(zip(names, values, strict=True)))}

    @property
    def finding(self) -> list[str]:
        pair = self.model.pair
        if not pair.extent:
            return [
                f"The data show no force between particles, up to a distance of {pair.reach:.3g}."
            ]
        distances = torch.linspace(pair.least, pair.extent, TABLE_POINTS).double()
        signs = (pair(distances) / (Z95 * pair.deviations(distances))).trunc().sign()
        signs = signs[signs != 0].unique_consecutive().tolist()
        words = ", then ".join("repel" if sign > 0 else "attract" for sign in signs) or "interact"
        return [f"The particles {words} each other, up to a distance of about {pair.extent:.2g}."]

    @property
    def parts(self) -> list[str]:
        pair = self.model.pair
        distances = torch.linspace(pair.least, pair.extent, 8).double()[1:-1]
        rows = zip(distances, pair(distances), Z95 * pair.deviations(distances), strict=True)
        values = ", ".join(f"F({r:.3g}) = {force:.3g} ± {reach:.2g}" for r, force, reach in rows)
        lines = [f"The pair force, where positive repels: {values}."] if pair.extent else []
        if self.model.margin:
            lines.append(
                "Tracks end at the edge of a field of view, so the fit uses only the steps that "
                f"begin {self.model.margin:.2g} or more inside it."
            )
        return [*self.finding, *lines, *views.parts(self.model, Estimate())]

    def latex(self, digits: int = 4) -> str:
        pushes = r"\Big(f + \textstyle\sum_j F(r_j)\,\hat{\mathbf{r}}_j\Big)\,"
        return super().latex(digits).replace(r"&= f\,", f"&= {pushes}", 1)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        pair = self.model.pair
        return super().summary | {"pair_range": pair.extent, "pair_cutoff": pair.reach}
