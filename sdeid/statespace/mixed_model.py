"""The mixed model in which each track's loss is a simple function of its deviations."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from numpy.polynomial import hermite_e
from torch import Tensor

from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.matrices import clipped_cholesky

MOST_ITERATIONS = 25
TOLERANCE = 0.01  # of the log-likelihood
LONGEST_STEP = 0.7  # of λ u, in one of Newton's steps
FLOOR = 1e-5  # of Σ, over the usual variance of a track's own estimate
NODES = {1: 9, 2: 5}  # of Gauss and Hermite's rule for each effect, by their number; else 3


class Sites(NamedTuple):
    """Track i has the loss gᵢᵀw + ½ wᵀHᵢw, in Box and Cox's w = (exp(λ (u − cᵢ)) − 1) / λ.

    With λ = 1 that is exact for a factor on the drift, however short the track. For a factor on G,
    λ = −⅓ makes it nearly so (Wilson and Hilferty 1931).
    """

    centres: Tensor  # (tracks, effects)
    gradients: Tensor
    curvatures: Tensor  # (tracks, effects, effects)
    powers: Tensor  # λ: (effects,), never quite zero

    def transformed(self, deviations: Tensor) -> Tensor:
        """w, for u of shape (..., tracks, effects)."""
        return (self.powers * (deviations - self.centres)).clamp_max(30).expm1() / self.powers

    def restored(self, transformed: Tensor) -> Tensor:
        return self.centres + (self.powers * transformed).log1p() / self.powers

    def loss(self, deviations: Tensor) -> Tensor:
        w = self.transformed(deviations)
        return (w * (self.gradients + times(self.curvatures, w) / 2)).sum(-1)

    def linearised(self, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient in u, and Gauss and Newton's curvature."""
        w = self.transformed(deviations)
        slopes = 1 + self.powers * w
        return slopes * (self.gradients + times(self.curvatures, w)), _outer(
            slopes
        ) * self.curvatures


