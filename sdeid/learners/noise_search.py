"""Find a starting point for a noise that enters as G = g gᵀ, whose fit has local minima."""

from dataclasses import replace

import torch

from sdeid.learners.penalised import Solution, solve
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE, symmetric
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt

TRIES = 3
FIRST_GROUPS = 40


def search_noise(
    regression: Regression,
    model: FittedSDE,
    optimizer: LevenbergMarquardt,
    generator: torch.Generator,
    attempt: int,
) -> Solution:
    """Fit a small patch from several random starts, then grow the patch to all the data.

    G hides the sign of g, so a fit begun everywhere at once can settle on g in one region and −g in
    another, with a crease between them. A patch has one sign, and a smooth function carries it
    outward, through the zeros of g too. Later attempts begin elsewhere and grow more slowly.
    """
    centres = regression.points.mean(2)
    groups, d = centres.shape[1], len(model.structure.unknown)
    covariances = symmetric(regression.targets[0], d) / regression.weights.sum()
    variances = covariances.diagonal()
    # Begin where the noise is strong, far from its zeros, and where paths linger.
    strength = (variances / variances.mean(0).clamp_min(1e-300)).sum(1)
    unit = centres.std(1, keepdim=True) + 1e-300
    strong = strength.argsort(descending=True)[: groups // 2]
    travel = (regression.points[:, strong] / unit[..., None]).flatten(2).diff(dim=2).norm(dim=0).sum(1)
    calm = strong[travel.argsort()[: 1 + groups // 8]]
    origin = centres[:, calm[int(torch.randint(len(calm), (), generator=generator))]]
    nearest = ((regression.points - origin[:, None, None]) / unit[..., None]).square().sum((0, 2)).argsort()

    size = min(groups, FIRST_GROUPS)
    patch = nearest[:size]
    fresh = [function.randomised(generator) for function in model.noise_functions]
    fresh = [f if not f.linear else replace(f, theta=0 * f.theta) for f in fresh]
    model = model.with_functions(fresh, "noise")
    model = model.with_constant_noise(centres[:, patch], covariances[:, :, patch].mean(2))
    quick = replace(optimizer, iterations=min(optimizer.iterations, 8), tolerance=1.0)
    while True:
        sub = regression.among(nearest[:size])
        solution = solve(sub, model, quick, rounds=2)
        if len(__import__("sys").argv) > 6: print("          ", size, sub.misses(model)[0] / sub.counts[0], sub.misses(solution.model)[0] / sub.counts[0], solution.freedom, [len(f.theta) for f in solution.model.noise_functions])
        if size >= groups:
            return solution
        model, size = solution.model, int(size * (1.4 if attempt else 2))
