"""The checks by simulation: faults that are too slight to show in single steps, but add up."""

from __future__ import annotations

import math

from sdeid.analysis import causes
from sdeid.analysis.causes import Finding
from sdeid.analysis.replicates import Difference, Replicates
from sdeid.analysis.residual_checks import ALARM
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.chance import critical_gain

DENSITY, CORRELATION = 0.05, 0.1  # the differences from a simulation that matter


def findings(diagnostics: ResidualDiagnostics, seed: int) -> dict[str, Finding | None]:
    replicates, names = Replicates.of(diagnostics, seed), diagnostics.model.structure.states
    found: dict[str, Finding | None] = {}
    state, side, count = replicates.excursions()
    if count > -math.log(ALARM / 3):
        found["range"] = Finding(
            f"In a simulation {names[state]} goes far {'below' if side > 0 else 'above'} its "
            f"recorded range {count:.0f} times, where the data never do.",
            causes.of_excursions(diagnostics, state, side),
        )
    if worst := _largest(replicates.densities(), DENSITY + replicates.overshoot):
        found["density"] = Finding(
            f"The density is wrong: {names[worst.state]} is at most {worst.place:.4g} in "
            f"{worst.recorded:.0%} of the data, but in {worst.simulated:.0%} of a simulation.",
            causes.of_form(diagnostics),
        )
    if worst := _largest(replicates.correlations(), CORRELATION + replicates.overshoot):
        found["autocorrelation"] = Finding(
            f"The autocorrelation of {names[worst.state]} at a lag of {worst.place:.3g} is "
            f"{worst.recorded:+.2f} in the data, but {worst.simulated:+.2f} in a simulation.",
            causes.hidden_state(diagnostics),
        )
    return found


def _largest(differences: list[Difference], matters: float) -> Difference | None:
    """Among those that are significant, by Bonferroni's bound, and large enough to matter."""
    least = 2 * critical_gain(ALARM / 3 / max(1, len(differences)))
    sizes = {d: abs(d.recorded - d.simulated) for d in differences if d.z**2 > least}
    return max((d for d in sizes if sizes[d] > matters), key=sizes.__getitem__, default=None)
