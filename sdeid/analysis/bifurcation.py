"""P-bifurcations: the values of an input at which the stationary density changes shape."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from sdeid.analysis.density import Density, Stationary, stationary_density
from sdeid.analysis.equilibria import equilibria
from sdeid.sde.base import SDE
from sdeid.sde.views import frozen

RIPPLE = 0.2  # of the peak: what square bins make of a narrow curved ridge


class Shape(NamedTuple):
    modes: int
    on_unstable: bool  # the top is on an unstable equilibrium, where a crater would be expected


class Scan(NamedTuple):
    values: list[float]
    shapes: list[Shape]
    tops: NDArray[np.float64]  # where each density is highest
    beyond: float

    @property
    def changes(self) -> list[float]:
        """Halfway between each two neighbouring values whose shapes differ."""
        pairs = itertools.pairwise(zip(self.values, self.shapes, strict=True))
        return [(a + b) / 2 for (a, shape), (b, other) in pairs if shape != other]


def scan(
    sde: SDE, settings: Density, name: str, values: Sequence[float], seed: int = 0, t: Any = None
) -> Scan:
    """The density's shape at each value of the input `name`. A timed SDE is frozen at `t`."""
    sde = frozen(sde, t)
    densities = [stationary_density(sde, settings, {name: value}, seed) for value in values]
    shapes = [shape(sde, density, {name: v}) for density, v in zip(densities, values, strict=True)]
    tops = np.array([_top(density) for density in densities])
    return Scan(list(values), shapes, tops, max(density.beyond for density in densities))


def shape(sde: SDE, density: Stationary, u: Any = None) -> Shape:
    """A mode counts if it stands clear of the density's error above the pass to a higher one."""
    values = density.values / density.values.max()
    prominence, modes = 1e-3 + 3 * density.noise + (RIPPLE if values.ndim > 1 else 0), 1
    for level in np.linspace(0, 1, 400):
        labels, count = scipy.ndimage.label(values > level, np.ones((3,) * values.ndim))
        if count > modes:
            heights = scipy.ndimage.maximum(values, labels, range(1, count + 1))
            modes = max(modes, int(np.sum(np.asarray(heights) > level + prominence)))
    cell = np.array([edge[1] - edge[0] for edge in density.edges])
    box = sde.box[:, : sde.structure.dimension].numpy().copy()
    box[:, : len(cell)] = _top(density) + np.outer([-1.1, 1.1], cell)
    on_unstable = any(point.stability == "unstable" for point in equilibria(sde, u, box))
    return Shape(modes, on_unstable)


def _top(density: Stationary) -> NDArray[np.float64]:
    place = np.unravel_index(density.values.argmax(), density.values.shape)
    return np.array([edge[k : k + 2].mean() for edge, k in zip(density.edges, place, strict=True)])
