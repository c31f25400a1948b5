"""Systems on which a fit to ensembles can go wrong without showing it."""

import pandas as pd
import pytest
import torch
import yaml
from helpers import fit, observed, system

from sdeid.analysis.errors import field_errors, hamiltonian_errors
from sdeid.data.ensemble import Ensemble
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.spinode import Spinode
from sdeid.learners.two_point import TwoPoint
from sdeid.models.smooth import Smooth
from sdeid.optim.adam import Adam
from sdeid.sde.noise_rank import noises_are_confounded

OSCILLATOR = "(p^2 + q^2) / 2"
CONFOUNDED = {"hamiltonian": OSCILLATOR, "noise_hamiltonians": ["0.2*sin(q)", "0.3*cos(q)"]}
PLANE = {"states": ["p", "q"], "domain": {"p": [-2, 2], "q": [-2, 2]}}


@pytest.fixture
def run_own(sdeid_command, tmp_path):
    def run(definition, *options):
        (tmp_path / "own/system").mkdir(parents=True, exist_ok=True)
        (tmp_path / "own/system/own.yaml").write_text(yaml.safe_dump(definition))
        return sdeid_command("--config-dir", "own", "system=own", "plots=false", *options)

    return run


@pytest.mark.parametrize(
    ("noise", "starts", "seed"),
    [("0.05*(p + q)^2", 40, 0), ("0.05*(p + q)^2", 100, 1), ("0.05*(p^2 + q^2 - 1)^2", 300, 2)],
)
def test_the_smooth_branch_of_a_vanishing_noise_wins(noise, starts, seed):
    true = system("pq", reach=1.5, hamiltonian=OSCILLATOR, noise_hamiltonians=[noise])
    model = fit(true, Quadrature(), seed=seed, starts=starts, horizon=0.7).model
    assert hamiltonian_errors(true, model, true.box)["eps_h1"] < 0.002


@pytest.mark.parametrize(
    ("noises", "confounded"),
    [(["q^2"], False), (["p", "q^2"], False), (["q", "q^2"], True), (["p", "q", "p*q"], True)],
)
def test_noises_are_confounded_when_their_gradients_are_dependent(noises, confounded):
    true = system("pq", hamiltonian=OSCILLATOR, noise_hamiltonians=noises)
    assert noises_are_confounded(true) == confounded


def test_pairs_that_share_their_noise_resolve_what_g_cannot(run_own):
    paired = run_own(PLANE | CONFOUNDED, "sampler.budget=400").metrics
    assert paired["design"]["common_noise"]
    assert max(paired["eps_h1"], paired["eps_h2"]) < 0.005
    assert "unidentified" not in paired
    alone = run_own(PLANE | CONFOUNDED, "sampler.budget=400", "design.common_noise=false")
    assert "not the noise Hamiltonians" in alone.metrics["unidentified"]
    assert alone.metrics["unidentified"] in alone.text


def test_terms_of_confounded_noises_get_no_intervals(run_own):
    options = "model=sparse", "sampler.budget=60", "design.paths=20"
    metrics = run_own(PLANE | CONFOUNDED, *options).metrics
    assert {constant["equation"] for constant in metrics["constants"]} == {"H0"}
    assert any("not the noise Hamiltonians" in line for line in metrics["description"])


def test_the_two_point_jacobian_matches_autograd():
    true = system("pq", inputs={"a": 1}, domain={"a": [1, 2]}, **CONFOUNDED)
    data = Ensemble.of(observed(true, Quadrature(), starts=8, common_noise=True), timed=False)
    equations, generator = Quadrature().equations(data, true.structure), torch.Generator()
    pairs, model = equations.of_pairs(), equations.new_model(Smooth(), generator)
    model = model.with_functions([f.randomised(generator) for f in model.functions()])
    motion, points = TwoPoint.of(model, pairs.box), pairs.points[..., 0]

    def values(theta):
        return (motion.with_theta(theta, "noise").kramers_moyal(points, "noise") @ pairs.weights).T

    blocks = motion.jacobian(points, pairs.weights, "noise")
    expected = torch.autograd.functional.jacobian(values, motion.theta("noise"))
    torch.testing.assert_close(torch.cat([block.values for block in blocks], dim=2), expected)