@dataclass(frozen=True)
class MixedModel:
    """The sites, with u ~ N(Xᵢ β, Σ). Each posterior is integrated by adaptive Gauss–Hermite
    quadrature (Pinheiro and Bates 1995), around its mode and with its curvature H there."""

    sites: Sites
    design: Tensor  # (tracks, effects, coefficients)
    coefficients: Tensor
    covariance: Tensor
    guess: Tensor  # of the modes

    @property
    def informations(self) -> Tensor:
        return self._laplace[1]

    @property
    def kept(self) -> Tensor:
        """A = (I + H Σ)⁻¹. The posterior's covariance is about Σ A."""
        return self._laplace[2]

    @functools.cached_property
    def weights(self) -> Tensor:
        """W = A H: about the marginal loss's curvature in the prior's mean."""
        return self.kept @ self.informations

    @functools.cached_property
    def coefficient_covariance(self) -> Tensor:
        return inverse((self.design.mT @ self.weights @ self.design).sum(0))

    @functools.cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The posteriors' means and covariances."""
        return self._moments(self._quadrature[0])

    def transformed_moments(self) -> tuple[Tensor, Tensor]:
        """The same of w."""
        return self._moments(self.sites.transformed(self._quadrature[0]))

    @property
    def losses(self) -> Tensor:
        """−log ∫ exp(−lossᵢ) N(u; Xᵢ β, Σ) du, for each track."""
        return self._quadrature[2]

    def without(self, effect: int) -> MixedModel:
        """With that deviation zero in every track."""
        kept = torch.ones_like(self.covariance[0])
        kept[effect] = 0
        covariance = self.covariance * kept.outer(kept)
        return replace(self, design=self.design * kept[:, None], covariance=covariance)

    def with_best_coefficients(self) -> MixedModel:
        model = self
        for _ in range(MOST_ITERATIONS):
            gradient = times(model.design.mT, model._slopes).sum(0)
            step = model.coefficient_covariance @ gradient
            if not step @ gradient > TOLERANCE / 10:
                break
            reach = float((model.design @ step * self.sites.powers).abs().mean(0).max())
            step = step * min(1, LONGEST_STEP / (reach + 1e-300))
            model = model._moved(coefficients=model.coefficients - step)
        return model

    def with_free_mean(self) -> MixedModel:
        """The last coefficients are the deviations' means."""
        count, size = self.guess.shape
        design = torch.cat([self.design, torch.eye(size).to(self.design).repeat(count, 1, 1)], 2)
        coefficients = torch.cat([self.coefficients, design.new_zeros(size)])
        return self._moved(design=design, coefficients=coefficients).with_best_coefficients()

    def fitted(self) -> MixedModel:
        """With Σ by restricted maximum likelihood, through Fisher's scoring; and then β.

        The deviations' mean is free while Σ is fitted, so Σ does not grow to make up for typical
        parameters that are still far off.
        """
        model = self._moved(covariance=self._feasible(self.covariance)).with_free_mean()
        share, last = 1.0, torch.zeros_like(self.covariance)
        for _ in range(MOST_ITERATIONS):
            score = model.spread_scores().sum(0)
            step = (inverse(model.spread_information) @ score.flatten()).view_as(score)
            step = model._feasible(model.covariance + _symmetric(step)) - model.covariance
            if not share * (score * step).sum() > TOLERANCE:
                break
            # Where the slope has turned, the last step overshot.
            share = share / 2 if (score * last).sum() < -(score * step).sum() / 2 else share
            widening = (step.diagonal() * self.sites.powers.square()).max().clamp_min(1e-300)
            last = step * min(share, LONGEST_STEP**2 / float(widening))
            model = model._moved(covariance=model.covariance + last).with_best_coefficients()
        coefficients = model.coefficients[: len(self.coefficients)]
        return model._moved(design=self.design, coefficients=coefficients).with_best_coefficients()

    def spread_scores(self) -> Tensor:
        """Each track's share of the restricted log-likelihood's slope in Σ."""
        weighed, precision = self.weights @ self.design, self._precision
        restored = weighed @ self.coefficient_covariance @ weighed.mT
        observed = precision @ (self.covariance - self.moments[1]) @ precision
        return (_outer(self._slopes) - observed + restored) / 2

    @functools.cached_property
    def spread_information(self) -> Tensor:
        """Fisher's, for the entries of Σ."""
        size = len(self.covariance) ** 2
        return torch.einsum("iac,ibd->abcd", self.weights, self.weights).reshape(size, size) / 2

    def _moved(self, **changes: Tensor) -> MixedModel:
        return replace(self, guess=self._laplace[0], **changes)  # type: ignore[arg-type]

    def _feasible(self, covariance: Tensor) -> Tensor:
        """The nearest that is positive definite, in the metric of the mean weight."""
        mean = _symmetric(self.weights.mean(0))
        root = torch.linalg.cholesky_ex(mean + (1e-6 * mean.diagonal() + 1e-100).diag())[0]
        values, vectors = torch.linalg.eigh((root.T @ covariance @ root).nan_to_num(0, 0, 0))
        vectors = vectors * values.clamp_min(FLOOR).sqrt() * mean.diagonal().gt(0)[:, None]
        factor = torch.linalg.solve_triangular(root.T, vectors, upper=True)
        return factor @ factor.T

    @functools.cached_property
    def _precision(self) -> Tensor:
        return inverse(self.covariance) * self.covariance.ne(0)

    @functools.cached_property
    def _slopes(self) -> Tensor:
        """Of each marginal loss in its prior's mean."""
        return (self.design @ self.coefficients - self.moments[0]) @ self._precision

    @functools.cached_property
    def _laplace(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The modes; and there H, A and the loss's gradient."""
        modes, prior, powers = self.guess, self.design @ self.coefficients, self.sites.powers
        for _ in range(MOST_ITERATIONS):
            gradients, informations = self.sites.linearised(modes)
            kept = kept_share(informations, self.covariance)
            slopes = times(kept, gradients + times(informations, prior - modes))
            step = prior - slopes @ self.covariance - modes
            reach = (step * powers).abs().amax(1, keepdim=True)
            modes = modes + step * (LONGEST_STEP / reach).clamp_max(1)
            # The quadrature makes up for a mode that is off by a share of the posterior's width.
            if not (reach[:, 0] * (step * times(informations, step)).sum(1).sqrt()).max() > 0.02:
                break
        return modes, informations, kept, slopes

    @functools.cached_property
    def _quadrature(self) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes, (nodes, tracks, effects); their probabilities; and each marginal loss."""
        modes, informations, kept, slopes = self._laplace
        normal, logs = (values.to(modes) for values in _rule(modes.shape[1]))
        offsets = times(roots(_symmetric(self.covariance @ kept)), normal[:, None])
        nodes = modes + offsets
        # The proposal is the posterior under a quadratic loss. The weights hold the difference.
        quadratic = (offsets * (slopes + times(informations, offsets) / 2)).sum(2)
        logs = logs[:, None] + quadratic - self.sites.loss(nodes)
        occam = (slopes @ self.covariance * slopes).sum(1) - kept.slogdet()[1]
        return nodes, logs.softmax(0), occam / 2 - logs.logsumexp(0)

    def _moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        chances = self._quadrature[1][..., None]
        means = (chances * values).sum(0)
        return means, (chances[..., None] * _outer(values - means)).sum(0)


def kept_share(informations: Tensor, covariance: Tensor) -> Tensor:
    """(I + H Σ)⁻¹ for each track."""
    matrices = torch.eye(len(covariance)).to(informations) + informations @ covariance
    return 1 / matrices if len(covariance) == 1 else torch.linalg.inv_ex(matrices)[0]


def roots(covariances: Tensor) -> Tensor:
    """The Cholesky factors of (tracks, effects, effects), which may be singular."""
    return clipped_cholesky(covariances.permute(1, 2, 0)).permute(2, 0, 1)


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(-1)


def _outer(vectors: Tensor) -> Tensor:
    return vectors[..., None] * vectors[..., None, :]


def _symmetric(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT) / 2


@functools.cache
def _rule(size: int) -> tuple[Tensor, Tensor]:
    """The nodes of a standard normal vector, and the logarithms of their weights."""
    nodes, weights = map(torch.from_numpy, hermite_e.hermegauss(NODES.get(size, 3)))
    grids = (torch.cartesian_prod(*[v] * size).view(-1, size) for v in (nodes, weights.log()))
    return next(grids), next(grids).sum(1).log_softmax(0)
