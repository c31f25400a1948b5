"""Individuals: each track draws its deviations u from N(B z, Σ), where z are its covariates."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.models.effects import Effect
from sdeid.models.fitted import FittedSDE

FARTHEST = 3.0  # deviations of a first row, beyond which its square is not extrapolated
TRACKS_A_COEFFICIENT = 2


@dataclass(frozen=True)
class Covariates:
    """What is known of a track before its second row: its group, and where it began.

    The likelihood is conditional on a first row, but a stiff trap's bead begins near its centre. So
    the deviations' mean depends on that row (Wooldridge 2005): linearly for a signed effect, and on
    its square for a factor. Without this, short tracks would bias the typical constants.
    """

    groups: tuple[str, ...]
    location: Tensor  # (recorded,): of the first rows
    scale: Tensor
    centre: Tensor  # (covariates,): their means over the fitted tracks
    usable: Tensor

    @classmethod
    def of(cls, tracks: Tracks) -> Covariates:
        starts, count = tracks.states[:, tracks.heads], len(tracks.names)
        groups = tuple(sorted({tracks.groups[name] for name in tracks.names if tracks.groups}))
        groups = groups if 1 < len(groups) < count else ()
        location = starts.nanmean(1).nan_to_num()
        scale = (starts - location[:, None]).square().nanmean(1).sqrt()
        scale = scale.where(scale > 1e-9 * location.abs(), torch.inf)
        raw = cls(groups, location, scale, location.new_zeros(()), location.new_zeros(()))
        values, contrasts = raw.values(tracks), raw.contrasts
        usable = values.std(0) > 1e-9
        if count <= TRACKS_A_COEFFICIENT * (1 + contrasts + len(location)):
            usable[contrasts:] = False
        return replace(raw, centre=values.mean(0), usable=usable)

    @property
    def contrasts(self) -> int:
        """The first so many covariates compare the other groups with the first."""
        return len(self.groups[1:])

    def members(self, tracks: Tracks) -> Tensor:
        """(tracks, groups): 1 where a track belongs to a group."""
        places = {group: k for k, group in enumerate(self.groups)}
        own = tracks.times.new_tensor(
            [places.get(tracks.groups.get(n, ""), -1) for n in tracks.names]
        )
        return (own[:, None] == torch.arange(len(places)).to(own)).to(own)

    def values(self, tracks: Tracks) -> Tensor:
        """(tracks, covariates). A track of no known group gets the groups' mean."""
        members, centre = self.members(tracks), self.centre.to(tracks.times)
        starts = tracks.states[:, tracks.heads].T
        scores = ((starts - self.location.to(starts)) / self.scale.to(starts)).nan_to_num()
        squares = scores.square().mean(1, keepdim=True).clamp_max(FARTHEST**2)
        values = torch.cat([members[:, 1:], scores, squares], dim=1) - centre
        values[:, : self.contrasts] *= members.sum(1, keepdim=True)
        return values

    def used_by(self, effects: tuple[Effect, ...]) -> Tensor:
        """(effects, covariates)."""
        used = self.usable.repeat(len(effects), 1)
        for own, effect in zip(used, effects, strict=True):
            own[-1 if effect.signed else slice(self.contrasts, -1)] = False
        return used


@dataclass(frozen=True)
class Posterior:
    """Of each track's deviations, given its rows: a Gaussian."""

    names: tuple[str, ...]
    means: Tensor  # (tracks, effects)
    covariances: Tensor  # (tracks, effects, effects)
    theta: Tensor  # the typical parameters that it is given
    slopes: Tensor  # (tracks, effects, parameters): of the means in those

    def means_at(self, theta: Tensor) -> Tensor:
        if theta.shape != self.theta.shape:
            return self.means
        return self.means + self.slopes @ (theta - self.theta)


