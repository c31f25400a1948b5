"""The likelihood of a model with individuals, with each track's deviations integrated out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.models.effects import ConditionalSDE, ResponsiveSDE
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.boxes import volume_points
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.individuals import Posterior
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.likelihood import Evaluation, Likelihood
from sdeid.statespace.mixed_model import MixedModel, Sites, kept_share, roots, times
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.track_sums import track_losses, track_sums, with_deviations

MOST_PASSES = 12
TOLERANCE = 0.3  # the log-likelihood that the last step of the posteriors may gain,
TRACK_TOLERANCE = 2e-3  # and more for each track
THINNEST = 1e-4  # of a posterior, in the deviation's unit; slopes are differences across it
PROPOSALS = 8  # for each track's draw
LONGEST_ARM = 0.8  # of λ w, which must stay above −1


def conditional(
    model: StateSpaceModel, kind: type[ConditionalSDE] = ConditionalSDE
) -> StateSpaceModel:
    """The model without individuals in which the deviations are inputs."""
    individuals = model.individuals
    assert individuals
    sde = kind.of(model.sde, individuals.effects, individuals.units)
    return replace(model, sde=sde, individuals=None)


def drawn(means: Tensor, covariances: Tensor, generator: torch.Generator) -> Tensor:
    """One draw for each row of the means."""
    normal = torch.randn(means.shape, generator=generator, dtype=means.dtype, device="cpu")
    return means + times(roots(covariances), normal.to(means))


@dataclass(frozen=True)
class MarginalEvaluation(Evaluation):
    """Its model has the best spread, and the tracks' posteriors. The information is what remains
    when the deviations follow the parameters: the Schur complement."""

    mixed: MixedModel
    losses: Tensor  # (tracks,): each one's share of the loss
    crossed: Tensor  # (tracks, effects, parameters): the information between the two
    pooled: Tensor  # the information if the deviations were known
    probed: Tensor  # (effects, probes): the deviations at the probes

    def discretisation_for(self, model: StateSpaceModel, tolerance: float) -> Discretisation:
        if not model.individuals:
            return super().discretisation_for(model, tolerance)
        assert self.model.individuals
        known = dict(zip(self.model.individuals.effects, self.probed, strict=True))
        own = [known.get(effect, 0 * self.probed[0]) for effect in model.individuals.effects]
        at = model.sde.structure.dimension + len(model.sde.structure.inputs)
        points = torch.cat([self.probes.points[:at], torch.stack(own), self.probes.points[at:]])
        point = replace(self, probes=self.probes._replace(points=points))
        return Evaluation.discretisation_for(point, conditional(model), tolerance)


class _Pass(NamedTuple):
    """Means over each track's nodes. The two kinds of equation are on the first axis."""

    point: Evaluation  # of the typical parameters, with the deviations among the probes' points
    sites: Sites
    remainder: Tensor  # (tracks,): what the filter's loss adds to the marginal loss of the sites
    informations: Tensor  # (tracks, effects, effects)
    crossed: Tensor  # (2, tracks, effects, parameters)


