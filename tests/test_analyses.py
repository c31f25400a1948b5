import math

import numpy as np
import pytest
from helpers import system
from scipy.stats import norm

import sdeid
from sdeid.analysis.bifurcation import scan
from sdeid.analysis.density import Density, stationary_density
from sdeid.analysis.equilibria import equilibria
from sdeid.analysis.errors import field_errors
from sdeid.analysis.escape import Escape, simulate_escape, solve_escape
from sdeid.analysis.survey import Survey

GRAZING = sdeid.system("grazing")


def test_grazing_equilibria():
    found = equilibria(GRAZING, {"D": 0}, [[0.1], [8]])
    np.testing.assert_allclose(
        [e.state[0] for e in found], [0.737934, 2.100240, 5.161826], atol=1e-6
    )
    assert [e.stability for e in found] == ["stable", "unstable", "stable"]


def test_pendulum_equilibria():
    found = equilibria(sdeid.system("pendulum"))
    found = sorted((round(e.state[1], 6), e.stability) for e in found)
    assert found == [(-3.141593, "saddle"), (0, "neutral"), (3.141593, "saddle")]


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (0.01, [0.489107, 0.178941, 0.031231]),
        (0.05, [0.740183, 0.497421, 0.200307]),
        (0.12, [0.779300, 0.559142, 0.246935]),
    ],
)
def test_grazing_escape_probability(noise, expected):
    x, probability, _ = solve_escape(GRAZING, [2.10, 5.16], {"D": noise})
    np.testing.assert_allclose(np.interp([2.5, 3, 4], x, probability), expected, atol=2e-5)


def test_brownian_motion_escapes_as_in_the_textbook():
    x, probability, time = solve_escape(system("x", drift=[0], diffusion=[0.5]), [0, 1])
    np.testing.assert_allclose(probability, 1 - x, atol=1e-9)
    np.testing.assert_allclose(time, 4 * x * (1 - x), atol=1e-9)


def test_monte_carlo_escape_agrees_with_the_boundary_value_problem():
    exact = solve_escape(GRAZING, [2.10, 5.16], {"D": 0.05})
    x, probability, time = simulate_escape(GRAZING, [2.5, 4.0], [2.10, 5.16], {"D": 0.05}, 20_000)
    np.testing.assert_allclose(probability, np.interp(x, exact.x, exact.probability), atol=0.01)
    np.testing.assert_allclose(time, np.interp(x, exact.x, exact.time), rtol=0.03)


def test_stationary_density_of_one_state_is_gaussian():
    density = stationary_density(system("x", drift=["-x"], diffusion=[1]), Density({"x": [-4, 4]}))
    edges = density.edges[0]
    exact = np.diff(norm.cdf(edges, scale=0.5**0.5)) / np.diff(edges)
    np.testing.assert_allclose(density.values, exact, atol=1e-4)
    assert density.beyond == pytest.approx(2 * norm.sf(2.04, scale=0.5**0.5), rel=0.05)


def test_simulated_density_is_boltzmanns_with_an_elastic_wall():
    sde = system(
        "xv", reach=5, domain={"x": [0, 5]}, drift=["v", "-x - v"], diffusion={"v": "sqrt(2)"},
        walls={"x": {"low": 0, "velocity": "v"}},
    )  # fmt: skip
    density = stationary_density(sde, Density({"x": [0, 3], "v": [-3, 3]}, bins=8, duration=40))
    x, v = (np.diff(norm.cdf(edges)) / np.diff(edges) for edges in density.edges)
    error = np.linalg.norm(density.values - 2 * np.outer(x, v)) / np.linalg.norm(density.values)
    assert error < 0.025
    assert 0 < density.noise < 0.025


def test_an_impact_reverses_and_shrinks_the_velocity():
    wall = {"x": {"high": 1, "velocity": "v", "restitution": 0.5}}
    ball = system("xv", reach=1, drift=["v", 0], walls=wall)
    np.testing.assert_allclose(ball.simulate([0.0, 1.0], [0, 2], step=0.3)[1], [0.5, -0.5])


def test_scan_finds_a_pitchfork():
    sde = system("x", inputs={"a": 0}, domain={"a": [-1, 1]}, drift=["a*x - x^3"], diffusion=[0.3])
    done = scan(sde, Density({"x": [-2, 2]}, bins=101), "a", np.linspace(-0.5, 0.5, 6))
    assert done.changes == [pytest.approx(0, abs=1e-12)]


def test_scan_finds_the_impact_oscillators_p_bifurcation():
    settings = Density({"x1": [0, 4], "x2": [-4, 4]}, bins=20, paths=1000, duration=400, step=0.2)
    done = scan(sdeid.system("rayleigh_vdp_wide"), settings, "D2", [0.005, 0.05])
    assert [shape.on_unstable for shape in done.shapes] == [False, True]


def test_an_analysis_beyond_the_data_says_so():
    sde = system("x", reach=1, drift=["-x"], diffusion=[1])
    assert not Survey(Escape([-1, 1])).of(sde, sde, 0).beyond_data
    assert len(Survey(Escape([-1, 2]), Density({"x": [-3, 3]})).of(sde, sde, 0).beyond_data) == 2


def test_rmse_and_m_h():
    true = system("xy", drift=[1, 1], diffusion=[[1, 0], [0, 1]])
    errors = field_errors(true, system("xy", drift=[1.3, 1], diffusion=[[1, 0], [0, -1.4]]))
    assert errors["rmse"] == pytest.approx(math.sqrt(0.25 / 2))
    assert errors["m_h"] == pytest.approx(0.4)
