"""Find a starting point for a noise that enters as G = g gᵀ, whose fit has local minima."""

from dataclasses import replace

import torch
from torch import Tensor

from sdeid.learners.penalised import Solution, solve
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.sde.matrices import clipped_cholesky, diagonal, symmetric

FIRST_GROUPS = 40
NEAR_ZERO = 0.25  # a pivot of G, as a share of its mean


def search_noise(
    regression: Regression,
    model: FittedSDE,
    optimizer: LevenbergMarquardt,
    generator: torch.Generator,
    attempt: int,
) -> Solution:
    """Fit a small patch, starting from a constant g, then grow the patch to all the data.

    G hides the sign of g, so a fit begun everywhere at once can settle on g in one region and −g in
    another, with a crease between them. A patch has one sign, and a smooth function carries it
    outward, through the zeros of g too. Later attempts begin elsewhere and grow more slowly.
    Where G is nowhere near singular, its Cholesky factor is smooth, and the first patch is all.
    """
    d = len(model.structure.unknown)
    covariances = symmetric(regression.targets[0], d) / regression.weights.sum()
    nearest = _outward_order(regression.points, covariances.diagonal(), generator)
    pivots = diagonal(clipped_cholesky(covariances))
    regular = (
        pivots.amin(1) > NEAR_ZERO * pivots.mean(1)
    ).all() and not model.structure.hamiltonian
    size = max(FIRST_GROUPS, len(nearest)) if regular and not attempt else FIRST_GROUPS
    some = nearest[: size : size // FIRST_GROUPS]
    model = model.with_functions(fresh_noise(model, generator), "noise").with_constant_noise(
        regression.points[:, some].mean(2), covariances[:, :, some].mean(2)
    )
    quick = replace(optimizer, iterations=min(optimizer.iterations, 8), tolerance=1.0)
    while True:
        solution = solve(regression.among(nearest[:size]), model, quick, rounds=2)
        if size >= len(nearest):
            return solution
        model, size = solution.model, int(size * (1.6 if attempt else 2.4))


def fresh_noise(model: FittedSDE, generator: torch.Generator) -> list[Function]:
    """Noise functions with their first terms and prior, ready to imitate some values."""
    fresh = [function.randomised(generator) for function in model.noise_functions]
    return [replace(f, theta=0 * f.theta) if f.linear else f for f in fresh]


def _outward_order(points: Tensor, variances: Tensor, generator: torch.Generator) -> Tensor:
    """The groups by distance from a random one whose noise is strong, so far from any zero, and
    whose paths linger."""
    groups = points.shape[1]
    points = points / (points.mean(2).std(1)[:, None, None] + 1e-300)
    strength = (variances / variances.mean(0).clamp_min(1e-300)).sum(1)
    strong = strength.argsort(descending=True)[: 1 + groups // 2]
    travel = points[:, strong].diff(dim=2).norm(dim=0).sum(1)
    calm = strong[travel.argsort()[: 1 + groups // 8]]
    origin = points[:, calm[int(torch.randint(len(calm), (), generator=generator))]].mean(1)
    return (points - origin[:, None, None]).square().sum((0, 2)).argsort()
