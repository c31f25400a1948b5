"""`gauss3`, `gauss2` and `simpson`: Cheng, Wang and Cao, Mathematics 12 (2024) 2438."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.moments import moments
from sdeid.errors import require_count
from sdeid.learners import clouds
from sdeid.learners.base import Learner
from sdeid.learners.equations import Equations, Mismatch
from sdeid.learners.two_point import pair_ensemble, pair_structure
from sdeid.models.fitted import FittedSDE
from sdeid.resources import chunks, parallel_map
from sdeid.sde.integrators import rk4
from sdeid.sde.matrices import (
    clipped_cholesky,
    diagonal,
    inverse_lower,
    lower_triangle,
    outer,
    product,
    symmetric,
)
from sdeid.sde.rules import Rule, named_rule
from sdeid.sde.structure import Structure, advanced

PATHS_FOR_A_WEIGHT = 400
FINE_STEPS = 10


@dataclass(frozen=True)
class Quadrature(Learner):
    """Algorithm 1. With r = y_T − y_0 − Σₙ Aₙ f(y_tₙ) on each path, it asks at every start for

        E[r] = 0  (Eq. 15)    and    Cov[r] = Σₙ Aₙ E[G(y_tₙ)]  (Eqs. 16–20).

    Without noise only the first remains, which is Eq. 6. It needs many paths from each start,
    observed at the rule's nodes, and a horizon over which the rule can integrate the drift.
    A pass over the data costs starts × paths × nodes evaluations; a fit takes about five.
    """

    rule: str = "gauss3"

    uses = frozenset({"graded", "common_noise"})

    def __post_init__(self) -> None:
        named_rule(self.rule)

    def design(self, design: Design, structure: Structure) -> Design:
        return design.observed_at([*named_rule(self.rule).nodes.tolist(), 1.0])

    def check(self, design: Design, structure: Structure) -> None:
        super().check(design, structure)
        require_paths(design, structure)

    def equations(self, data: Ensemble, structure: Structure) -> Equations:
        return QuadratureEquations(data, structure, named_rule(self.rule), data.horizon)


def require_paths(design: Design, structure: Structure) -> None:
    """Each half of a start's paths must give a covariance."""
    require_count("design.paths", design.paths, least=4 if structure.noises else 1)


