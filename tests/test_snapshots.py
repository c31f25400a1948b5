"""`spinode` on unlinked samples."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from helpers import system

import sdeid
from sdeid import FitWarning, SdeidError

KEYS = "model.drift=[a*x-b*x*y,c*x*y-d*y]", "model.diffusion=[[s*x,0],[0,s*y]]"


def relaxing(seed, levels=(0.0,), times=(0, 0.3, 0.7, 1.5, 3), count=300):
    """Exact samples of dx = 1.5 (u − x) dt + 0.6 dW, from N(2, 0.1²)."""
    rng, frames = np.random.default_rng(seed), []
    for u in levels:
        for t, left in zip(times, np.exp(-1.5 * np.array(times)), strict=True):
            deviation = np.sqrt(0.01 * left**2 + 0.12 * (1 - left**2))
            x = rng.normal(u + (2 - u) * left, deviation, count)
            frames.append(pd.DataFrame({"t": t, "x": x} | ({"u": u} if levels[1:] else {})))
    return pd.concat(frames, ignore_index=True).sample(frac=1, random_state=seed, ignore_index=True)


def constants(summary):
    return {constant["term"]: constant for constant in summary["constants"]}


def test_predator_and_prey_from_a_file(sdeid_command, tmp_path):
    drift = ["x - 0.4*x*y", "0.1*x*y - 0.4*y"]
    true = system("xy", 10, drift=drift, diffusion=[["0.02*x", 0], [0, "0.02*y"]])
    paths = true.simulate(np.tile([5.0, 4.0], (2000, 1)), np.arange(10))
    rows = [np.c_[np.full(200, t), paths[t, 200 * t : 200 * (t + 1)]] for t in range(10)]
    pd.DataFrame(np.concatenate(rows), columns=[*"txy"]).to_csv(tmp_path / "a.csv", index=False)
    run = sdeid_command("data=a.csv", "learner=spinode", *KEYS)
    found = [abs(constants(run.metrics)[name]["value"]) for name in "abcds"]
    assert found == pytest.approx([1, 0.4, 0.1, 0.4, 0.02], rel=0.05)
    assert (run.folder / "plots/snapshots.png").exists()
    again = sdeid_command("mode=evaluate", f"run={run.folder}", "plots=false")
    assert again.metrics["misfit"] == pytest.approx(run.metrics["misfit"] * 76 / 81, rel=0.02)


def test_the_intervals_are_as_wide_as_the_errors():
    scores = []
    for seed in range(8):
        result = sdeid.fit(relaxing(seed), layout="snapshots", drift="-k*x", diffusion="s")
        for name, true in (("k", 1.5), ("s", 0.6)):
            found = constants(result.summary)[name]
            scores.append((abs(found["value"]) - true) / (found["high"] - found["low"]) * 3.92)
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_a_cloud_with_two_humps():
    true = system("x", 2, drift=["2*x - 0.5*x^3"], diffusion=[[0.8]])
    times, starts = np.arange(0, 2.6, 0.5), np.random.default_rng(0).normal(0.2, 0.2, (3000, 1))
    paths = true.simulate(starts, times).reshape(6, 6, 500)
    data = pd.DataFrame({"t": times.repeat(500), "x": paths[range(6), range(6)].ravel()})
    result = sdeid.fit(data, layout="snapshots", drift="a*x - b*x^3", diffusion="s")
    found = [abs(constants(result.summary)[name]["value"]) for name in "abs"]
    assert found == pytest.approx([2, 0.5, 0.8], rel=0.12)


def test_a_cloud_with_a_long_tail():
    """Exact samples of dx = 0.3 x dt + 0.6 x dW."""
    t, found = np.arange(0, 5.1, 0.5).repeat(500), []
    for rng in map(np.random.default_rng, range(4)):
        x = rng.normal(1, 0.05, len(t)) * np.exp(rng.normal(0.12 * t, 0.6 * t**0.5))
        data = pd.DataFrame({"t": t, "x": x})
        result = sdeid.fit(data, layout="snapshots", drift="a*x", diffusion="s*x")
        found.append([abs(constants(result.summary)[name]["value"]) for name in "as"])
    assert np.mean(found, 0) == pytest.approx([0.3, 0.6], abs=0.015)


@pytest.mark.parametrize(("w", "start"), [(2.5, None), (5, {"w": 5.2})])
def test_a_fast_rotation_is_found_and_the_start_chooses_among_aliases(w, start):
    rng, t = np.random.default_rng(0), np.arange(5.0).repeat(80)
    deviation = np.sqrt(0.2 - 0.19 * np.exp(-0.2 * t))
    z = 2 * np.exp((1j * w - 0.1) * t) + deviation * (rng.normal(size=(len(t), 2)) @ [1, 1j])
    data = pd.DataFrame({"t": t, "x": z.real, "y": z.imag})
    keys = {"drift": ["-a*x-w*y", "w*x-a*y"], "diffusion": [["s", 0], [0, "s"]], "start": start}
    with pytest.warns(FitWarning, match="half a turn") if w > np.pi else nullcontext():
        result = sdeid.fit(data, layout="snapshots", **keys)
    assert constants(result.summary)["w"]["value"] == pytest.approx(w, abs=0.02)


def test_populations_differ_by_their_inputs_and_a_smooth_model_fits():
    data = relaxing(0, levels=(-1.0, 0.0, 1.0))
    result = sdeid.fit(data, learner="spinode", columns={"inputs": "u"})
    assert result.drift([[1.0], [0.5]], u=[0, 1 / 2]) == pytest.approx(np.c_[[-1.5, 0]], abs=0.2)


def test_a_wrong_formula_warns():
    with pytest.warns(FitWarning, match="times what sampling explains"):
        sdeid.fit(relaxing(0, count=60), learner="spinode", drift="-k*x^3", diffusion="s")


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        (relaxing(0, times=(0,)), {}, "at each of two times"),
        (relaxing(0), {"learner": "gauss3"}, "Use learner=spinode"),
        (relaxing(0), {"model": "sparse"}, "model=formula"),
        (relaxing(0)[["x"]], {}, "need each row's time"),
        (relaxing(0, times=(0, 1)), {"drift": "a - k*x", "diffusion": "s"}, "2 equations for 3"),
    ],
)
def test_what_cannot_be_fitted_is_refused(data, keys, message):
    with pytest.raises(SdeidError, match=message):
        sdeid.fit(data, layout="snapshots", **keys)
