"""Runs saved by released versions. Never regenerate them: they must always open unchanged."""

import json
from pathlib import Path

import pytest


@pytest.mark.parametrize("run", sorted(Path(__file__).parent.glob("saved/*")), ids=lambda p: p.name)
def test_a_released_run_opens_and_scores_as_it_did(sdeid_command, run):
    saved = json.loads((run / "metrics.json").read_text())
    again = sdeid_command("mode=evaluate", f"run={run}", "plots=false").metrics
    for key in {"drift_rmse", "diffusion_rmse", "eps_h0", "eps_h1"} & set(saved):
        assert again[key] == pytest.approx(saved[key], rel=1e-6)
