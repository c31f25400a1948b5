"""Observation models: the distribution of a row, given the path that it was taken from."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor

from sdeid.data.sensors import ON_GRID
from sdeid.sde.parts import Bounds, Part


@dataclass(frozen=True)
class Observation(Part):
    """One way in which a row differs from the states at its time. A kind overrides what it changes.

    The likelihood differentiates in its parameters through `variance_slopes`.
    """

    hides_state: ClassVar[bool] = True  # whether a row leaves the state uncertain
    censors: ClassVar[bool] = False  # whether a row gives only an interval

    def variance(self, predicted: Tensor, stated: Tensor | None) -> Tensor:
        """Of the error that it adds to rows whose predicted values are (recorded, n). `stated`
        holds the deviations that the file gives for those rows."""
        return predicted.new_zeros(len(predicted), 1)

    def variance_slopes(self, predicted: Tensor) -> Tensor | None:
        """∂variance / ∂parameters, (parameters, recorded, n), if they change nothing else."""
        return None

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The range of the values that would have been recorded as one between low and high."""
        return low, high

    def recorded(self, values: Tensor) -> Tensor:
        """What it makes of values, (recorded, n), whose errors have been added."""
        return values


@dataclass(frozen=True)
class MeasurementNoise(Observation):
    """y = x + ε, where the errors are independent and each recorded state's has one variance."""

    variances: tuple[float, ...]
    fitted: tuple[int, ...] = ()  # the states whose variances are not given

    name = "measurement noise"

    @property
    def parameters(self) -> list[float]:
        return [self.variances[j] for j in self.fitted]

    @property
    def bounds(self) -> Bounds:
        return [(0.0, math.inf)] * len(self.fitted)

    def with_parameters(self, values: list[float]) -> Self:
        new = dict(zip(self.fitted, values, strict=True))
        variances = (max(0.0, new.get(j, old)) for j, old in enumerate(self.variances))
        return replace(self, variances=tuple(variances))

    def variance(self, predicted: Tensor, stated: Tensor | None) -> Tensor:
        return predicted.new_tensor(self.variances)[:, None]

    def variance_slopes(self, predicted: Tensor) -> Tensor:
        return torch.eye(len(predicted)).to(predicted)[list(self.fitted), :, None]


@dataclass(frozen=True)
class ModelError(MeasurementNoise):
    """What a model without noise misses of each row. It gives such a model a likelihood."""

    name = "model error"
    hides_state = False


@dataclass(frozen=True)
class EdgeBlur(MeasurementNoise):
    """Errors that are too small to show between rows, but smear the values at a boundary."""

    name = "blur at a boundary"


@dataclass(frozen=True)
class VaryingNoise(Observation):
    """Adds Σ c z + Σ c′ (z² − 1) to each state's error variance, where z are the standard scores of
    the states. That covers counting errors and relative ones."""

    coefficients: tuple[float, ...]  # state by state
    centres: tuple[float, ...]
    scales: tuple[float, ...]

    name = "varying measurement noise"

    @property
    def parameters(self) -> list[float]:
        return list(self.coefficients)

    @property
    def bounds(self) -> Bounds:
        return [(-math.inf, math.inf)] * len(self.coefficients)

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, coefficients=tuple(values))

    def features(self, values: Tensor) -> Tensor:
        centres, scales = (values.new_tensor(v)[:, None] for v in (self.centres, self.scales))
        scores = (values - centres) / scales
        return torch.cat([scores, scores.square() - 1])

    def variance(self, predicted: Tensor, stated: Tensor | None) -> Tensor:
        coefficients = predicted.new_tensor(self.coefficients).view(len(predicted), -1)
        return coefficients @ self.features(predicted)

    def variance_slopes(self, predicted: Tensor) -> Tensor:
        own = torch.eye(len(predicted)).to(predicted)[:, None, :, None]
        return (own * self.features(predicted)[:, None]).flatten(0, 1)


@dataclass(frozen=True)
class RowErrors(Observation):
    """Each value has the error deviation that the file gives beside it."""

    usual: tuple[float, ...]  # the median variances, for rows that come with none

    name = "each row's error"

    def variance(self, predicted: Tensor, stated: Tensor | None) -> Tensor:
        if stated is None:
            return predicted.new_tensor(self.usual)[:, None]
        return stated.nan_to_num().square()


@dataclass(frozen=True)
class Rounding(Observation):
    """Each value was rounded to the nearest point of a grid."""

    grains: tuple[float, ...]  # 0 for a state that was not
    offsets: tuple[float, ...]

    name = "rounding"
    censors = True

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        grains = low.new_tensor(self.grains)[:, None]
        # A sensor's limit may lie between two points of the grid, and then stands for the outer.
        low = low.where(high.isfinite(), self.recorded(low + (0.5 - ON_GRID) * grains))
        high = high.where(low.isfinite(), self.recorded(high - (0.5 - ON_GRID) * grains))
        return low - grains / 2, high + grains / 2

    def recorded(self, values: Tensor) -> Tensor:
        grains, offsets = (values.new_tensor(v)[:, None] for v in (self.grains, self.offsets))
        return values.where(grains == 0, offsets + ((values - offsets) / grains).round() * grains)