@pytest.mark.parametrize(
    ("options", "need"),
    [
        ("design.common_noise=true sampler=rmas", "one round"),
        ("design.common_noise=true sampler.budget=41", "even number"),
        ("design.common_noise=true system=grazing", "noise Hamiltonians"),
        ("design.graded=true learner=spinode", "quadrature learner"),
        ("design.graded=true mode=simulate", "mode=train"),
    ],
)
def test_a_design_option_that_cannot_work_is_refused(sdeid_command, options, need):
    run = sdeid_command(*options.split())
    assert run.code
    assert need in run.text


@pytest.mark.parametrize("sampler", ["rmas", "variance", "rar sampler.residual=truth"])
def test_errors_and_starts_do_not_depend_on_the_units(run_own, sampler):
    found = []
    for size, tick in ((1.0, 1.0), (2.0**-40, 2.0**-12)):  # powers of two change no rounding
        definition = {
            "states": ["x", "y"],
            "parameters": {"L": size, "T": tick},
            "drift": ["(y/L - x^3) / T", "-(L*x + y) / T"],
            "diffusion": {"x": ["0.3 / sqrt(T)", 0], "y": [0, "(0.3*L + 0.1*y) / sqrt(T)"]},
            "domain": {"x": [-1, 1], "y": [-size, size]},
            "design": {"horizon": 0.3 * tick},
        }
        run = run_own(definition, *f"sampler={sampler} sampler.budget=14".split())
        starts = pd.read_csv(run.folder / "starts.csv")
        residuals = pd.read_csv(run.folder / "rounds.csv").residual
        errors = [
            run.metrics[key] for key in ("drift_error", "covariance_error", "rrmse", "misfit")
        ]
        found.append([*starts.x, *starts.y / size, *residuals, *errors])
    assert found[1] == pytest.approx(found[0], rel=0.01)


def test_relative_errors_measure_each_state_by_its_range():
    keys = {"domain": {"y": [-2e-9, 2e-9]}, "diffusion": [[1, 0], [0, 1e-9]]}
    true, off = (system("xy", drift=[1, f], **keys) for f in (1e-9, 2e-9))
    assert field_errors(true, off)["drift_error"] == pytest.approx(0.5**0.5)


def test_a_stiff_domain_gets_graded_horizons(run_own):
    definition = {
        "states": ["x"],
        "drift": ["-exp(3*x)"],
        "diffusion": [0.3],
        "domain": {"x": [0, 2]},
    }
    metrics = run_own(definition, "sampler.budget=300").metrics
    horizons = metrics["design"]["horizons"]
    assert horizons[0]["horizon"] >= 8 * horizons[-1]["horizon"]
    assert sum(level["starts"] for level in horizons) == 300
    assert metrics["drift_error"] < 0.01
    assert metrics["covariance_error"] < 0.03
    assert 0.7 < metrics["misfit"] < 1.4


def test_graded_horizons_keep_each_starts_own_clock():
    true = system("x", domain={"x": [0, 2], "t": [0, 1]}, drift=["10*t - x^3"], diffusion=[0.1])
    model = fit(true, Quadrature(), starts=400, horizon=0.3, graded=True).model
    assert field_errors(true, model)["drift_error"] < 0.005


@pytest.mark.parametrize("noise", ["0.1*q^2", "0.15*(p^2 + q^2)"])
def test_spinode_reports_a_misfit_near_one_for_a_right_model(run_own, noise):
    definition = PLANE | {"hamiltonian": OSCILLATOR, "noise_hamiltonians": [noise]}
    metrics = run_own(definition, "learner=spinode", "sampler=sobol", "sampler.budget=24").metrics
    assert metrics["drift_error"] < 1e-3
    assert 0.7 < metrics["misfit"] < 1.4


def test_spinode_still_reports_the_misfit_of_a_wrong_model():
    true = system("x", drift=["-x + 0.3*sin(12*x)"], diffusion=[0.05])
    assert fit(true, Spinode(), Smooth(10), starts=40, horizon=0.1).misfit > 10


def test_a_falling_rate_settles_the_noise_of_small_batches():
    samples = torch.randn(64, generator=torch.Generator().manual_seed(0))

    def miss(patience):
        optimizer = Adam(epochs=10, learning_rate=0.5, batch_size=4, patience=patience)
        theta = optimizer.minimise(
            lambda theta, items: (theta - samples[items]).square().sum(),
            torch.ones(1), 64, 64, torch.Generator().manual_seed(0), lambda *_: None,
        )  # fmt: skip
        return float((theta - samples.mean()).abs())

    assert miss(3) < 0.01 < miss(None)
