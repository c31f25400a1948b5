import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, observed, random_points, shipped, system

import sdeid
from sdeid.analysis.errors import field_errors
from sdeid.data.design import Design
from sdeid.data.observe import observe
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.spinode import Spinode
from sdeid.learners.unscented import SigmaPoints
from sdeid.models.fitted import Slope
from sdeid.sampling.rmas import peaks
from sdeid.sampling.situation import candidate_set
from sdeid.sampling.surface import Surface
from sdeid.sampling.variance import most_telling
from sdeid.sde.simulation import Simulator

SPINODE = ("learner=spinode", "plots=false")


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_sigma_points_have_the_given_moments(rank):
    g = torch.randn(3, rank, 5, generator=torch.Generator().manual_seed(0)).double()
    covariance, third = torch.einsum("akn,bkn->abn", g, g), 0.02 * g.pow(3).sum(1) * (rank == 1)
    cloud = SigmaPoints(3, skewed=True).of(covariance, third)
    close = {"atol": 1e-7, "rtol": 0}
    torch.testing.assert_close(cloud.mean(cloud.offsets), 0 * third, **close)
    torch.testing.assert_close(
        cloud.mean(cloud.offsets[:, None] * cloud.offsets), covariance, **close
    )
    torch.testing.assert_close(cloud.mean(cloud.offsets**3), third, **close)
    torch.testing.assert_close(cloud.change(cloud.offsets + 1)[1], 3 * covariance, **close)


def test_reduced_moments_are_those_of_geometric_brownian_motion():
    sde = system("x", drift=["0.5*x"], diffusion=["0.3*x"])
    design = Design(paths=400_000, perturbation=0.1, reduced=True)
    data = observe(sde, torch.ones(1, 2).double(), design, Simulator(), (0,))
    assert data.covariances[0, 0, :, 0].tolist() == pytest.approx([0.01] * 2, rel=0.01)
    assert data.means[0, :, 1].tolist() == pytest.approx([np.exp(0.5)] * 2, rel=0.002)
    variance = np.e * (1.01 * np.exp(0.09) - 1)
    assert data.covariances[0, 0, :, 1].tolist() == pytest.approx([variance] * 2, rel=0.015)


def test_a_large_offset_does_not_drown_a_small_noise():
    sde = system("x", domain={"x": [1e6, 1e6 + 1]}, drift=[0], diffusion=[0.01])
    data = observed(sde, Spinode(), starts=2)
    assert float(data.covariances[..., -1].mean()) == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize("learner", [Spinode(), Quadrature()], ids=str)
def test_impacts_stay_out_of_the_fit(learner):
    true = system(
        "xv", domain={"x": [0, 1]}, drift=["v", "-x"], diffusion={"v": 0.3},
        walls={"x": {"low": 0, "velocity": "v", "restitution": 0.5}},
    )  # fmt: skip
    model = fit(true, learner, starts=200, horizon=0.25).model
    assert field_errors(true, model)["drift_error"] < 0.02
    assert model.simulate([[0.1, -1.0]] * 20, [0, 0.5, 1])[..., 0].min() >= 0


def test_the_posterior_matches_the_actual_errors():
    true = shipped("grazing").system
    x, u = random_points(true.box, 50).T.split(1, dim=1)
    scores = []
    for seed in range(8):
        model = fit(true, Spinode(), seed=seed, starts=60, horizon=0.25).model
        scores.append((model.drift(x, u) - true.drift(x, u)) / model.uncertainty(x, u)[:, 0])
    assert 0.6 < torch.cat(scores).square().mean().sqrt() < 1.5


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("system=grazing sampler=grid", 0.004),
        ("system=grazing sampler=rmas sampler.budget=40", 0.025),
        ("system=rayleigh_vdp sampler=variance", 0.007),
        ("system=rayleigh_vdp sampler=rmas design.perturbation=0.25", 0.01),
        ("system=competition sampler=rmas", 0.003),
        ("system=kubo sampler.budget=60", 0.02),
    ],
)
def test_spinode_is_accurate(sdeid_command, options, limit):
    assert sdeid_command(*SPINODE, *options.split()).metrics["rmse"] < limit