@dataclass(frozen=True)
class Limited(Observation):
    """A kind that has a lowest value, a highest, both or neither, for each recorded state."""

    lows: tuple[float | None, ...]
    highs: tuple[float | None, ...]

    def with_limit(self, state: int, limit: float, side: int) -> Self:
        """`side` is 1 for the lowest value, and −1 for the highest."""
        lows, highs = list(self.lows), list(self.highs)
        (lows if side > 0 else highs)[state] = limit
        return replace(self, lows=tuple(lows), highs=tuple(highs))

    def limits(self) -> list[tuple[int, float, int]]:
        """Each with its state before it, and its side after."""
        sides = (1, self.lows), (-1, self.highs)
        return [(j, x, side) for side, own in sides for j, x in enumerate(own) if x is not None]

    def by_state(self, states: tuple[str, ...]) -> dict[str, tuple[float | None, float | None]]:
        """The limits of the states that have any."""
        pairs = zip(states, zip(self.lows, self.highs, strict=True), strict=False)
        return {name: pair for name, pair in pairs if pair != (None, None)}

    def _range(self, like: Tensor) -> tuple[Tensor, Tensor]:
        lows = [-math.inf if limit is None else limit for limit in self.lows]
        highs = [math.inf if limit is None else limit for limit in self.highs]
        return like.new_tensor(lows)[:, None], like.new_tensor(highs)[:, None]


@dataclass(frozen=True)
class FieldOfView(Limited):
    """A track ends at the first row at which a state is beyond its limits."""

    name = "exits"
    hides_state = False

    def shows(self, states: Tensor) -> Tensor:
        """Whether each of the points, (recorded, n), is in view."""
        return (states == states.clamp(*self._range(states))).all(0)


@dataclass(frozen=True)
class Clipping(Limited):
    """The sensor reads its limit for every value beyond it."""

    name = "clipping"
    censors = True

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        least, most = self._range(low)
        return low.where(low > least, -math.inf), high.where(high < most, math.inf)

    def recorded(self, values: Tensor) -> Tensor:
        return values.clamp(*self._range(values))


@dataclass(frozen=True)
class MotionBlur(Observation):
    """y is the mean of x over the exposure that ends at the row's time."""

    exposure: float
    longest: float = 0.0  # if positive, the exposure is to be fitted, up to this

    name = "motion blur"

    @property
    def parameters(self) -> list[float]:
        return [self.exposure] if self.longest else []

    @property
    def bounds(self) -> Bounds:
        return [(self.longest / 50, self.longest)] if self.longest else []

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, exposure=values[0]) if values else self


Kind = TypeVar("Kind", bound=Observation)


@dataclass(frozen=True)
class ObservationModel:
    """Several kinds together, at most one of each. With none, a row is the first states exactly."""

    parts: tuple[Observation, ...] = ()

    def get(self, kind: type[Kind]) -> Kind | None:
        return next((part for part in self.parts if type(part) is kind), None)

    def without(self, kind: type[Observation]) -> ObservationModel:
        return ObservationModel(tuple(part for part in self.parts if type(part) is not kind))

    def with_part(self, part: Observation) -> ObservationModel:
        return ObservationModel((*self.without(type(part)).parts, part))

    @property
    def hides_state(self) -> bool:
        return any(part.hides_state for part in self.parts)

    @property
    def censors(self) -> bool:
        return any(part.censors for part in self.parts)

    @property
    def exposure(self) -> float:
        blur = self.get(MotionBlur)
        return blur.exposure if blur else 0.0

    @property
    def parameters(self) -> list[float]:
        return [value for part in self.parts for value in part.parameters]

    @property
    def bounds(self) -> Bounds:
        return [pair for part in self.parts for pair in part.bounds]

    def spans(self, first: int = 0) -> list[tuple[Observation, slice]]:
        """Each part, with the place of its parameters in a vector where they begin at `first`."""
        sizes = (len(part.parameters) for part in self.parts)
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=first))
        return [(part, slice(*ends)) for part, ends in zip(self.parts, edges, strict=True)]

    def with_parameters(self, values: list[float]) -> ObservationModel:
        return ObservationModel(tuple(p.with_parameters(values[span]) for p, span in self.spans()))

    def variance(self, predicted: Tensor, stated: Tensor | None = None) -> Tensor:
        """Of all the errors together: (recorded, n), or (recorded, 1) if the same in every row."""
        zero = predicted.new_zeros(len(predicted), 1)
        return sum((part.variance(predicted, stated) for part in self.parts), zero).clamp_min(0)

    def interval(self, values: Tensor) -> tuple[Tensor, Tensor]:
        low = high = values
        for part in reversed(self.parts):
            low, high = part.interval(low, high)
        return low, high

    def recorded(self, values: Tensor) -> Tensor:
        for part in self.parts:
            values = part.recorded(values)
        return values
