"""The user's own torch modules, and networks of any shape."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import fit, random_points, system
from torch import nn

import sdeid
from sdeid import SdeidError
from sdeid.analysis.errors import hamiltonian_errors
from sdeid.learners.quadrature import Quadrature
from sdeid.models.mlp import ACTIVATIONS, MLP
from sdeid.models.module import ModuleFunction
from sdeid.models.modules import Modules

BOX = torch.tensor([[-1.0, 0.0], [3.0, 0.5]], dtype=torch.float64)
SMALL = "system=grazing", "sampler.budget=60", "design.paths=20", "plots=false"


class Net(nn.Module):
    def __init__(self, outputs=1, width=4, squash=torch.tanh):
        super().__init__()
        self.inner, self.outer, self.squash = nn.Linear(2, width), nn.Linear(width, outputs), squash
        self.register_buffer("centre", torch.rand(2))

    def forward(self, x):
        return self.outer(self.squash(self.inner(x - self.centre)))


class Quadratic(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x.square() @ self.k


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.level.expand_as(x)


def wrapped(module):
    return ModuleFunction.of(module, "hamiltonian", {}, 2, BOX, 1)


def network(activation):
    family = MLP(5, 2, activation)
    return family.build(2, BOX, BOX.new_ones(1), torch.Generator().manual_seed(0))[0]


@pytest.mark.parametrize("kind", [*ACTIVATIONS, "module"])
def test_derivatives_and_their_responses_match_differences(kind):
    function = wrapped(Net()) if kind == "module" else network(kind)
    points, steps = random_points(BOX, 6), 1e-6 * torch.eye(2, dtype=torch.float64)[..., None]
    for order in (0, 1, 2):
        ahead, behind = (
            torch.stack([function.derivatives(points + sign * h, (order,)) for h in steps], 1)
            for sign in (1, -1)
        )
        with torch.inference_mode():
            exact = function.derivatives(points, (order + 1,))
        assert exact == pytest.approx((ahead - behind).flatten(0, 1) / 2e-6, rel=1e-4, abs=1e-5)
    move = 1e-6 * torch.linspace(-1, 1, len(function.theta), dtype=torch.float64)
    ahead, behind = (
        replace(function, theta=function.theta + sign * move).derivatives(points, (1, 2))
        for sign in (1, -1)
    )
    responses = function.sensitivity(points[..., None], (1, 2), points.new_ones(1))
    assert pytest.approx((ahead - behind) / 2, rel=1e-4, abs=1e-11) == (responses @ move).T


def test_a_deep_hamiltonian_network_learns():
    true = system("pq", hamiltonian="p^2/2 - cos(q)")
    model = fit(true, Quadrature(), MLP(8, 2, "silu"), starts=150, horizon=0.2).model
    assert hamiltonian_errors(true, model, true.box)["eps_h0"] < 0.003


def test_modules_as_hamiltonians_find_their_constants_on_several_threads(monkeypatch):
    true = system("pq", hamiltonian="p^2/2 + 2*q^2", noise_hamiltonians=["0.1*(p^2 + q^2)"])
    own = Quadratic()
    family = Modules({"hamiltonian": own, "noise_hamiltonians[0]": own})
    monkeypatch.setattr("sdeid.models.fitted.CACHED_VALUES", 2000)
    torch.set_num_threads(2)
    try:
        model = fit(true, Quadrature(), family, starts=100, paths=40, horizon=0.2).model
    finally:
        torch.set_num_threads(1)
    assert model.theta().abs() == pytest.approx([0.5, 2, 0.1, 0.1], rel=0.05)
    assert own.k.tolist() == [1, 1]


def test_a_module_is_fitted_saved_and_loaded_from_python(tmp_path):
    true = system("xy", drift=["-x + y", "-2*y"], diffusion=[[0.5, 0], [0, 0.5]])
    x = np.random.default_rng(0).normal(size=(100, 2))
    paths = true.simulate(x, np.arange(30) * 0.05).transpose(1, 0, 2)
    torch.manual_seed(0)
    result = sdeid.fit(paths, 0.05, drift=nn.Linear(2, 2), diffusion=Level, measurement_noise=0)
    weight = result.modules["drift"].weight.detach()
    assert weight == pytest.approx(np.array([[-1, 1], [0, -2]]), abs=0.25)
    assert result.covariance(x[0]) == pytest.approx(np.eye(2) / 4, abs=0.02)
    assert copy.deepcopy(result).drift(x) == pytest.approx(result.drift(x))

    sdeid.save(result, path := tmp_path / "model.safetensors")
    again = sdeid.load(path, drift=nn.Linear(2, 2), diffusion=Level)
    assert again.uncertainty(x) == pytest.approx(result.uncertainty(x))
    assert again.drift(x) == pytest.approx(result.drift(x))
    with pytest.raises(SdeidError, match="drift is a Linear, and a saved run holds no code"):
        sdeid.load(path)
    with pytest.raises(SdeidError, match="other parameters"):
        sdeid.load(path, drift=nn.Linear(2, 2, bias=False), diffusion=Level)


def test_a_run_needs_its_class_named_again(sdeid_command):
    run = sdeid_command(*SMALL, "model.drift._target_=test_modules.Net", "model.drift.width=3")
    assert run.metrics["fitted"] == "torch+smooth"
    assert run.metrics["drift_error"] < 0.4
    evaluate = "mode=evaluate", f"run={run.folder}", "plots=false"
    assert "holds no code" in sdeid_command(*evaluate).text
    again = sdeid_command(*evaluate, "model.drift._target_=test_modules.Net")
    assert again.metrics["drift_error"] == pytest.approx(run.metrics["drift_error"])
    with pytest.raises(SdeidError, match="computes something else"):
        sdeid.load(run.folder, drift=Net(width=3, squash=torch.sin))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Tanh(), "no parameters to train"),
        (nn.Linear(3, 1), r"It must take one float64 tensor of shape \(n, 2\)"),
        (nn.Linear(2, 3), r"returned \(7, 3\). Return a tensor of shape \(n, 1\)"),
        (Net(squash=lambda x: x - x.mean(0)), "mixes its rows"),
        (Net(squash=lambda x: (-x.abs()).log()), "NaN"),
    ],
)
def test_an_unfit_module_is_refused(module, message):
    with pytest.raises(SdeidError, match=message):
        wrapped(module)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model=torch", "needs a module"),
        ("model.drift._target_=test_modules.Missing", "Cannot import model.drift._target_"),
        ("model.drift={_target_:test_modules.Net,depth:2}", "unexpected keyword argument 'depth'"),
        ("model.hamiltonian._target_=test_modules.Net", "This fit has no hamiltonian"),
    ],
)
def test_a_mistaken_command_is_refused(sdeid_command, key, message):
    run = sdeid_command(*SMALL, key)
    assert run.code
    assert message in run.text