@pytest.mark.parametrize("learner", ["gauss3", "kramers_moyal", "likelihood", "spinode"])
@pytest.mark.parametrize("sampler", ["rmas", "variance"])
def test_the_loop_works_with_every_learner(sdeid_command, learner, sampler):
    options = f"learner={learner}", f"sampler={sampler}", "sampler.budget=24"
    run = sdeid_command("system=pendulum", *options, "preset=smoke", "plots=false")
    rounds, starts = (pd.read_csv(run.folder / name) for name in ("rounds.csv", "starts.csv"))
    assert rounds.n_starts.iloc[-1] == len(starts.drop_duplicates(["p", "q"])) == 24
    assert len(list(run.folder.glob("rounds/*"))) == len(rounds) > 1
    last = sdeid.load(run.folder / f"rounds/{len(rounds):03}.safetensors")
    assert field_errors(sdeid.system("pendulum"), last)["rmse"] == run.metrics["rmse"]


@pytest.mark.parametrize("options", ["", "sampler.residual=truth sampler.withheld=0.9"])
def test_the_loop_stops_at_a_threshold(sdeid_command, options):
    run = sdeid_command(
        *SPINODE, "system=grazing", "sampler=rad", "sampler.threshold=0.03", *options.split()
    )
    residuals = pd.read_csv(run.folder / "rounds.csv").residual
    assert residuals.iloc[-1] < 0.03 <= residuals.iloc[:-1].to_numpy().min(initial=1)
    assert run.metrics["n_starts"] < 100


def test_staged_uniform_starts_are_all_different(sdeid_command):
    run = sdeid_command(*SPINODE, "system=grazing", "sampler=random", "preset=smoke")
    assert pd.read_csv(run.folder / "starts.csv").x.nunique() == 16


def test_variance_sampling_needs_a_posterior(sdeid_command):
    assert "optimizer=lm" in sdeid_command("sampler=variance", "preset=paper").text


def test_rmas_takes_one_point_at_each_peak():
    candidates = candidate_set(2, 10, torch.Generator())
    x, y = candidates
    surface = Surface(
        candidates, -((x - 0.25) * (x - 0.75)).square() - (y - 0.5).square() + 1e-3 * x
    )
    found = candidates[:, peaks(surface, candidates)].T
    np.testing.assert_allclose(found, [[0.75, 0.5], [0.25, 0.5]], atol=0.03)


def test_rmas_falls_back_on_saddle_points():
    """Neither candidate is a maximum along both axes; the second is one along the first axis."""
    candidates = torch.tensor([[0.0, 0.5], [0.0, 0.0]]).double()
    assert peaks(lambda p: p[1] - (p[0] - 0.5).square(), candidates) == [1]


@pytest.mark.parametrize("variables", [1, 2, 4, 10, 30])
def test_candidates_do_not_grow_with_dimension(variables):
    assert 1500 < candidate_set(variables, 100, torch.Generator()).shape[1] <= 1600


@pytest.mark.parametrize("seed", range(3))
def test_the_variance_sampler_picks_as_a_search_by_matrix_inverses_would(seed):
    rng, spans = np.random.default_rng(seed), [[0, 1, 2], [2, 3], [4, 5]]
    wanted, measured = np.zeros((2, 3, 30, 6))
    for row, span in enumerate(spans):
        wanted[row][:, span], measured[row][:, span] = rng.normal(size=(2, 30, len(span)))
    errors, root = rng.uniform(0.5, 2, (3, 30)), rng.normal(size=(6, 12))
    information, metric = root @ root.T, np.einsum("rip,riq->pq", wanted, wanted)
    picks = most_telling(
        torch.tensor(np.linalg.inv(information)),
        *(
            [
                Slope(torch.tensor(s), torch.tensor(j[:, s]))
                for j, s in zip(rows, spans, strict=True)
            ]
            for rows in (wanted, measured)
        ),
        torch.tensor(errors),
        torch.arange(30) < 2,
    )
    added, free = np.einsum("rip,riq,ri->ripq", measured, measured, 1 / errors), set(range(2, 30))
    for _ in range(8):
        left = np.einsum("pq,ripq->i", metric, np.linalg.inv(information + added))
        best = min(free, key=left.__getitem__)
        assert next(picks) == best
        information, free = information + added[:, best].sum(0), free - {best}
