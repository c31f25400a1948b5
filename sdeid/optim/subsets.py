"""Choose the subset of parameters that best trades a quadratic loss against a penalty for each."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

DEPENDENT = 1e-11  # a column with less of its own than this share adds nothing to the others
BACKWARD_UP_TO = 300


class Subset:
    """The minimiser of ½ θᵀ H θ − bᵀ θ with only the chosen θₖ free.

    It keeps [H, b] swept on the chosen columns, as stepwise regression does, from which the
    gain of every addition, removal and exchange can be read off. A move costs O(parameters²).
    """

    def __init__(self, curvature: Array, score: Array, chosen: Mask) -> None:
        size = np.sqrt(np.maximum(curvature.diagonal(), 1e-300))
        self._table = np.column_stack([curvature / size, score]) / size[:, None]
        self.chosen, self.gain = np.zeros_like(chosen), 0.0
        for k in np.flatnonzero(chosen):
            if self._table[k, k] > DEPENDENT:
                self.toggle(k)

    def toggle(self, k: int | np.intp) -> None:
        table = self._table
        pivot, row, column = table[k, k], table[k].copy(), table[:, k].copy()
        self.gain += row[-1] ** 2 / pivot / 2
        table -= np.outer(column / pivot, row)
        table[k], table[:, k], table[k, k] = row / abs(pivot), column / abs(pivot), -1 / pivot
        self.chosen[k] ^= True

    def gains(self) -> Array:
        """The decrease of the loss from toggling each parameter."""
        return _gains(self._table[:, -1], self._table.diagonal(), self.chosen)

    def exchanges(self) -> Array:
        """The same from removing each chosen parameter (rows) for any other (columns)."""
        rows = self._table[self.chosen]
        links = rows[:, :-1] / self._table.diagonal()[self.chosen, None]
        scores = self._table[:, -1] - links * rows[:, -1:]
        added = _gains(scores, self._table.diagonal() - links * rows[:, :-1], np.False_)
        return np.where(self.chosen, -np.inf, added + self.gains()[self.chosen, None])

    def improve(self, penalties: Array) -> float:
        """Make the best single move until none pays. Return the gain less the penalties."""
        for _ in range(4 * len(penalties)):
            singles = self.gains() + np.where(self.chosen, penalties, -penalties)
            if singles.max() > 1e-3:
                self.toggle(singles.argmax())
                continue
            swaps = self.exchanges() + penalties[self.chosen, None] - penalties
            if not swaps.size or swaps.max() <= 1e-3:
                break
            out, into = np.unravel_index(swaps.argmax(), swaps.shape)
            self.toggle(np.flatnonzero(self.chosen)[out])
            self.toggle(into)
        return self.gain - float(penalties[self.chosen].sum())


def best_subset(curvature: Array, score: Array, penalties: Array, current: Mask) -> Mask:
    """Local search from the current subset, from the free parameters alone, and from all."""
    starts = [current, penalties <= 0, np.ones_like(current)][: 2 + (len(score) <= BACKWARD_UP_TO)]
    subsets = [Subset(curvature, score, start) for start in starts]
    return max(subsets, key=lambda subset: round(subset.improve(penalties), 2)).chosen


def _gains(scores: Array, pivots: Array, chosen: Mask | np.bool_) -> Array:
    usable = chosen | (pivots > DEPENDENT)
    return np.where(usable, scores**2 / np.where(usable, 2 * pivots, 1), -np.inf)