class QuadratureEquations(Equations):
    """A start with a shorter horizon has its equations divided by its share of the usual one."""

    def __init__(self, data: Ensemble, structure: Structure, rule: Rule, horizon: float) -> None:
        self.structure, self._data, self._noisy = structure, data, structure.noises > 0
        self._times = (rule.nodes * horizon).tolist()
        self._rule, self._horizon = rule, horizon
        self._lengths = data.states.new_ones(data.starts) if data.lengths is None else data.lengths
        self.weights = data.states.new_tensor(rule.weights * horizon)
        self._roughness = data.states.new_tensor(rule.roughness() * horizon**3)
        nodes = data.at(self._times, axis=2)  # (d, starts, nodes, paths)
        elapsed = nodes.new_tensor(self._times)[:, None] * self._lengths[:, None, None]
        self._nodes = data.with_inputs(nodes, elapsed)
        first = data.at([0])[0]
        self._change = data.at([horizon])[0].sub_(first)
        self._starts = data.with_inputs(first.mean(-1))
        nodes = self._nodes[: structure.dimension]  # releases the copy without the inputs

        # The cheap rule: a few points for each node's cloud, instead of all its paths.
        axes = min(2, structure.dimension)
        cloud = clouds.principal_points(*moments(nodes), axes) if self._noisy else nodes
        self.points = data.with_inputs(cloud, elapsed)
        self.items, self.points_an_item = data.starts, nodes[0, 0].numel()

    def sizes(self) -> tuple[Tensor, Tensor]:
        mean, covariance = moments(self._change)
        mean, covariance = mean / self._lengths, covariance / self._lengths
        return mean.square().mean(1).sqrt(), covariance.mean(2).diagonal().sqrt()

    def of_pairs(self) -> Equations | None:
        if not self._data.paired:
            return None
        data, structure = pair_ensemble(self._data), pair_structure(self.structure)
        return QuadratureEquations(data, structure, self._rule, self._horizon)

    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """Loss₁ + Loss₂. The double sum of Eq. 19 is the mean outer product of r."""
        nodes, change, weights = self._single
        f, g = model.coefficients(nodes[:, items])
        residual = change[:, items] - (f * weights[:, None]).sum(2)
        loss = residual.mean(-1).square().sum()
        if not self._noisy:
            return loss
        noise = outer(g).mean(-1) @ weights
        return loss + (outer(residual[:, None]).mean(-1) - noise).square().sum()

    def mismatch(self, model: FittedSDE) -> Mismatch:
        d, paths, device = self.structure.dimension, self._data.paths, self.points.device
        parts = chunks(self.items, model.chunk_points() // self._nodes[0, 0].numel(), device)
        pieces = parallel_map(lambda part: self._path_residuals(model, part), parts, device)
        residual, noise = (torch.cat(piece, dim=1) for piece in zip(*pieces, strict=True))
        lengths = self._lengths
        mean, covariance = (moment / lengths for moment in moments(residual))
        rule_error = self._rule_error(model)
        if not self._noisy:
            # With no noise the rule's error sets the weights, floored so that no start dominates.
            width = self.box.diff(dim=0)[0, :d]
            move = (self._change / width[:, None, None]).square().mean()
            typical = rule_error.square().mean(1) + 1e-14 * move * width**2
            spread = torch.diag_embed(rule_error.square().T + typical).permute(1, 2, 0)
            return Mismatch(mean, spread, 1)

        def half(k: int) -> Tensor:
            mean, covariance = (moment / lengths for moment in moments(residual[..., k::2]))
            return torch.cat([mean, lower_triangle(covariance) - noise[..., 1 + k]])

        residuals = torch.cat([mean, lower_triangle(covariance) - noise[..., 0]])
        residuals[d:] -= lower_triangle(self._rule_variance(model, covariance))
        sampling_error = (half(0) - half(1)) / 2 + rule_error
        # A start's own sample covariance would bias its weight: low draws would count for more.
        spread = covariance[:, :, self._neighbours].mean(-1)
        if noise.any():
            predicted = clipped_cholesky(covariance - symmetric(residuals[d:], d))
            spread = (spread + outer(predicted)) / 2
        points = self._decorrelated(residual, spread * lengths)
        return Mismatch(
            residuals, spread, paths, rule_error, sampling_error, points=points, lengths=lengths
        )

    def _decorrelated(self, residual: Tensor, spread: Tensor) -> Tensor:
        """The cheap rule's points, made independent of the residuals' sampling noise. The part that
        correlates with the mean of r is taken out of each centre, and the arms are a neighbour's.

        A regression on points that share its targets' noise has a bias of order 1 / paths, which
        no number of starts removes.
        """
        d, paths, mean = len(residual), self._data.paths, residual.mean(-1)
        whitener = inverse_lower(clipped_cholesky(spread, 0.1 * diagonal(spread).sqrt() + 1e-150))
        whitened = product(whitener, mean)
        noise = whitened / (paths * whitened.square().mean()).clamp_min(1)  # the rest is misfit
        score = product(whitener.transpose(0, 1), noise)
        along = ((residual - mean[..., None]) * score[..., None]).sum(0)
        centres = self.points.mean(-1, keepdim=True)
        arms = (self.points - centres)[:, self._neighbours[:, 0]]
        centres[:d] -= self._nodes[:d] @ along[..., None] / (paths - 1)
        return centres + arms

    def _path_residuals(self, model: FittedSDE, starts: slice) -> tuple[Tensor, Tensor]:
        """r on each path; and the mean of Σₙ Aₙ G(y_tₙ) over all paths, the even and the odd."""
        sums = (model.kramers_moyal(self._nodes[:, starts]) * self.weights[:, None]).sum(2)
        drift, noise = sums.tensor_split([self.structure.dimension])
        means = [paths.mean(-1) for paths in (noise, noise[..., ::2], noise[..., 1::2])]
        drift = drift * self._lengths[starts, None]
        return self._change[:, starts] - drift, torch.stack(means, dim=-1)

    def _rule_variance(self, model: FittedSDE, covariance: Tensor) -> Tensor:
        """The variance that the rule itself adds to r on a rough path: ∫ K² E[∇f G ∇fᵀ] dt.

        Left in, it passes for noise: it makes H1 of the Kubo oscillator 2% too large under gauss3.
        """
        _, g = model.coefficients(self.points)
        if not g.any():  # the model has no noise yet, so estimate it from the residuals
            g = clipped_cholesky(covariance / self._horizon)[..., None, None]
            g = g.expand(-1, -1, *self.points.shape[1:])
        kicks = model.along_noise(
            lambda points: model.kramers_moyal(points, "drift"), self.points, g
        )
        return outer(kicks).mean(-1) @ self._roughness * self._lengths**2

    def _rule_error(self, model: FittedSDE) -> Tensor:
        """The rule's error on the model's own noise-free path from each start.

        It only lowers the weight of the starts where the rule is poor. It is not subtracted, so
        each rule keeps its own order.
        """
        d = self.structure.dimension
        start, inputs = self._starts[:d], self._starts[d:]
        box = model.box.to(start)[:, :d, None]

        def integrand(t: float, integral: Tensor) -> Tensor:
            states = (start + integral[:d] * self._lengths).clamp(*box)
            later = advanced(inputs, t * self._lengths, self.structure.timed)
            return model.kramers_moyal(torch.cat([states, later]))

        def increment(t: float, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
            return h * integrand(t, x)

        time, integral = 0.0, torch.zeros_like(integrand(0.0, 0 * start))
        rule = torch.zeros_like(integral)
        for end, weight in zip([*self._times, self._horizon], [*self.weights, 0], strict=True):
            steps = round(FINE_STEPS * (end - time) / self._horizon + 0.49)
            for k in range(steps):
                h = (end - time) / steps
                integral = rk4(increment, time + k * h, integral, h, start[:0])
            time, rule = end, rule + weight * integrand(end, integral)
        return integral - rule

    @functools.cached_property
    def _neighbours(self) -> Tensor:
        count = max(2 * len(self._starts), -(-PATHS_FOR_A_WEIGHT // self._data.paths))
        return clouds.neighbours(self._starts, min(count, 20))

    @functools.cached_property
    def _single(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._nodes.float(), self._change.float(), self.weights.float()
