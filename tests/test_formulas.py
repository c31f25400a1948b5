import math

import numpy as np
import pytest
import sympy
import torch
from helpers import system
from hypothesis import given, settings
from hypothesis import strategies as st

from sdeid import SdeidError
from sdeid.sde import formulas
from sdeid.sde.program import Program

NAMES = {name: formulas.symbol(name) for name in ("x", "lambda", "E", "θ")}


def value(text, x=0.7):
    expression = formulas.parse(text, NAMES, "f")
    return float(
        Program(list(NAMES.values()), [expression])(torch.tensor(np.array([[x], [2], [3], [5]])))
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2*x^2 + 1", 1.98),
        ("-x**2", -0.49),
        ("lambda * E - θ", 1),
        ("1e-1 * x + 1.E1", 10.07),
        ("2^3^2", 512),
        ("1/2 * x", 0.35),
        ("x^7 - x^4 + 1/x^2", 0.7**7 - 0.7**4 + 0.7**-2),
        ("max(x, 1) + min(x, 0) + abs(-x)", 1.7),
        ("pi * ln(x) − sqrt(x)", math.pi * math.log(0.7) - 0.7**0.5),
        (" + ".join(["x"] * 300), 210),
    ],
)
def test_formulas_have_their_usual_value(text, expected):
    assert value(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "x.real",
        "(lambda: 1)()",
        "[x for x in (1,)]",
        "x if x else 1",
        "'a' * 3",
        "2 x",
        "sin(x, 2)",
        "y",
        "1/0",
        "x/0",
        "sqrt(-1)",
        "9**9**9**9",
        "exp(exp(exp(exp(9))))",
        "1e999",
        "(" * 1500 + "x" + ")" * 1500,
        "sin(" * 50 + "x" + ")" * 50,
        "x+" * 3000 + "x",
        "",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(SdeidError, match="Cannot read f"):
        formulas.parse(text, NAMES, "f")


expressions = st.recursive(
    st.sampled_from(["x", "2", "0.3", "x^2", "x^5"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("{}({})".format, st.sampled_from(["sin", "tanh", "atan", "abs"]), inner)
        | st.builds("{} / (2 + cos({}))".format, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(expressions)
def test_programs_agree_with_sympy_and_text_round_trips(text):
    expression = formulas.parse(text, NAMES, "f")
    expected = float(sympy.sympify(text.replace("^", "**")).subs("x", 0.7))
    assert value(text) == pytest.approx(expected, abs=1e-9)
    assert value(formulas.text(expression)) == pytest.approx(expected, abs=1e-9)


# Without brackets, so that precedence and associativity are put to the test.
operands = st.sampled_from(["x", "-x", "E", "3", "0.5", "1e-2", "x**2", "E**-1", "2**x**2"])
chains = st.builds(
    lambda first, rest: first + "".join(map("".join, rest)),
    operands,
    st.lists(st.tuples(st.sampled_from("+-*/"), operands), max_size=6),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(chains)
def test_formulas_agree_with_python_arithmetic(text):
    expected = pytest.approx(eval(text, {"x": 0.7, "E": 3}), rel=1e-9, abs=1e-9)
    assert value(text) == expected
    assert value(text.replace("**", "^")) == expected


tokens = [*NAMES, *formulas.FUNCTIONS, *"+-*/^(),.019 ", "pi", "1e308", "1j", "**", "'", "\0"]
extremes = st.recursive(
    st.sampled_from(["x", "θ", "0", "1", "-1", "0.5", "999", "1e308", "1e-308", "pi"]),
    lambda inner: (
        st.builds("({}){}({})".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds("{}({})".format, st.sampled_from(list(formulas.FUNCTIONS)), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=5,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.text() | st.lists(st.sampled_from(tokens), max_size=8).map("".join) | extremes)
def test_any_text_gives_an_expression_or_our_own_error(text):
    try:
        outcome = formulas.parse(text, NAMES, "f").free_symbols <= set(NAMES.values())
    except SdeidError as error:
        outcome = str(error).startswith("Cannot read f")
    assert outcome


def test_hamiltonians_give_the_ito_drift_and_noise():
    kubo = system("pq", hamiltonian="p^2 + q^2", noise_hamiltonians=["0.15*(p^2 + q^2)"])
    np.testing.assert_allclose(kubo.drift([[1.0, 2.0]]), [[-4 - 0.045, 2 - 0.09]])
    np.testing.assert_allclose(kubo.diffusion([[1.0, 2.0]]), [[[-0.6], [0.3]]])


def test_stratonovich_drift_gains_the_correction():
    sde = system("x", drift=["-x"], diffusion=["0.4*x"], convention="stratonovich")
    np.testing.assert_allclose(sde.drift([[2.0]]), [[-2 + 0.16]])


def test_inputs_have_defaults_and_go_by_name_or_order():
    sde = system("x", inputs={"D": 3}, domain={"D": [0, 5]}, drift=["D*x"])
    x = np.array([[1.0], [2.0]])
    np.testing.assert_allclose(sde.drift(x), 3 * x)
    for u in ({"D": [1, 4]}, [1, 4], [[1], [4]]):
        np.testing.assert_allclose(sde.drift(x, u), [[1], [8]])
    with pytest.raises(SdeidError, match="u does not fit"):
        sde.drift(x, [1, 2, 3])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"drift": ["x"]}, "1 entries for 2 states"),
        ({"drift": {"x": 1}}, "no formula for y"),
        ({"drift": [1, 1], "diffusion": [1, 1]}, "one formula for each noise"),
        ({"drift": [1, 1], "hamiltonian": "x"}, "not both"),
        ({"drift": [1, 1], "parameters": {"x": 1}}, "defined twice"),
        ({"drift": [1, 1], "domain": {"x": [1, 1]}}, "low below high"),
        ({"drift": [1, 1], "diffusion": {"x": 1}, "known": ["x"]}, "has noise"),
    ],
)
def test_bad_systems_are_refused(keys, message):
    with pytest.raises(SdeidError, match=message):
        system("xy", **keys)


def test_waves_in_two_periodic_states_may_share_a_number():
    true = system("xy", drift=["sin(pi*x/6 + pi*y/6)", "cos(pi*x/6 - pi*y/6)"])
    assert true.drift([[1.0, 2.0]])[0] == pytest.approx([1, 0.75**0.5])
