"""Quadrature rules on [0, 1]."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdeid.errors import SdeidError

MAX_NODES = 20


class Rule(NamedTuple):
    nodes: NDArray[np.float64]
    weights: NDArray[np.float64]

    def roughness(self) -> NDArray[np.float64]:
        """Weights Bₙ with Σ Bₙ φ(tₙ) ≈ ∫ K(s)² φ(s) ds, for the Peano kernel K of the rule.

        K(s) = (1 − s) − Σ_{tₙ > s} Aₙ is the rule's error on a unit step at s. A diffusing path is
        a sum of such steps, so K² gives the variance of the error on it.
        """
        s = (np.arange(20_000) + 0.5) / 20_000
        kernel = 1 - s - self.weights @ (self.nodes[:, None] > s)
        hats = [np.interp(s, self.nodes, row) for row in np.eye(len(self.nodes))]
        return np.mean(kernel**2 * np.array(hats), axis=1)


def named_rule(name: str) -> Rule:
    """`simpson`, or `gauss<n>` for the n-point Gauss–Legendre rule."""
    if name == "simpson":
        return Rule(np.array([0, 0.5, 1]), np.array([1, 4, 1]) / 6)
    match = re.fullmatch(r"gauss(\d\d?)", str(name))
    if not match or not 1 <= int(match[1]) <= MAX_NODES:
        raise SdeidError(f"Unknown rule '{name}'. Use simpson, or gauss1 to gauss{MAX_NODES}.")
    nodes, weights = np.polynomial.legendre.leggauss(int(match[1]))
    return Rule((nodes + 1) / 2, weights / 2)
