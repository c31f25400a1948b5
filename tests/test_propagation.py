"""The moment equations, and the small-matrix algebra under them."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sdeid.sde import matrices
from sdeid.statespace.propagation import Propagator, entries_among


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def carry(rates, x, time, noisy, exposure=0.0, **options):
    x, d = tensor(x), len(x)
    propagator = Propagator(rates, tensor([[-4] * d, [4] * d]), entries_among(noisy), **options)
    times = tensor(time).expand(x.shape[1])
    return propagator.carry_exposed((x, x.new_zeros(d, *x.shape)), x[:0], times, exposure, d)


def oscillator(points):
    x, v = points
    return torch.stack([v, -2 * x - 0.3 * v, torch.full_like(x, 0.5)])


def van_loan(time):
    a, g = np.array([[0, 1], [-2, -0.3]]), np.diag([0, 0.5])
    whole = scipy.linalg.expm(np.block([[-a, g], [np.zeros((2, 2)), a.T]]) * time)
    return whole[2:, 2:].T, whole[2:, 2:].T @ whole[:2, 2:]


@pytest.mark.parametrize("cumulant_closure", [False, True])
def test_a_linear_system_with_degenerate_noise_has_its_exact_moments_at_any_times(cumulant_closure):
    times = [0.01, 0.4, 2.0]
    end = carry(
        oscillator, [[1.0] * 3, [0.5] * 3], times, [1], step=0.02, cumulant_closure=cumulant_closure
    )
    for k, time in enumerate(times):
        flow, covariance = van_loan(time)
        np.testing.assert_allclose(end.mean[:, k], flow @ [1, 0.5], atol=1e-7)
        np.testing.assert_allclose(end.covariance[..., k], covariance, rtol=1e-4)


def test_the_moments_converge_at_fourth_order():
    ends = [carry(oscillator, [[1.0], [0.5]], 1.0, [1], step=h) for h in (1 / 8, 1 / 16)]
    errors = [np.abs(end.covariance[..., 0].numpy() - van_loan(1.0)[1]).max() for end in ends]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.3)


def test_cumulants_remove_the_gaussian_closures_bias_in_a_double_well():
    x, dx = np.linspace(-3.5, 3.5, 351, retstep=True)
    f, half = x - x**3, (0.3 + 0.2 * x**2) / 2
    up, down = half / dx**2 + f / (2 * dx), half / dx**2 - f / (2 * dx)
    generator = np.diag(up[:-1], 1) + np.diag(down[1:], -1)
    exact = scipy.linalg.expm((generator - np.diag(generator.sum(1))) * 0.5)
    variance, inner = exact @ x**2 - (exact @ x) ** 2, np.abs(x) < 1.5

    def error(cumulant_closure):
        end = carry(
            lambda p: torch.stack([p[0] - p[0] ** 3, 0.3 + 0.2 * p[0] ** 2]),
            [x[inner]], 0.5, [0], step=0.05, cumulant_closure=cumulant_closure,
        )  # fmt: skip
        return np.abs(end.covariance[0, 0].numpy() / variance[inner] - 1).max()

    assert error(cumulant_closure=False) > 0.02
    assert error(cumulant_closure=True) < 0.002


def test_the_mean_over_an_exposure_of_brownian_motion_has_berglunds_variance():
    def walk(points):
        return torch.stack([0 * points[0] + 2, 0 * points[0] + 0.3])

    end = carry(walk, [[0.0]], 1.0, [0], exposure=0.6)
    np.testing.assert_allclose(end.mean[:, 0], [2, 2 * 0.7])
    np.testing.assert_allclose(end.covariance[..., 0], 0.3 * np.array([[1, 0.7], [0.7, 0.6]]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_batched_algebra_agrees_with_numpy(rows, d, seed):
    rng = np.random.default_rng(seed)
    u, a = rng.normal(size=(3, rows, d)), rng.normal(size=(3, d, d))
    s = a @ a.transpose(0, 2, 1) + np.eye(d)
    u_, a_, s_ = (tensor(m).permute(1, 2, 0) for m in (u, a, s))

    def check(ours, theirs, **tolerance):
        np.testing.assert_allclose(ours.permute(2, 0, 1), theirs, **({"atol": 1e-10} | tolerance))

    check(matrices.product(u_, a_), u @ a)
    check(
        matrices.inverse_lower(matrices.clipped_cholesky(s_)), np.linalg.inv(np.linalg.cholesky(s))
    )
    check(matrices.symmetric(matrices.lower_triangle(s_), len(s_)), s)
    check(matrices.exponential(a_ / 4, 4), scipy.linalg.expm(a / 4), atol=2e-3)


def test_a_noise_along_one_axis_and_a_curved_drift_give_no_blow_up():
    def rates(points):
        p, q = points
        return torch.stack([-2 * q + 0.01 * q**3, 2 * p, 0.09 * q**2, -0.09 * p * q, 0.09 * p**2])

    starts = [[3.0] * 41, np.linspace(-0.5, 0.5, 41)]
    coarse, fine = (
        carry(rates, starts, 0.25, [0, 1], step=h, cumulant_closure=True) for h in (0.25, 0.01)
    )
    np.testing.assert_allclose(coarse.covariance, fine.covariance, atol=0.004)
