import math

import numpy as np
import pytest
import torch
import torchsde
from helpers import random_points, shipped, system

from sdeid import SdeidError
from sdeid.sde.base import SDE
from sdeid.sde.simulation import Simulator, wiener

KUBO = shipped("kubo").system


def along(sde, method, starts, increments):
    """Integrate to t = 1 along given Wiener increments, (steps, noises, n)."""
    pieces = iter(increments)
    walk = Simulator(method, 1 / len(increments)).walk(sde, starts, [0, 1], lambda h: next(pieces))
    return list(walk)[-1]


def slope(steps, errors):
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize(
    ("method", "order"),
    [("euler", 0.5), ("split", 0.5), ("milstein", 1), ("midpoint", 1), ("rk4", 2)],
)
def test_strong_order_against_a_closed_form(method, order):
    """Drift and noise commute here, which gives rk4 a second order."""
    sde = system("x", drift=["-0.5*x"], diffusion=["0.8*x"])
    fine = torch.randn(512, 1, 2000, generator=torch.Generator().manual_seed(0)).double() / 512**0.5
    exact = torch.exp(-0.5 - 0.32 + 0.8 * fine.sum(0))
    steps = [32, 64, 128, 256, 512]
    ends = [
        along(sde, method, torch.ones_like(exact), fine.view(n, -1, 1, 2000).sum(1)) for n in steps
    ]
    assert slope(steps, [(end - exact).abs().mean() for end in ends]) == pytest.approx(
        order, abs=0.12
    )


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("split", 4), ("midpoint", 2), ("rk4", 4)]
)
def test_order_without_noise(method, order):
    sde = system("x", drift=["-x^2"])
    steps = [16, 32, 64]
    errors = [
        abs(sde.simulate([1.0], [0, 1], method=method, step=1 / n)[1, 0] - 0.5) for n in steps
    ]
    assert slope(steps, errors) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_weak_order_is_one(method):
    """A linear system's mean after n steps is the n-th power of its mean after one."""
    sde = system("x", drift=["x"], diffusion=["0.5*x"])
    nodes, weights = (torch.tensor(a) for a in np.polynomial.hermite_e.hermegauss(9))
    steps, errors = [16, 32, 64], []
    for n in steps:
        walk = Simulator(method, 1 / n).walk(
            sde, torch.ones(1, 9).double(), [0, 1 / n], lambda h: nodes[None] * h**0.5
        )
        errors.append(abs(float(list(walk)[-1] @ weights / weights.sum()) ** n - math.e))
    assert slope(steps, errors) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("method", "tolerance"), [("midpoint", 2e-3), ("rk4", 1e-6)])
def test_kubo_follows_its_closed_form(method, tolerance):
    starts = random_points(KUBO.box, 50)
    noise = torch.randn(400, 1, 50, generator=torch.Generator().manual_seed(1)).double() / 20
    exact = torch.complex(*starts) * torch.exp(1j * (2 + 0.3 * noise.sum(0)[0]))
    assert (torch.complex(*along(KUBO, method, starts, noise)) - exact).abs().max() < tolerance


def test_the_default_levy_area_gives_a_free_particle_its_exact_law_in_one_step():
    sde = system("xv", drift=["v", 0], diffusion={"v": 1})
    ends = sde.simulate(np.zeros((200_000, 2)), [0, 1], step=1)[1]
    np.testing.assert_allclose(np.cov(ends.T), [[1 / 3, 1 / 2], [1 / 2, 1]], rtol=0.015)


def test_midpoint_keeps_the_kubo_radius_at_any_step():
    paths = KUBO.simulate([[3.0, 4.0]] * 5, np.linspace(0, 20, 11), method="midpoint", step=0.1)
    np.testing.assert_allclose(np.linalg.norm(paths, axis=2), 5, rtol=1e-11)


