"""The intervals of a fit with individuals, in which the track is the replicate."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.chance import Z95
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.intervals import FINE, MOST_SLOPES
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.statespace.individuals import Individuals, Spread
from sdeid.statespace.marginal_likelihood import MarginalEvaluation, MarginalLikelihood
from sdeid.statespace.model import StateSpaceModel


def of(fit: Fit) -> tuple[Tensor, Spread]:
    """The covariance of the parameters of `fit.model.pruned()`, and the individuals' tables."""
    model, chosen = fit.model, fit.model.kept()
    assert model.individuals
    if last := model.individuals.last:
        last = replace(last, means=last.means_at(model.theta()), theta=last.theta[:0])
    model = replace(model.pruned(), individuals=replace(model.individuals, last=last))
    point = fit.likelihood.at(model, fit.point.discretisation)
    assert isinstance(point, MarginalEvaluation)
    intervals = _Intervals(fit, point, fit.prior.precision[chosen].diag())
    return intervals.widened(), intervals.spread()


@dataclass(frozen=True)
class _Intervals:
    fit: Fit
    point: MarginalEvaluation
    precision: Tensor  # of the prior on θ

    def widened(self) -> Tensor:
        """θ's covariance for intervals of ±1.96 errors. What the spread adds to it rests on few
        degrees of freedom, so it is widened to Student's quantile."""
        covariance, model = self._covariance, self._model
        between = self._inverse(self.point.quadratic.curvature) - self._inverse(self.point.pooled)
        for k, effect in enumerate(self._individuals.effects):
            direction = torch.zeros_like(model.theta())
            places = effect.places(model.sde).nonzero()[:, 0]
            direction[places] = 1.0 if effect.signed else model.theta()[places]
            more = direction.outer(direction) * self._explained[k, k] / len(self._members)
            covariance, between = covariance + more, between + more
        return covariance + between * (float(self._student.max()) ** 2 / Z95**2 - 1)

    def spread(self) -> Spread:
        individuals, tracks, mixed = self._individuals, self.fit.tracks, self.point.mixed
        assert individuals.last
        by_prior = mixed.kept.mT @ mixed.design
        own = _diagonal(individuals.last.covariances) + self._through_coefficients(by_prior)
        own += self._through_parameters(individuals.last.slopes + self._anchors)
        values, contrasts = self._groups()
        total = mixed.covariance + self._explained
        sizes = total.diagonal().clamp_min(1e-300).sqrt()
        tables = (
            self._deviations(),
            (total / sizes / sizes[:, None]).clamp(-1, 1),
            self._in_units(individuals.last.means, Z95 * own.sqrt()),
            values,
            contrasts,
        )
        deviations, correlations, *rest = (table.cpu() for table in tables)
        return Spread(
            replace(individuals, covariance=self._predictive()).on_cpu(),
            tuple(effect.name(self._model.sde) for effect in individuals.effects),
            deviations,
            correlations,
            tracks.names,
            tuple(tracks.groups[name] for name in tracks.names if tracks.groups),
            *rest,
        )

    @property
    def _model(self) -> StateSpaceModel:
        return self.point.model

    @property
    def _individuals(self) -> Individuals:
        assert self._model.individuals
        return self._model.individuals

    @functools.cached_property
    def _covariance(self) -> Tensor:
        """The sandwich A⁻¹ B A⁻ᵀ at the fitted Σ, and what Σ's own error adds. B is the
        information. Over coarse steps the score's slope A differs from that, and is measured."""
        model, information = self._model, self.point.quadratic.curvature
        directions, individuals = model.directions(model.chosen()), self._individuals
        expected = slope = directions.T @ (information + self.precision) @ directions
        base = self._gradient(model)
        if self.point.discretisation.rate > FINE and 0 < len(slope) <= MOST_SLOPES:
            steps = expected.diagonal().clamp_min(1e-300).rsqrt() / 3
            moved = [
                self._gradient(model.with_theta(model.theta() + m)) for m in (directions * steps).T
            ]
            slope = directions.T @ (
                (torch.stack(moved) - base).T / steps + self.precision @ directions
            )
            ratio = (inverse(expected) @ slope * steps / steps[:, None]).nan_to_num(0, 0, 0)
            values = torch.linalg.eigvals(ratio.cpu()).abs()
            # A constant that the data leave open makes the ratio meaningless.
            slope = slope if 0.2 < values.min() <= values.max() < 5 else expected
        bread = directions @ inverse(slope)
        covariance = bread @ expected @ bread.T
        # Short tracks fix the mean of a factor, and its median only through the spread.
        for error in self._variance_errors.diag():
            wider = replace(individuals, covariance=individuals.covariance + error.diag())
            shift = (
                bread @ directions.T @ (self._gradient(replace(model, individuals=wider)) - base)
            )
            covariance = covariance + shift.outer(shift)
        return covariance

    def _gradient(self, model: StateSpaceModel) -> Tensor:
        likelihood = self.fit.likelihood
        assert isinstance(likelihood, MarginalLikelihood)
        point = likelihood.at_its_spread(model, self.point.discretisation)
        return 1 / self.point.dispersions @ point.gradients

    def _inverse(self, information: Tensor) -> Tensor:
        directions = self._model.directions(self._model.chosen())
        held = directions.T @ (information + self.precision) @ directions
        return directions @ inverse(held) @ directions.T

    @functools.cached_property
    def _members(self) -> Tensor:
        """(tracks, groups); one group of all the tracks if there are none."""
        members = self._individuals.covariates.members(self.fit.tracks)
        return members if members.shape[1] else members.new_ones(len(members), 1)

    @functools.cached_property
    def _group_design(self) -> Tensor:
        """(groups, effects, coefficients)."""
        return torch.tensordot(
            self._members.T / self._members.sum(0)[:, None], self.point.mixed.design, 1
        )

    @functools.cached_property
    def _explained(self) -> Tensor:
        """The part of the deviations' covariance within a group that the first rows explain."""
        mixed, members = self.point.mixed, self._members
        within = mixed.design - torch.tensordot(members, self._group_design, 1)
        squares = mixed.coefficients.outer(mixed.coefficients) - mixed.coefficient_covariance
        return (within @ squares @ within.mT).sum(0) / max(1, len(members) - members.shape[1])

    @functools.cached_property
    def _satterthwaite(self) -> tuple[Tensor, Tensor]:
        """The usual variance of a track's own estimate, and its effective degrees of freedom."""
        weights = self.point.mixed.weights
        ridge = 1e-9 * _diagonal(weights).mean(0).diag() + 1e-100 * torch.eye(weights.shape[1]).to(
            weights
        )
        weights = 1 / _diagonal(torch.linalg.inv_ex(weights + ridge)[0])
        total, squares = weights.sum(0), weights.square().sum(0)
        return total / squares, (total.square() / squares - self._members.shape[1]).clamp_min(1)

    @functools.cached_property
    def _student(self) -> Tensor:
        from scipy.special import stdtrit  # late: most fits have no individuals

        dof = self._satterthwaite[1]
        return dof.new_tensor(stdtrit(dof.cpu().numpy(), 0.975))

    def _predictive(self) -> Tensor:
        """Σ for new tracks. A few tracks can give a spread of zero, and it would then keep new ones
        from having constants of their own. So each variance is at least its own error."""
        covariance = self.point.mixed.covariance
        variances = covariance.diagonal()
        return covariance + (variances.hypot(self._variance_errors) - variances).diag()

    @property
    def _variance_errors(self) -> Tensor:
        usual, dof = self._satterthwaite
        return usual * (2 / dof).sqrt()

    def _deviations(self) -> Tensor:
        """The tracks' own estimates scatter by the spread and by their errors, as a χ² variable."""
        from scipy.special import chdtri  # late: most fits have no individuals

        (usual, dof), fitted = self._satterthwaite, self.point.mixed.covariance.diagonal()
        variances = (fitted + self._explained.diagonal()).clamp_min(0)[:, None]
        errors = (usual - fitted).clamp_min(0)[:, None]
        quantiles = dof.new_tensor(chdtri(dof.cpu().numpy()[:, None], [0.025, 0.975]))
        ends = (variances + errors) * dof[:, None] / quantiles - errors
        return torch.cat([variances, ends], dim=1).clamp_min(0).sqrt()

    def _groups(self) -> tuple[Tensor, Tensor]:
        mixed, design, sizes = self.point.mixed, self._group_design, self._members.sum(0)
        crossed = (mixed.design.mT @ mixed.kept @ self.point.crossed).sum(0)
        following = -mixed.coefficient_covariance @ crossed

        def reach(design: Tensor, anchors: Tensor | float, shares: Tensor) -> Tensor:
            variances = self._through_parameters(design @ following + anchors)
            variances += self._through_coefficients(design)
            variances += shares[:, None] * self._explained.diagonal()
            return self._student * variances.clamp_min(0).sqrt()

        means, shares = design @ mixed.coefficients, 1 / sizes + 1 / sizes[0]
        shares[0] = 0
        contrasts = _with_ends(means - means[0], reach(design - design[0], 0.0, shares))
        contrasts = contrasts.where(self._signed[:, None], contrasts.exp())
        return self._in_units(means, reach(design, self._anchors, 1 / sizes)), contrasts

    def _through_parameters(self, slopes: Tensor) -> Tensor:
        return (slopes @ self._covariance * slopes).sum(-1)

    def _through_coefficients(self, slopes: Tensor) -> Tensor:
        return (slopes @ self.point.mixed.coefficient_covariance * slopes).sum(-1)

    @functools.cached_property
    def _signed(self) -> Tensor:
        return self.precision.new_tensor([e.signed for e in self._individuals.effects]) > 0

    @functools.cached_property
    def _typical(self) -> Tensor:
        """Each effect's constant in the typical track."""
        effects = self._individuals.effects
        return self.precision.new_tensor([effect.typical(self._model.sde) for effect in effects])

    @functools.cached_property
    def _anchors(self) -> Tensor:
        """(effects, parameters): the slopes of those constants, or of their logarithms."""
        slopes = self.precision.new_zeros(len(self._signed), len(self.precision))
        for row, effect, value in zip(
            slopes, self._individuals.effects, self._typical, strict=True
        ):
            if (place := effect.anchor(self._model.sde)) is not None:
                row[place] = 1 if effect.signed else 1 / value
        return slopes

    def _in_units(self, deviations: Tensor, reach: Tensor) -> Tensor:
        """The constants that deviations stand for, with the ends of their intervals."""
        typical, signed = self._typical[:, None], self._signed
        ends = _with_ends(deviations, reach * self._typical.sign().where(~signed, 1))
        return (typical + ends).where(signed[:, None], typical * ends.exp())


def _with_ends(values: Tensor, reach: Tensor) -> Tensor:
    return torch.stack([values, values - reach, values + reach], dim=-1)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
