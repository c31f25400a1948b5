"""Figures that set a model beside the measurements that it was fitted to."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.stable_states import StableState
from sdeid.analysis.verdict import Checks
from sdeid.report.long_run import long_run_figure
from sdeid.report.rates import rates_figure
from sdeid.report.residuals import residuals_figure


def figures(
    diagnostics: ResidualDiagnostics,
    checks: Checks | None,
    stable: tuple[StableState, ...],
    labels: dict[str, str],
    unit: str,
    seed: int,
) -> Iterator[tuple[str, Figure]]:
    names = [labels.get(name, name) for name in diagnostics.model.structure.variables]
    unit = f" ({unit})" if unit else ""
    yield "rates", rates_figure(diagnostics, names)
    yield "long_run", long_run_figure(diagnostics, stable, names, unit, seed)
    if checks:
        yield "residuals", residuals_figure(checks, names, unit)
