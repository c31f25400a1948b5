"""Hamiltonians made of terms, fitted to local estimates of f and G."""

from dataclasses import replace

from torch import Tensor

from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.models.hamiltonian import flow
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Objective, Quadratic, inverse
from sdeid.sde.matrices import lower_triangle, outer

STARTS = 6
SHRINK = 1e-5  # a ridge, as a share of each term's own information


def with_energies(model: FittedSDE, regression: Regression) -> FittedSDE:
    """G = Σ gₖ gₖᵀ has local minima, so each of the likeliest single terms is tried as a start."""
    if model.structure.hamiltonian and model.noise_functions:
        problem = _Covariance(model.noise_functions[0], len(model.noise_functions), regression)
        fits = [problem.minimum(rank) for rank in range(min(STARTS, problem.fields.shape[1]))]
        model = model.with_theta(min(fits, key=problem.loss), "noise")
    local = regression.only("drift").linearise(model)
    step = inverse(local.curvature + SHRINK * local.curvature.diagonal().diag()) @ local.gradient
    return model.with_theta(model.theta("drift") - step, "drift")


def projected(new: Function, energy: Function, points: Tensor) -> Function:
    """The linear function whose gradient at the points is nearest to the Hamiltonian's."""
    width = new.half_width[: new.states]
    rows = new.sensitivity(points[..., None], (1,), points.new_ones(1)) * width[:, None]
    rows, slopes = rows.flatten(0, 1), (energy.derivatives(points, (1,)).T * width).flatten()
    gram = rows.T @ rows
    return replace(new, theta=inverse(gram + SHRINK * gram.diagonal().diag()) @ (rows.T @ slopes))


class _Covariance(Objective):
    """Least squares for G, where gₖ = Σⱼ θₖⱼ fieldⱼ."""

    def __init__(self, terms: Function, noises: int, regression: Regression) -> None:
        gradients = terms.sensitivity(regression.points, (1,), regression.weights)
        self.fields, self._noises = flow(gradients.permute(1, 2, 0)), noises  # (d, terms, cells)
        self._weights = regression.precisions[1].diagonal(dim1=1, dim2=2).T.sqrt()
        self._targets = regression.targets[1] * self._weights

    def minimum(self, rank: int) -> Tensor:
        """Each noise begins as the single term that best explains what is left of G; the first,
        as the term of this rank."""
        alone = lower_triangle(self.fields[:, None] * self.fields) * self._weights[:, None]
        sizes, left = alone.square().sum((0, 2)) + 1e-300, self._targets
        theta = alone.new_zeros(self._noises, alone.shape[1])
        for k in range(self._noises):
            shares = (alone * left[:, None]).sum((0, 2)) / sizes
            shares = shares.maximum(1e-3 * self._targets.norm() / sizes.sqrt()) * ~theta.any(0)
            j = (shares.square() * sizes).argsort(descending=True)[0 if k else rank]
            theta[k, j], left = shares[j].sqrt(), left - shares[j] * alone[:, j]
        typical = (self._targets.norm() / sizes.sqrt()).repeat(self._noises)  # of θ²
        return LevenbergMarquardt(40).minimise(self, theta.flatten(), 1 / typical)[0]

    def loss(self, theta: Tensor) -> float:
        return float(self._misses(theta)[0].square().sum()) / 2

    def linearise(self, theta: Tensor) -> Quadratic:
        misses, g = self._misses(theta)
        half = g[:, None, :, None] * self.fields[None, :, None]
        rows = lower_triangle(half + half.transpose(0, 1)).flatten(1, 2) * self._weights[:, None]
        rows = rows.transpose(0, 1).flatten(1)
        return Quadratic(float(misses.square().sum()) / 2, rows @ misses.flatten(), rows @ rows.T)

    def _misses(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        g = theta.view(self._noises, -1) @ self.fields
        return lower_triangle(outer(g)) * self._weights - self._targets, g
