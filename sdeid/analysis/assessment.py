"""How a fitted model stands against a recording, with no truth to lean on."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.stable_states import StableState, stable_states
from sdeid.analysis.verdict import Checks, Verdict


@dataclass(frozen=True)
class Assessment:
    """A model without noise has nothing to measure its residuals by, and gets only its states."""

    stable_states: tuple[StableState, ...] = ()
    misfit: float | None = None  # the whitened innovations' mean square
    held_out_score: float | None = None
    verdict: Verdict | None = None

    @classmethod
    def of(
        cls, diagnostics: ResidualDiagnostics, checks: Checks | None, unseen: bool, seed: int
    ) -> Assessment:
        """If the model was not fitted to these data, all of them count as held out."""
        stable = stable_states(diagnostics, seed)
        if not checks:
            return cls(stable)
        score = diagnostics.gain() if unseen else diagnostics.held_out()
        return cls(stable, float(diagnostics.innovations.mean_square()), score, checks.verdict())

    def metrics(self) -> dict[str, Any]:
        metrics = {"misfit": self.misfit, "stable_states": list(map(asdict, self.stable_states))}
        if not self.verdict:
            return metrics
        return metrics | {"held_out_score": self.held_out_score} | self.verdict.metrics()
