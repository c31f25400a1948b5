"""A part of a model that has a few parameters of its own, beside those of f and G."""

from dataclasses import dataclass
from typing import ClassVar, Self

Bounds = list[tuple[float, float]]


@dataclass(frozen=True)
class Part:
    name: ClassVar[str]

    @property
    def parameters(self) -> list[float]:
        """Those that are to be fitted."""
        return []

    @property
    def bounds(self) -> Bounds:
        return []

    @property
    def units(self) -> list[float]:
        """For each parameter, a change that alters the part thoroughly."""
        return [abs(value) for value in self.parameters]

    def with_parameters(self, values: list[float]) -> Self:
        return self
