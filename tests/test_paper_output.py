"""Figures and tables for a paper."""

import pandas as pd
import pytest

from sdeid.report.latex import tabular


def test_a_sweep_gives_its_table_and_vector_figures(sdeid_command):
    keys = "system=grazing", "preset=smoke", "plots=false", "sweep_plots=true", "seed=0,1"
    keys += "sampler.budget=20", "evaluation.duration=0.2"
    model = "model.drift._target_=test_modules.Net", "model.drift.width=2,3"
    sweep = sdeid_command("-m", *keys, *model, "plot_formats=[pdf,svg]")
    jobs, table = (pd.read_csv(sweep.folder / name) for name in ("summary.csv", "table.csv"))
    errors = jobs.groupby("model.drift.width")["drift_error"]
    assert list(table["drift_error_mean"]) == pytest.approx(list(errors.mean()))
    assert list(table["drift_error_sd"]) == pytest.approx(list(errors.std()))
    assert rf"${errors.mean().iloc[0]:.3g} \pm " in (sweep.folder / "table.tex").read_text()
    assert (sweep.folder / "plots/paths.pdf").read_bytes().startswith(b"%PDF")
    assert b"<svg" in (sweep.folder / "plots/metrics.svg").read_bytes()


def test_latex_keeps_text_as_text():
    lines = tabular([["a_b", "n"], [r"[x]&\input{f}%", "1.2e-05 ± 3e-06"]], range(1, 2)).split("\n")
    assert lines[3] == r"a\_b & n \\"
    assert lines[5] == (
        r"{[}x{]}\&\textbackslash{}input\{f\}\% & $1.2 \times 10^{-5} \pm 3 \times 10^{-6}$ \\"
    )


def test_an_unknown_format_is_refused_before_the_fit(sdeid_command):
    assert "Unknown format in plot_formats 'eps'" in sdeid_command("plot_formats=eps").text
