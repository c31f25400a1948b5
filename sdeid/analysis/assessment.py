"""How a fitted model stands against a recording, with no truth to lean on."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.row_scores import RowScores, gain, held_out_scores
from sdeid.analysis.stable_states import StableState, quick_stable_states
from sdeid.analysis.uncertainty import Uncertainty
from sdeid.analysis.verdict import Checks, Verdict


@dataclass(frozen=True)
class Assessment:
    """A model without noise has nothing to measure its residuals by, and gets only its states."""

    stable_states: tuple[StableState, ...] = ()
    misfit: float | None = None  # the whitened innovations' mean square
    held_out_score: float | None = None
    verdict: Verdict | None = None
    visited: tuple[tuple[float, ...], ...] = ()  # the first and the last point of the data
    rows: RowScores | None = None  # by which it is compared with other fits

    @classmethod
    def of(
        cls,
        diagnostics: ResidualDiagnostics,
        checks: Checks | None,
        uncertainty: Uncertainty,
        unseen: bool,
        seed: int,
    ) -> Assessment:
        """If the model was not fitted to these data, all of them count as held out."""
        typical = diagnostics.typical()
        stable, points = quick_stable_states(typical, uncertainty, seed), typical.visited
        timed = diagnostics.model.structure.timed
        ends = [int(points[-1].argmin()), int(points[-1].argmax())] if timed else [0, -1]
        visited = tuple(map(tuple, points[:, ends].T.tolist()))
        if not checks:
            return cls(stable, visited=visited)
        score, rows = (gain(diagnostics), None) if unseen else held_out_scores(diagnostics)
        misfit = float(diagnostics.innovations.mean_square())
        return cls(stable, misfit, score, checks.verdict(), visited, rows)

    def metrics(self) -> dict[str, Any]:
        metrics = {"misfit": self.misfit, "stable_states": list(map(asdict, self.stable_states))}
        if not self.verdict:
            return metrics
        return metrics | {"held_out_score": self.held_out_score} | self.verdict.metrics()