def test_midpoint_is_symplectic_with_two_noises():
    sde = shipped("coupled").system
    noise = torch.randn(10, 2, 1, generator=torch.Generator().manual_seed(2)).double() * 0.1**0.5
    start = random_points(sde.box / 2, 1)
    jacobian = torch.autograd.functional.jacobian(lambda x: along(sde, "midpoint", x, noise), start)
    jacobian = jacobian.view(4, 4)
    form = torch.kron(torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(2)).double()
    torch.testing.assert_close(jacobian.T @ form @ jacobian, form, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [("euler", "euler", 1e-12), ("milstein", "srk", 0.02), ("rk4", "srk", 3e-3)],
)
def test_agrees_with_torchsde_on_the_same_wiener_path(ours, theirs, tolerance):
    sde = shipped("pendulum").system
    starts = random_points(sde.box, 20)
    path = torchsde.BrownianInterval(
        0, 1, (20, 1), torch.float64, entropy=3, levy_area_approximation="space-time"
    )
    times = torch.tensor([0.0, 1.0]).double()
    expected = torchsde.sdeint(sde, starts.T, times, bm=path, method=theirs, dt=1 / 1024)[-1]
    noise = torch.stack([path(k / 1024, (k + 1) / 1024).T for k in range(1024)])
    assert (along(sde, ours, starts, noise).T - expected).abs().max() < tolerance


def test_default_step_gives_the_ornstein_uhlenbeck_law_in_any_units():
    for rate, size in ((1, 1), (1e4, 1e-8)):
        noise = size * rate**0.5
        sde = system("x", reach=2 * size, drift=[f"-{rate}*x"], diffusion=[noise])
        ends = sde.simulate(np.full((200_000, 1), size), [0, 0.37 / rate, 1 / rate])[-1] / size
        assert ends.mean() == pytest.approx(math.exp(-1), abs=0.005)
        assert ends.var() == pytest.approx((1 - math.exp(-2)) / 2, rel=0.01)


def test_steps_land_exactly_on_uneven_times():
    times = [0, 0.013, 0.5, 0.5001, 1.7]
    path = system("x", drift=[1]).simulate([0.0], times, method="euler", step=0.3)
    np.testing.assert_allclose(path[:, 0], times, atol=1e-14)


def test_paths_depend_on_the_seed_and_not_on_the_cores():
    starts = np.ones((70_000, 2))
    one = KUBO.simulate(starts, [0, 0.1], seed=5)
    torch.set_num_threads(2)
    try:
        np.testing.assert_array_equal(KUBO.simulate(starts, [0, 0.1], seed=5), one)
    finally:
        torch.set_num_threads(1)
    assert len(np.unique(one[1, :, 0])) > 69_900  # no chunk repeats another's noise
    assert not np.array_equal(KUBO.simulate(starts, [0, 0.1], seed=6), one)


def test_numerical_stratonovich_drift_matches_the_symbolic_one():
    sde = shipped("coupled").system
    points = random_points(sde.box, 10)
    torch.testing.assert_close(SDE.stratonovich(sde, points)[0], sde.stratonovich(points)[0])


def test_divergence_is_an_error():
    with pytest.raises(SdeidError, match="diverged"):
        system("x", drift=["x^3"]).simulate([2.0], [0, 1])


def test_a_start_on_a_singular_point_does_not_shrink_the_step():
    sde = system("x", domain={"x": [0, 2]}, drift=["1 - 2*x"], diffusion=["0.8*sqrt(max(x, 0))"])
    assert Simulator().suited_to(sde, torch.zeros(1, 1).double(), [0, 1]).step > 0.004


@pytest.mark.parametrize("x0", ["a", [[1, 0], [1]], [[1, 2, 3]]])
def test_bad_arrays_are_refused(x0):
    with pytest.raises(SdeidError, match="The states"):
        KUBO.simulate(x0, [0, 1], seed=np.int64(1))


@pytest.mark.parametrize("drift", ["x - x^3", "0"], ids=["forgets its start", "never does"])
def test_long_paths_in_segments_are_those_of_one_walk(drift):
    sde = system("x", drift=[drift], diffusion=["sqrt(0.5 + 0.2*tanh(x)^2)"])
    starts, times = torch.tensor([[-1.0, 0.3, 1.0]]).double(), (2.5 * np.arange(104)).tolist()
    simulator = Simulator("euler", 0.1)
    walked = simulator.walk(sde, starts, times, wiener(1, starts, (4, 0)))
    paths = simulator.run(sde, starts, times, seed=4)
    torch.testing.assert_close(paths, torch.stack(list(walked)), atol=1e-7, rtol=0)