@dataclass(frozen=True)
class MarginalLikelihood(Likelihood):
    """−Σᵢ log ∫ p(track i | θ, u) N(u; B zᵢ, Σ) du, with B and Σ at their best.

    The filter runs at two cubature points an effect, which have the mean and the covariance of each
    track's posterior. The scores there give a simple function for each track's loss, `Sites`, which
    is then integrated by quadrature; and that is repeated until the posteriors settle. The score of
    θ is the posterior mean of the tracks' scores (Fisher's identity). Laplace's approximation would
    cost half as much, but it biases the constants of short tracks.
    """

    @classmethod
    def like(cls, given: Likelihood, tracks: Tracks) -> MarginalLikelihood:
        """The inverse of `given`."""
        return cls(tracks, given.marginals, given.lead, given.windows)

    def at(self, model: StateSpaceModel, discretisation: Discretisation) -> MarginalEvaluation:
        return self._evaluated(model, discretisation, MixedModel.fitted)

    def at_its_spread(self, model: StateSpaceModel, discretisation: Discretisation) -> Evaluation:
        """The same with Σ as it is."""
        return self._evaluated(model, discretisation, MixedModel.with_best_coefficients)

    def posterior(self, model: StateSpaceModel, discretisation: Discretisation) -> Posterior:
        """Of any tracks, from their own rows and the model's distribution as it is."""
        individuals = self._evaluated(model, discretisation, _as_it_is).model.individuals
        assert individuals
        assert individuals.last
        return individuals.last

    def draw(self, model: StateSpaceModel, discretisation: Discretisation) -> Tensor:
        """One draw of each track's deviations, by importance resampling (Rubin 1987). The weights
        bring in what the scores leave out: how the drift changes a covariance."""
        mixed, given = self._evaluated(model, discretisation, _as_it_is).mixed, conditional(model)
        (means, covariances), generator = mixed.moments, torch.Generator().manual_seed(0)
        draws = drawn(means.expand(PROPOSALS, -1, -1), covariances, generator)
        logs = mixed.sites.loss(draws) - track_losses(self, given, discretisation, draws)
        chosen = torch.multinomial(logs.nan_to_num().softmax(0).T.cpu(), 1, generator=generator)
        return draws[chosen[:, 0], torch.arange(len(means))]

    def innovations(self, model: StateSpaceModel, discretisation: Discretisation) -> Innovations:
        """At the posteriors' means. What a track pays for its own constants is shared among its
        rows, so that their losses add up to its marginal loss."""
        point, given = self._evaluated(model, discretisation, _as_it_is), conditional(model)
        means, owners = point.mixed.moments[0], self.tracks.owners
        innovations = Innovations.of(self.given(means), given, discretisation)
        occam = point.losses - track_losses(self, given, discretisation, means[None])[0]
        counts = torch.bincount(owners, innovations.counted.to(occam)).clamp_min(1)
        shares = (occam / counts)[owners] * innovations.counted
        return replace(innovations, loss=innovations.loss + shares)

    def conditioned(self, model: StateSpaceModel) -> tuple[Likelihood, StateSpaceModel]:
        """At one draw from each track's last posterior. The innovations there are distributed as at
        its true deviations, whereas its best ones would leave them too small."""
        if not model.individuals:
            return self, model
        posterior = model.individuals.start(self.tracks, model.theta())
        return self.given(drawn(*posterior, torch.Generator().manual_seed(0))), conditional(model)

    def given(self, deviations: Tensor) -> Likelihood:
        """For the `conditional` model."""
        tracks = with_deviations(self.tracks, deviations)
        return Likelihood(tracks, self.marginals, self.lead, self.windows)

    def _evaluated(
        self,
        model: StateSpaceModel,
        discretisation: Discretisation,
        refitted: Callable[[MixedModel], MixedModel],
    ) -> MarginalEvaluation:
        individuals = model.individuals
        assert individuals
        centres, covariances = individuals.start(self.tracks, model.theta())
        design, responsive = individuals.design(self.tracks), conditional(model, ResponsiveSDE)
        coefficients = individuals.coefficients[individuals.free].to(design)
        spread = individuals.covariance_among(self.tracks).to(design)
        (powers, in_noise), least = _shapes(model), THINNEST * individuals.units.to(design)
        for _ in range(MOST_PASSES):
            around = Sites(centres, centres, covariances + least.square().diag(), powers)
            measured = self._pass(responsive, discretisation, around, in_noise)
            mixed = MixedModel(measured.sites, design, coefficients, spread, centres)
            mixed = refitted(mixed) if measured.point.finite else mixed
            coefficients, spread = mixed.coefficients, mixed.covariance
            step, wanted = mixed.transformed_moments()
            change = measured.informations @ (wanted - covariances)
            moved = (step * times(measured.informations, step)).sum() / 2
            if not moved + (change * change.mT).sum() / 4 > TOLERANCE + TRACK_TOLERANCE * len(step):
                break
            slopes, centres = 1 + powers * step, measured.sites.restored(step)
            covariances = wanted / slopes[:, None] / slopes[..., None]
        else:  # what the sites promise that far away cannot be trusted
            doubt = measured.point.loss - (mixed.losses + measured.remainder).sum()
            measured = measured._replace(remainder=measured.remainder + doubt.relu() / len(step))
        return self._marginal(model, measured, mixed, step)

    def _marginal(
        self, model: StateSpaceModel, measured: _Pass, mixed: MixedModel, step: Tensor
    ) -> MarginalEvaluation:
        """The pass, carried by a step in w to the posteriors' means."""
        point, _, remainder, informations, crossed = measured
        weighed = torch.tensordot(1 / point.dispersions, crossed, 1)
        # How the deviations follow the parameters: through their own tracks, and through B.
        kept = kept_share(informations, mixed.covariance)
        by_prior = kept.mT @ mixed.design
        precision = (by_prior.mT @ informations @ mixed.design).sum(0)
        shared = inverse(precision) @ (by_prior.mT @ weighed).sum(0)
        slopes = -mixed.covariance @ kept @ weighed - by_prior @ shared
        lost = crossed.flatten(1, 2).mT @ slopes.flatten(0, 1)

        old, free = model.individuals, mixed.coefficients
        assert old
        last = Posterior(self.tracks.names, *mixed.moments, model.theta(), slopes)
        table = free.new_zeros(old.free.shape).masked_scatter(old.free.to(free.device), free)
        individuals = replace(old, coefficients=table, covariance=mixed.covariance, last=last)
        points, probed = _parted(point.probes.points, model)
        marginal = replace(
            point,
            model=replace(model, individuals=individuals),
            loss=float((mixed.losses + remainder).sum()),
            gradients=point.gradients + step.flatten() @ crossed.flatten(1, 2),
            informations=point.informations + (lost + lost.mT) / 2,
            probes=point.probes._replace(points=points),
        )
        pooled = point.quadratic.curvature
        return MarginalEvaluation(
            **vars(marginal),
            mixed=mixed,
            losses=mixed.losses + remainder,
            crossed=weighed,
            pooled=pooled,
            probed=probed,
        )

    def _pass(
        self,
        model: StateSpaceModel,
        discretisation: Discretisation,
        around: Sites,
        in_noise: Tensor,
    ) -> _Pass:
        """`around` has the covariances of w in place of the curvatures."""
        size, common, own = len(around.powers), *_columns(model)
        arms = size**0.5 * roots(around.curvatures)
        reach = (around.powers[:, None] * arms).abs().amax(1, keepdim=True)
        arms = arms * (LONGEST_ARM / reach).clamp_max(1)
        nodes = torch.cat([arms, -arms], dim=2).permute(2, 0, 1)
        mean, table, losses = track_sums(self, model, discretisation, around.restored(nodes), own)
        point = self.evaluation(mean, model, discretisation)
        point = replace(
            point,
            gradients=point.gradients[:, common],
            informations=point.informations[:, common][..., common],
        )
        weighed = (table / point.dispersions[:, None, None]).sum(2)
        informations, slopes = weighed[..., 1:] @ own, 1 + around.powers * nodes
        gradients = (weighed[..., 0] / slopes).mean(0)
        slopes = slopes.where(~in_noise, 1)
        expected = (informations / slopes[..., None] / slopes[..., None, :]).mean(0)
        # A variance's observed curvature follows the mean square, and so the gradient.
        bends = 2 * around.powers * in_noise * gradients / expected.diagonal(dim1=1, dim2=2)
        sizes = (1 + bends.nan_to_num(0, 0, 0)).clamp_min(1 / 3).sqrt()
        curvatures = expected * sizes[:, None] * sizes[..., None]
        sites = around._replace(gradients=gradients, curvatures=curvatures)
        crossed = table.mean(0).transpose(0, 1)[..., 1:][..., common]
        # The scores leave out how f changes a covariance, and the loss does not. So the nodes serve
        # as an importance sample for the difference.
        logs = sites.loss(sites.restored(nodes)) - losses
        remainder = math.log(len(nodes)) - logs.logsumexp(0)
        return _Pass(point, sites, remainder, informations.mean(0), crossed)


