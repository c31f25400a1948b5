"""One equation, linear in its parameters, by instrumental variables; and the noise by the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.learners.transition.penalty import PART
from sdeid.learners.units.steps import Residuals, Steps
from sdeid.models.network import NetworkModel
from sdeid.models.sparse import shifted
from sdeid.models.terms import Terms
from sdeid.optim.levenberg_marquardt import Quadratic, inverse
from sdeid.optim.subsets import DEPENDENT, Subset, best_subset
from sdeid.sde import formulas
from sdeid.sde.batch import Batch
from sdeid.sde.structure import Structure

# A step is too long if (λh)²/12, the trapezoidal rule's error, passes these tolerances. A network's
# rule corrects for it, and that of particles does not.
COARSE = {False: math.sqrt(12 * 0.05), True: math.sqrt(12 * 0.02)}
RESOLUTION = 0.1  # a simulation's step, in units of the fastest time scale
FEWEST_STEPS = 100  # with fewer, a term's gain is far from χ²
RIDGE = 1e-9  # x, x³, sin x and tanh x can be so alike that a subset's gain is lost in rounding
FLOOR = 1e-3  # of the mean of G: a fit that comes lower among the data gives way to a plainer one

Model = TypeVar("Model", bound=NetworkModel)


class Regression(NamedTuple):
    """target = h θ·(b₀ + b₁)/2 + noise. The terms b₁ at a step's end share its noise, so the
    instruments are b₀, which come before it. Its moments cost O(terms² steps)."""

    begin: Tensor  # (terms, steps)
    end: Tensor
    target: Tensor
    lengths: Tensor
    precisions: Tensor  # of the noise

    def moments(self) -> Tensor:
        """With Z = h b₀ and B = h (b₀ + b₁)/2, the columns of Z P Zᵀ, Z P Bᵀ and Z P target."""
        weighted = self.begin * (self.precisions * self.lengths)
        score = weighted @ self.target
        gram = weighted.mul_(self.lengths) @ self.begin.T
        return torch.cat([gram, (gram + weighted @ self.end.T) / 2, score[:, None]], dim=1)

    def solved(self) -> tuple[Tensor, Tensor]:
        """θ, and its sandwich covariance."""
        moments = self.moments()
        bread = inverse(moments[:, len(moments) : -1])
        theta = bread @ moments[:, -1]
        residuals = self.target - self.lengths * (theta @ self.begin + theta @ self.end) / 2
        scores = self.begin * (self.precisions * self.lengths * residuals)
        return theta, bread @ (scores @ scores.T) @ bread.T


def whitening(gram: Tensor) -> Tensor:
    """W with W gram Wᵀ = 1, but for rows of zeros where the terms depend on each other."""
    size = gram.diagonal(dim1=-2, dim2=-1).sqrt().clamp_min(1e-150)[..., None, :]
    values, axes = torch.linalg.eigh(gram / size / size.mT)
    return values.rsqrt().where(values > DEPENDENT, 0)[..., None] * axes.mT / size


def two_stage(moments: Tensor) -> Quadratic:
    """Two-stage least squares' ½χ², around θ = 0. It stands in for the log-likelihood."""
    whitened = whitening(moments[:, : len(moments)]) @ moments[:, len(moments) :]
    design, target = whitened[:, :-1], whitened[:, -1]
    return Quadratic(0.0, -design.T @ target, design.T @ design)


def selected(local: Quadratic, penalties: Any, current: Any) -> tuple[list[int], float]:
    """The best subset, and its gain less its penalties."""
    curvature, costs = local.curvature + RIDGE * local.curvature.diag().diag(), np.array(penalties)
    arrays = curvature.cpu().numpy(), -local.gradient.cpu().numpy()
    chosen = best_subset(*arrays, costs, np.array(current))
    return chosen.nonzero()[0].tolist(), Subset(*arrays, chosen).gain - costs[chosen].sum()


def function_of(library: Sequence[str], theta: Tensor, structure: Structure, box: Tensor) -> Terms:
    numbers = box.new_ones(1), theta.cpu(), box.new_zeros(0)
    return Terms(structure.dimension, box, *numbers, structure.variables, tuple(library))


def random_walk(structure: Structure, steps: Steps) -> NetworkModel:
    """The start: no drift, and all of each state's change as its noise."""
    box = torch.stack(steps.points.aminmax(dim=1)).cpu()
    longest = 2 * steps.tracks.usual_step
    usable = torch.stack([steps.usable(i, [i], longest) for i in range(structure.dimension)])
    moves = (usable & (steps.changes != 0)).sum(1)
    if moves.min() < FEWEST_STEPS:
        raise SdeidError(
            f"{structure.states[moves.argmin()]} moves between only {moves.min()} pairs of "
            f"successive rows, and this fit needs {FEWEST_STEPS}. Give more rows, or leave it out."
        )
    variances = (steps.changes.square() * usable).sum(1) / (steps.lengths * usable).sum(1)
    drift = (function_of((), box.new_zeros(0), structure, box),) * structure.dimension
    noise = tuple(function_of(["1"], value[None], structure, box) for value in variances)
    return NetworkModel(structure, box, drift, noise, longest=longest)


def with_noise(
    model: Model, steps: Steps, residuals: Residuals, degree: int
) -> tuple[Model, Residuals, list[Tensor]]:
    """With each Gᵢᵢ as a polynomial in xᵢ, from r² = h (G₀ + G₁)/2 + the bridge's share + noise;
    with the steps that suit its pace; and the covariance of each Gᵢᵢ's terms."""
    structure, functions, covariances, variances = model.structure, [], [], []
    plain, h = shifted(structure, model.box), steps.lengths
    for i, name in enumerate(structure.states):
        bridge, usable, squares = residuals.bridge[i], residuals.usable[i], residuals.values[i] ** 2
        powers = range(degree + 1 if name in plain else 1)
        library = [formulas.text(plain[name] ** k) if k else "1" for k in powers]
        begin, end = steps.ends(Batch.of(library, structure.variables))
        # The weights must come before the step's noise, as the instruments do.
        previous = model.noise_functions[i]
        assert isinstance(previous, Terms)
        expected = (
            h * (previous.theta.to(h) @ begin[[*map(library.index, previous.library)]]) + bridge
        )
        precisions = expected.pow(-2).where(usable & (expected > 0), 0)
        ratios = (squares * precisions.sqrt())[usable]
        whole = Regression(begin, end, squares - bridge, h, precisions / ratios.var())
        penalties = [2 * PART + k if k else PART for k in powers]
        best = selected(two_stage(whole.moments()), penalties, [not k for k in powers])[0]
        for rows in (best or [0], best[1:] or [0], [0]):
            theta, covariance = whole._replace(begin=begin[rows], end=end[rows]).solved()
            values = theta @ begin[rows]
            if values.min() > FLOOR * values.mean() or (len(rows) == 1 and values.min() >= 0):
                break
        theta = theta.clamp_min(0) if len(rows) == 1 else theta
        functions.append(function_of([library[k] for k in rows], theta, structure, model.box))
        covariances.append(covariance.cpu())
        variances.append(h * (theta @ begin[rows]) + bridge)
    usual, pace = steps.tracks.usual_step, max(residuals.pace, RESOLUTION**2)
    times = {
        "step": usual * RESOLUTION / pace,
        "longest": usual * max(2, COARSE[structure.interacting] / pace),
    }
    model = replace(model, noise_functions=tuple(functions), **times)  # type: ignore[arg-type]
    return model, replace(residuals, variances=torch.stack(variances)), covariances
