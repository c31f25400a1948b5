"""A first fit of the constants in a user's formulas, to local estimates of f and G."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from sdeid.errors import Diverged
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Objective, Quadratic
from sdeid.sde import formulas
from sdeid.sde.structure import TIME
from sdeid.statespace.model import StateSpaceModel

ATTEMPTS = 6
SOLVER = LevenbergMarquardt(iterations=200, tolerance=1e-3)


def with_constants(
    model: FittedSDE, regression: Regression, periods: tuple[float, ...], generator: torch.Generator
) -> FittedSDE:
    """Fit the formulas' constants, from their given values and from some others. A frequency
    begins at one of the `periods` that the data showed."""
    whole = StateSpaceModel(model)
    own = torch.zeros_like(model.theta(), dtype=torch.bool)
    given: dict[str, float] = {}
    for function, span in whole.spans():
        if isinstance(function, Formula):
            own[span] = True
            given |= zip(function.constants, function.theta.tolist(), strict=True)
    problem = _Constants(regression, model, model.theta() * ~own, whole.directions(own))
    frequencies, found = dict(_frequencies(model, given, periods)), []
    for attempt in range(ATTEMPTS if given else 0):
        factors = torch.randn(len(given), generator=generator).mul(attempt).exp().tolist()
        values = [
            frequencies.get(k, v * f) for (k, v), f in zip(given.items(), factors, strict=True)
        ]
        start = problem.fixed.new_tensor(values)
        try:
            constants, local = SOLVER.minimise(problem, start, 0 * start)
        except Diverged:
            continue
        found.append((local.loss, constants))
        if local.loss < sum(regression.counts):
            break
    # Among fits that are as good, the first is the nearest to the given values.
    lowest = min((loss for loss, _ in found), default=0)
    return next((problem.model_at(z) for loss, z in found if loss <= 1.02 * lowest), model)


def _frequencies(
    model: FittedSDE, given: dict[str, float], periods: tuple[float, ...]
) -> Iterator[tuple[str, float]]:
    """The constants c of waves such as sin(c t) and sin(2π t / c), set to the periods."""
    slopes = [
        wave.args[0].diff(formulas.symbol(TIME))
        for function in model.functions()
        if isinstance(function, Formula)
        for text in function.texts
        for wave in formulas.read(text, function.variables + function.constants).atoms(
            sympy.sin, sympy.cos
        )
    ]
    forms: dict[str, list[tuple[float, float]]] = {}
    for slope in slopes:
        if len(slope.free_symbols) == 1 and given.get(name := str(*slope.free_symbols)) == 1:
            factor, power = slope.as_coeff_exponent(formulas.symbol(name))
            if factor.is_number and power:
                forms.setdefault(name, []).append((abs(float(factor)), float(power)))
    for name, period in zip(filter(forms.__contains__, given), periods, strict=False):
        factor, power = min(forms[name])
        yield name, (math.tau / period / factor) ** (1 / power)


@dataclass(frozen=True)
class _Constants(Objective):
    regression: Regression
    model: FittedSDE
    fixed: Tensor  # the other parameters
    directions: Tensor

    def model_at(self, constants: Tensor) -> FittedSDE:
        return self.model.with_theta(self.fixed + self.directions @ constants)

    def loss(self, theta: Tensor) -> float:
        return sum(self.regression.misses(self.model_at(theta))) / 2

    def linearise(self, theta: Tensor) -> Quadratic:
        return self.regression.linearise(self.model_at(theta)).along(self.directions)
