"""A model as text, HTML, LaTeX and SymPy."""

import numpy as np
import pandas as pd
import pytest
import sympy
from test_figures import PLAIN, relaxing, true_system

import sdeid


@pytest.fixture(scope="module")
def fitted():
    x, y = relaxing(2000), relaxing(2000, seed=1)
    table = pd.DataFrame({"<b>$cost_%$": x, "θ": 0.6 * x + 0.8 * y})
    return sdeid.fit(table, 0.1, **PLAIN)


def evaluated(own, matrix, point):
    return np.array(matrix.subs(dict(zip(own.variables, point, strict=True))), dtype=float)


@pytest.mark.parametrize("name", ["kubo", "grazing", "fitted"])
def test_expressions_are_the_coefficients(name, fitted):
    sde = fitted if name == "fitted" else sdeid.system(name)
    own, d, point = sde.expressions(), sde.structure.dimension, sde.box[1].numpy() * 0.7
    assert own.variables == tuple(map(sympy.Symbol, sde.structure.variables))
    at = point[:d], point[d:] if sde.structure.inputs else None
    assert evaluated(own, own.f, point)[:, 0] == pytest.approx(sde.drift(*at))
    for matrix in own.G, 2 * own.D, own.g * own.g.T:
        assert evaluated(own, matrix, point) == pytest.approx(sde.covariance(*at))


def test_the_noise_is_stated_in_all_three_forms():
    by_amplitude = true_system("x", drift=["-x"], diffusion=["0.5*x"])
    assert str(by_amplitude).splitlines()[1:] == [
        "f[x] = -x",
        "g[x] = 0.5*x",
        "As a covariance: G[x,x] = 0.25*x**2",
        "As a diffusion coefficient: D[x,x] = 0.125*x**2",
    ]
    assert r"D_{x,x} &= 0.125 x^{2}" in by_amplitude.latex()
    by_covariance = true_system("xy", drift=["-x", "-y"], covariance=[[4], [2, 10]])
    assert "As an amplitude: g[x,1] = 2, g[y,1] = 1, g[y,2] = 3" in repr(by_covariance)


def test_a_notebook_shows_the_equation_and_the_verdict(fitted):
    page, (name, _) = fitted._repr_html_(), fitted.structure.states
    assert f"f[{name}] = " in page
    assert fitted.verdict.text in page
    assert "<b>" not in page
    assert r"\mathrm{" + name.replace("_", r"\_") + "}" in fitted._repr_latex_()
    assert r"f_{{\theta}} &= " in fitted.latex()
    assert fitted.latex().isascii()


def test_no_repr_is_a_dump_of_tensors(fitted):
    parts = fitted.model, fitted.estimate, fitted.state_space, fitted.forecaster, fitted.draws(1)
    for shown in fitted, *parts, sdeid.system("kubo"):
        assert "tensor(" not in repr(shown)
        assert " object at " not in repr(shown)


def test_regimes_are_written_one_by_one():
    regimes = [{"diffusion": [1]}, {"diffusion": [3]}]
    sde = true_system("x", drift=["-x"], regimes=regimes, shares=[0.5, 0.5])
    assert sde.latex().count("Population") == str(sde).count("g[x] = ") == 2
    assert sde.regimes[1].expressions().G[0] == 9
    with pytest.raises(sdeid.SdeidError, match=r"sde.regimes\[0\]"):
        sde.expressions()


def test_a_smooth_model_has_no_formula():
    sde = sdeid.fit(relaxing(500), 0.1, model="smooth", **PLAIN)
    assert r"f_{x} &= \text{a smooth function}" in sde.latex()
    with pytest.raises(sdeid.SdeidError, match="model=sparse"):
        sde.expressions()


def test_the_finding_names_the_kind_of_process(fitted):
    kind, rest = fitted.finding
    assert kind.endswith("has a linear drift, and noise that does not depend on the state.")
    assert rest.startswith("There is one stable state")
