"""The long-time experiments, against what is known exactly."""

import math

import pytest
import torch
from helpers import system

from sdeid.analysis.long_time import LongTime


def experiments(true, start, duration, *models):
    point = torch.tensor(start, dtype=torch.float64)
    return LongTime([true, *models], point, duration, true.period, 0)


def test_additive_noise_raises_the_energy_linearly():
    true = system("pq", 8, hamiltonian="(p^2 + q^2)/2", noise_hamiltonians=["0.4*q"])
    times, means, errors = experiments(true, [1, 0], 10).energy()
    assert ((means[0] - 0.5 - 0.08 * times).abs() <= 4 * errors[0] + 1e-9).all()


def test_the_symplectic_defect_is_the_loss_of_area():
    keys = {"hamiltonian": "p^2/2 - cos(q)", "noise_hamiltonians": ["0.3*sin(q)"]}
    damped = system("pq", drift=["-sin(q) - p/4", "p"], diffusion={"p": ["0.3*cos(q)"]})
    times, (true, other) = experiments(system("pq", **keys), [1, 0], 2, damped).symplectic_defect()
    assert true.max() < 1e-6
    assert other == pytest.approx(1 - (-times / 4).exp(), abs=1e-4)


def test_the_section_of_uncoupled_oscillators_is_circles():
    true = system(["p", "r", "q", "s"], hamiltonian="(p^2 + q^2)/2 + 0.7*(r^2 + s^2)")
    section = experiments(true, [1, 0, 0, 0.5], 30).section()
    radii, orbits = section.points[0].norm(dim=0), section.orbits[0]
    assert len(radii) == 48 * 4
    assert max(radii[orbits == k].std() for k in range(48)) < 1e-3
    assert 0.7 * radii.max() ** 2 < 0.5 + 0.7 / 4


def test_the_stroboscopic_section_of_a_linear_oscillator_is_its_steady_response():
    true = system("pq", domain={"t": [0, 7]}, hamiltonian="(p^2 + q^2)/2", forces=["cos(t) - p"])
    # q = sin t, so that (q, p) = (0, 1) at whole periods.
    last = experiments(true, [0, 0, 0], 8 * math.pi).section().points[0][:, -1]
    assert last == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("force", "period"),
    [("cos(2*t) + sin(3*t)", 2 * math.pi), ("cos(t) + cos(sqrt(2)*t)", None), ("t*cos(t)", None)],
)
def test_the_period_of_a_forcing(force, period):
    assert system("x", drift=[f"{force} - x"]).period == pytest.approx(period)
