"""Metrics as tables, for the terminal and the page."""

import re
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sdeid.models.printing import Constant

MEANINGS = {
    r"eps_h\d+": "mean error of the Hamiltonian over the region",
    "force_error": "relative RMS error of the forces over the region",
    "potential_error": "relative RMS error of the potential over the region",
    "drift_error": "relative RMS error of the drift over the domain",
    "covariance_error": "relative RMS error of G over the domain",
    "rmse": "RMS error of drift and noise together",
    "escape_rrmse": "relative L2 error of the first escape probability",
    "density_rrmse": "relative L2 error of the stationary density",
    "density_floor": "what Monte Carlo noise alone would give",
    "bifurcation": "input at which the density changes shape",
    "misfit": "residuals over what noise explains; 1 is ideal",
    "held_out_score": "log density gained over a random walk, for each held-out row",
    "held_out_error": "relative RMS error of the mean displacement from held-out starts",
    "held_out_floor": "what sampling noise alone would give",
    "held_out_covariance_error": "relative RMS error of the covariance from those starts",
    "held_out_misfit": "their residuals over what noise explains; 1 is ideal",
    "residual": "estimated RMS error of drift and noise over the domain",
    "frozen_at": "time at which the equilibria, escape and densities are taken",
    "diverged": "share of the simulated paths that diverged",
    "n_tracks": "tracks",
    "n_starts": "starting points",
    "n_observations": "states observed after the starts",
}


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def metrics_table(metrics: dict[str, Any]) -> list[list[str]]:
    rows = [
        [name, number(value), meaning]
        for pattern, meaning in MEANINGS.items()
        for name, value in metrics.items()
        if re.fullmatch(pattern, name) and value is not None and (value or name != "diverged")
    ]
    rows += [["beyond the data", "", text] for text in metrics.get("beyond_data", [])]
    seconds = ", ".join(
        f"{stage} {time:.1f}" for stage, time in metrics["seconds"].items() if time >= 0.05
    )
    total = f"{sum(metrics['seconds'].values()):.1f}"
    return [["metric", "value", "meaning"], *rows, ["seconds", total, seconds]]


def constants_table(constants: list[Constant]) -> list[list[str]]:
    rows = [
        [
            c.equation,
            c.term,
            f"{c.value:.5g}",
            f"± {(c.high - c.low) / 2:.2g}" + ("" if c.determined else ", includes zero"),
        ]
        for c in constants
    ]
    return [["in", "term", "value", "95% interval"], *rows] if rows else []


def starts_table(metrics: dict[str, Any]) -> list[list[str]]:
    starts = metrics.get("next_starts", [])
    rows = [[f"{value:.6g}" for value in start.values()] for start in starts]
    return [list(starts[0]), *rows] if rows else []


def print_table(table: list[list[str]]) -> None:
    """`table` begins with its header. Cells are plain text, never markup."""
    console = Console()
    shown = Table(box=box.SIMPLE_HEAD)
    for heading in table[0]:
        shown.add_column(Text(heading), overflow="fold")
    for row in table[1:]:
        shown.add_row(*map(Text, row))
    if not console.is_terminal:
        console.width = 200
    console.print(shown)
