"""Each problem that a verdict can name, on a recording that has it, under a model held fixed."""

import numpy as np
import pytest
import scipy.signal
from helpers import system

import sdeid
from sdeid.analysis.replicates import Replicates
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.verdict import Checks
from sdeid.data.reading import read

PLAIN = {"order": 1, "exposure": 0, "measurement_noise": 0, "period": False, "trend": False}
PLAIN |= {"hidden": 0, "regimes": 0, "jumps": False, "outliers": False, "volatility": False}
LINEAR = PLAIN | {"drift": "-k*x", "diffusion": "s"}
ROWS = 20_000


def normal(seed=0):
    return np.random.default_rng(seed).normal(size=ROWS)


def autoregression(kicks, decay=0.9):
    return scipy.signal.lfilter([1], [1, -decay], kicks)


def problems(x, **keys):
    return sdeid.fit(x, 0.1, **LINEAR | keys).summary["problems"]


def test_the_right_model_has_no_problem_and_gives_no_warning(recwarn):
    sde = sdeid.fit(autoregression(normal()), 0.1, **LINEAR)
    assert str(sde).endswith("The model fits: its residuals look like steady white noise.")
    assert not [warning for warning in recwarn if warning.category is sdeid.FitWarning]


def test_a_wrong_drift_and_a_wrong_noise_are_each_a_wrong_form():
    for true, part in (
        (system("x", drift=["x - x^3"], diffusion=[0.8]), "of the drift"),
        (system("x", drift=["-x"], diffusion=["sqrt(1 + 0.3*x^2)"]), "of G"),
    ):
        paths = true.simulate(np.zeros((40, 1)), 0.1 * np.arange(300), step=0.05).transpose(1, 0, 2)
        summary = sdeid.fit(paths, 0.1, **LINEAR).summary
        assert "form" in summary["problems"]
        assert f"form {part}" in summary["verdict"]


@pytest.mark.parametrize(("friction", "expected"), [(0, []), (0.1, ["form"])])
def test_a_little_friction_does_not_pass_for_a_hamiltonian(friction, expected):
    true = system("pq", drift=[f"-q - {friction}*p", "p"], diffusion=[[0.4], [0]])
    starts = np.random.default_rng(0).normal(0, 0.9, (20, 2))
    paths = true.simulate(starts, 0.1 * np.arange(300), step=0.01)
    sde = sdeid.fit(list(paths.swapaxes(0, 1)), 0.1, hamiltonian=True)
    assert sde.summary["problems"] == expected
    assert ("forces=true" in str(sde)) == bool(friction)


def test_many_small_jumps_are_jumps():
    leaps = 8 * normal(1) * (np.random.default_rng(2).random(ROWS) < 0.003)
    assert "jumps" in problems(autoregression(normal() + leaps))


@pytest.mark.parametrize("count", [1, 4])
def test_a_few_huge_jumps_are_jumps(count):
    kicks = normal()
    kicks[3000 :: ROWS // count] += 90
    assert "jumps" in problems(autoregression(kicks))


def test_an_echo_is_memory():
    assert problems(autoregression(normal() + 0.2 * np.roll(normal(), 7)))[0] == "memory"


def test_noise_that_is_not_modelled_makes_the_fit_depend_on_the_lag():
    assert "lag" in problems(autoregression(normal(), 0.98) + 0.5 * normal(1))


def test_a_noise_or_a_set_point_that_moves_is_a_change():
    assert problems(autoregression(normal() * np.linspace(1, 1.3, ROWS))) == ["changing"]
    assert "changing" in problems(autoregression(normal() + 0.15 * (np.arange(ROWS) > 9000)))


def test_rows_that_forget_each_other_are_coarse():
    assert problems(normal()[:2000]) == ["coarse"]


def test_a_fit_that_stopped_short_is_unsettled():
    x = autoregression(normal()[:2000])
    diagnostics = ResidualDiagnostics.of(sdeid.fit(x, 0.1).state_space, read(x, 0.1).tracks)
    assert Checks.of(diagnostics, converged=False, seed=0).verdict().problems == ("unsettled",)


RARE = 10 * normal(1) * (np.random.default_rng(2).random(ROWS) < 0.005)
SPELLS = np.exp(0.07 * autoregression(normal(3), 0.99))
BY_TRACK = np.tile([1.0, 3.0], 10).repeat(ROWS // 20)


@pytest.mark.parametrize(
    ("rows", "remedy"),
    [
        (autoregression(normal() + RARE), "jumps=true"),
        (autoregression(normal() * SPELLS), "volatility=true"),
        (autoregression(autoregression(normal(), 0.5)), "hidden=1"),
        (list(autoregression(normal() * BY_TRACK).reshape(20, -1)), "'vary=[k,s]'"),
    ],
)
def test_a_failed_verdict_leads_with_what_to_try(rows, remedy):
    summary = sdeid.fit(rows, 0.1, **LINEAR | {"vary": False}).summary
    assert summary["remedy"].startswith(remedy)
    lead = f"The model does not fit. The likeliest cause is {summary['cause']}. Try {remedy}"
    assert summary["verdict"].startswith(lead)


def test_a_missing_negative_lobe_shows_only_in_a_simulation():
    # The velocity of a damped oscillator, at steps so short that its residuals look white.
    rows = [scipy.signal.lfilter([1, -1], [1, -1.99, 0.9901], normal(k)) for k in range(8)]
    summary = sdeid.fit(rows, 0.1, **LINEAR).summary
    assert (summary["problems"], summary["remedy"]) == (["autocorrelation"], "hidden=1")


def replicates(rows, drift):
    model = sdeid.fit(rows, 0.1, **PLAIN, drift=drift, diffusion="s", walls=False)
    return Replicates.of(ResidualDiagnostics.of(model.state_space, read(rows, 0.1).tracks), 0)


def test_replicates_show_a_wrong_density_and_paths_that_leave_the_range():
    # Twice the true rate makes the density too narrow.
    rows = autoregression(normal())
    lower = replicates(rows, "-2.1*x").densities()[1]
    assert lower.recorded == pytest.approx(0.15, abs=0.01)
    assert lower.simulated < 0.11
    assert lower.z > 4
    assert replicates(rows, "-1.05*x").excursions().paths < 1
    assert replicates(rows, "0").excursions().paths > 10


def test_right_models_of_walks_and_transients_agree_with_their_replicates():
    decays = autoregression(normal()[:3000].reshape(100, 30)) + 20 * 0.9 ** np.arange(30)
    walks = normal().reshape(-1, 8).cumsum(1)
    for rows, drift in ((normal().cumsum(), "0"), (list(walks), "0"), (list(decays), "-k*x")):
        found = replicates(rows, drift)
        assert max(abs(d.z) for d in found.densities() + found.correlations()) < 4
        assert found.excursions().paths < 1