def _as_it_is(mixed: MixedModel) -> MixedModel:
    return mixed


def _shapes(model: StateSpaceModel) -> tuple[Tensor, Tensor]:
    """For each effect: the λ of `Sites`, in whose w the drift is linear, or G⁻¹ᐟ³; and whether it
    acts on G."""
    sde = conditional(model).sde
    assert isinstance(sde, ConditionalSDE)
    points, d = volume_points(sde.box, 64).to(model.theta()), len(sde.structure.unknown)
    points[sde.deviation_rows] = 0
    powers = points.new_full([len(sde.effects)], 1e-9)
    in_noise = powers < 0
    for k, row in enumerate(range(len(points))[sde.deviation_rows]):
        moved = points[:, None].repeat(1, 3, 1)
        moved[row] = points.new_tensor([-1e-2, 0, 1e-2])[:, None]
        drift, noise = sde.kramers_moyal(moved)[sde.reported_rows].tensor_split([d])
        in_noise[k] = noise.diff(dim=1).any()
        before, after = (noise ** (-1 / 3) if in_noise[k] else drift).diff(dim=1).unbind(1)
        power = 100 * (after / before).log().nanmedian()
        if not sde.effects[k].signed and power.abs() > 1e-6:
            powers[k] = power.clamp(-2, 2)
    return powers, in_noise


def _parted(points: Tensor, model: StateSpaceModel) -> tuple[Tensor, Tensor]:
    """Points of the conditional model, as those of the model itself and their deviations."""
    sde = conditional(model).sde
    assert isinstance(sde, ConditionalSDE)
    return sde.split(points)


def _columns(model: StateSpaceModel) -> tuple[Tensor, Tensor]:
    """Of a `ResponsiveSDE`'s parameters: which are the typical ones, and the matrix that adds up
    the two that stand for each deviation."""
    theta, spans = model.theta(), model.spans()
    ends = spans[len(model.sde.drift_functions) - 1][1], spans[-1][1]
    own = theta.new_zeros(len(theta), ends[0].stop - ends[0].start)
    for span in ends:
        own[span].fill_diagonal_(1)
    return ~own.any(1), own
