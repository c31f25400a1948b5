"""A first fit of the constants in a user's formulas, to local estimates of f and G."""

from dataclasses import replace

import numpy as np
import torch

from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula

ATTEMPTS = 6
# Every scale follows the constants' own sizes, so that any units will do.
SEARCH = {
    "x_scale": "jac",
    "diff_step": 1e-7,
    "max_nfev": 200,
    "xtol": None,
    "gtol": None,
    "ftol": 1e-6,
}


def with_constants(
    model: FittedSDE, regression: Regression, generator: torch.Generator
) -> FittedSDE:
    """Fit the formulas' constants, from their given values and from some others."""
    from scipy.optimize import least_squares  # late: only formulas need it

    own = [f for f in model.functions() if isinstance(f, Formula)]
    given = {
        name: value for f in own for name, value in zip(f.constants, f.theta.tolist(), strict=True)
    }
    weights = torch.cat([p.diagonal(dim1=1, dim2=2).T for p in regression.precisions]).sqrt()
    targets = torch.cat(regression.targets)

    def having(values: np.ndarray) -> FittedSDE:
        named = dict(zip(given, values.tolist(), strict=True))
        return model.with_functions([
            replace(f, theta=f.theta.new_tensor([named[name] for name in f.constants]))
            if isinstance(f, Formula) else f
            for f in model.functions()
        ])  # fmt: skip

    def misses(values: np.ndarray) -> np.ndarray:
        rates = having(values).kramers_moyal(regression.points[..., 0])[: len(targets)]
        return ((rates - targets) * weights).flatten().cpu().numpy().clip(-1e100, 1e100)

    start, found = np.array(list(given.values())), []
    for attempt in range(ATTEMPTS if given else 0):
        factors = torch.randn(len(start), generator=generator).mul(attempt).exp().numpy()
        with np.errstate(all="ignore"):
            fit = least_squares(misses, start * factors, **SEARCH)
        found.append((fit.cost, fit.x))
        if fit.cost < targets.numel():
            break
    lowest = min((cost for cost, _ in found), default=0)
    return next((having(values) for cost, values in found if cost <= 1.02 * lowest), model)