@dataclass(frozen=True)
class Individuals:
    effects: tuple[Effect, ...]
    covariates: Covariates
    units: Tensor  # (effects,): the size of a large deviation; 1 for a factor
    coefficients: Tensor  # B: (effects, covariates)
    covariance: Tensor  # Σ
    # Of the tracks that the model was last set against. It is only where the next search starts.
    last: Posterior | None = field(default=None, metadata={"saved": False})

    @classmethod
    def alike(cls, tracks: Tracks) -> Individuals:
        """With no effects yet."""
        covariates, zeros = Covariates.of(tracks), tracks.times.new_zeros
        return cls((), covariates, zeros(0), zeros(0, len(covariates.centre)), zeros(0, 0))

    def __bool__(self) -> bool:
        return bool(self.effects)

    def with_effect(self, effect: Effect, unit: float) -> Individuals:
        """Its spread begins at zero."""
        pad, last = torch.nn.functional.pad, self.last
        if last:
            last = replace(
                last,
                means=pad(last.means, (0, 1)),
                covariances=pad(last.covariances, (0, 1, 0, 1)),
                slopes=pad(last.slopes, (0, 0, 0, 1)),
            )
        numbers = pad(self.coefficients, (0, 0, 0, 1)), pad(self.covariance, (0, 1, 0, 1))
        units = pad(self.units, (0, 1), value=unit)
        return Individuals((*self.effects, effect), self.covariates, units, *numbers, last)

    def starting_at(self, tracks: Tracks, deviations: Tensor) -> Individuals:
        """With a first guess at the last effect's deviation in each track."""
        nothing = deviations[:0]
        means, covariances = self.start(tracks, nothing)
        means[:, -1], covariance = deviations, self.covariance.clone()
        covariance[-1, -1] = deviations.square().mean()
        last = Posterior(tracks.names, means, covariances, nothing, means[..., None][..., :0])
        return replace(self, covariance=covariance, last=last)

    def among(self, effects: list[Effect]) -> Individuals:
        kept = [self.effects.index(effect) for effect in effects]
        if last := self.last:
            last = replace(
                last,
                means=last.means[:, kept],
                covariances=last.covariances[:, kept][..., kept],
                slopes=last.slopes[:, kept],
            )
        numbers = self.units[kept], self.coefficients[kept], self.covariance[kept][:, kept]
        return Individuals(tuple(effects), self.covariates, *numbers, last)

    def suited_to(self, sde: FittedSDE) -> Individuals | None:
        """Without the effects that another form of the SDE has no place for."""
        return self.among([effect for effect in self.effects if effect.suits(sde)]) or None

    def on_cpu(self) -> Individuals:
        """Without the last posterior, as a result holds it."""
        groups, *arrays = vars(self.covariates).values()
        covariates = Covariates(groups, *(array.cpu() for array in arrays))
        numbers = self.units.cpu(), self.coefficients.cpu(), self.covariance.cpu()
        return Individuals(self.effects, covariates, *numbers)

    def design(self, tracks: Tracks) -> Tensor:
        """(tracks, effects, coefficients): what maps B's free entries to the deviations' means."""
        values = self.covariates.values(tracks)
        blocks = torch.eye(len(self.effects)).to(values)[..., None] * values[:, None, None]
        return blocks[:, :, self.free]

    @property
    def free(self) -> Tensor:
        """Which entries of B are fitted."""
        return self.covariates.used_by(self.effects)

    def covariance_among(self, tracks: Tracks) -> Tensor:
        """Σ; with the differences between the groups, if no track is of a known one."""
        shares = self.covariates.centre[: self.covariates.contrasts]
        if self.covariates.members(tracks).any():
            return self.covariance
        contrasts = self.coefficients[:, : len(shares)]
        return self.covariance + contrasts @ (shares.diag() - shares.outer(shares)) @ contrasts.T

    def start(self, tracks: Tracks, theta: Tensor) -> tuple[Tensor, Tensor]:
        """A first guess at the posterior's means and covariances."""
        means = self.covariates.values(tracks) @ self.coefficients.T.to(theta)
        covariances = theta.new_zeros(len(means), *self.covariance.shape)
        if last := self.last:
            places = {name: k for k, name in enumerate(last.names)}
            rows = torch.tensor([places.get(name, -1) for name in tracks.names])
            known = rows >= 0
            means[known] = last.means_at(theta)[rows[known]]
            covariances[known] = last.covariances[rows[known]]
        return means, covariances


@dataclass(frozen=True)
class Spread:
    """What a fit found of its individuals. Each table ends with (effects, 3): a value, and the ends
    of its 95% interval."""

    individuals: Individuals
    names: tuple[str, ...]  # of the effects
    deviations: Tensor  # the standard deviation within a group; of the logarithm, for a factor
    correlations: Tensor  # (effects, effects)
    tracks: tuple[str, ...]
    track_groups: tuple[str, ...]  # empty if there are no groups
    track_values: Tensor
    group_values: Tensor  # the medians
    group_contrasts: Tensor  # the ratio to the first group; the difference, for a signed effect
