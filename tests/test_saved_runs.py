"""Runs saved by released versions. Never regenerate them: they must always open unchanged."""

import json
from pathlib import Path

import numpy as np
import pytest

import sdeid

RUNS = sorted(Path(__file__).parent.glob("saved/*"))
MEASURED = [run for run in RUNS if (run / "tracks.csv").exists()]


@pytest.mark.parametrize("run", [run for run in RUNS if run not in MEASURED], ids=lambda p: p.name)
def test_a_released_run_opens_and_scores_as_it_did(sdeid_command, run):
    saved = json.loads((run / "metrics.json").read_text())
    again = sdeid_command("mode=evaluate", f"run={run}", "plots=false").metrics
    for key in {"drift_rmse", "diffusion_rmse", "eps_h0", "eps_h1"} & set(saved):
        assert again[key] == pytest.approx(saved[key], rel=1e-6)


@pytest.mark.parametrize("run", MEASURED, ids=lambda p: p.name)
def test_a_released_fit_to_a_file_keeps_its_values_and_its_equations(sdeid_command, run):
    values, sde = json.loads((run / "values.json").read_text()), sdeid.load(run)
    x, t = values.pop("x"), values.pop("t", None)
    for method, expected in values.items():
        np.testing.assert_allclose(getattr(sde, method)(x, t=t), expected, rtol=1e-9, atol=1e-12)
    again = sdeid_command("mode=evaluate", f"run={run}", f"data={run}/tracks.csv", "plots=false")
    saved = json.loads((run / "metrics.json").read_text())
    parts = {"period", "resolution", "clipping"} & set(saved)
    for key in ("equations", "order", "measurement_noise", *parts):
        assert again.metrics.get(key) == saved.get(key)
