"""The filter for a model with regimes, a volatility, jumps or outliers: a mixture at each row."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.chains import Populations, Switching
from sdeid.sde.matrices import outer, product
from sdeid.statespace.filter import Filter, Leg
from sdeid.statespace.markov import FLOOR
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.propagation import Carried
from sdeid.statespace.step import Step
from sdeid.statespace.windows import Windows

ONE_STATE = Populations(())  # the chain of a model that has none


class Courses(NamedTuple):
    """What the chain may do in an interval. If it switches, it is taken to do so halfway."""

    regimes: Tensor  # (courses, regimes): the share of the interval that it spends in each
    scales: Tensor  # (courses,): the factor on G
    of_ends: Tensor  # (states or 1, states): the course, by the states at the two ends

    @classmethod
    def of(cls, model: StateSpaceModel, like: Tensor) -> Courses:
        chain = model.sde.latent.chain or ONE_STATE
        scales, own = (2 * chain.log_scales()).exp().to(like), torch.eye(chain.size).to(like)
        of_ends = torch.arange(chain.size, device=like.device)[None]
        if not isinstance(chain, Switching):
            return cls(
                own if chain.switches_regimes else torch.ones_like(own[:, :1]), scales, of_ends
            )
        of_ends, regimes = of_ends.repeat(chain.size, 1), [*own]
        for a, b in itertools.combinations(range(chain.size), 2):
            of_ends[a, b] = of_ends[b, a] = len(regimes)
            regimes.append((own[a] + own[b]) / 2)
        return cls(torch.stack(regimes), like.new_ones(len(regimes)), of_ends)

    def pooled(self, pairs: Tensor) -> Tensor:
        """From probabilities of the two ends, (n, states, states), to (courses, n)."""
        pairs = pairs if len(self.of_ends) > 1 else pairs.sum(1)
        total = pairs.new_zeros(len(self.scales), len(pairs))
        return total.index_add_(0, self.of_ends.flatten(), pairs.flatten(1).T)


class Events(NamedTuple):
    """What may happen in an interval whatever came before, each as (events, n)."""

    log_chances: Tensor
    jumps: Tensor  # their number
    outlier: Tensor  # 1 or 0

    @classmethod
    def of(cls, model: StateSpaceModel, duration: Tensor) -> Events:
        chances, counts = torch.ones_like(duration)[None], torch.zeros_like(duration)[None]
        if jumps := model.sde.latent.jumps:
            # No jump, one, and more; the last are given their mean number.
            mean = (jumps.rate * duration).clamp_min(1e-12)
            more = torch.special.gammainc(torch.full_like(mean, 2), mean)
            chances = torch.stack([(-mean).exp(), mean * (-mean).exp(), more])
            counts = torch.stack([0 * mean, 0 * mean + 1, -mean * torch.expm1(-mean) / more])
        flags = torch.zeros_like(chances)
        if outliers := model.observation.get(Outliers):
            chances = torch.cat([chances * (1 - outliers.share), chances * outliers.share])
            counts, flags = counts.repeat(2, 1), torch.cat([flags, 1 - flags])
        return cls(chances.clamp_min(FLOOR).log(), counts, flags)


@dataclass(frozen=True)
class MixedStep:
    """One interval of every window. Its components are the courses times the events."""

    filter: MixtureFilter
    leg: Leg
    regimes: list[Step]  # what each would predict, with no event and at a scale of 1
    noise: Tensor | None  # the part of the predicted covariance that a volatility scales
    earlier: Tensor  # (n, states): the chain's distribution, given the window's rows so far

    @functools.cached_property
    def events(self) -> Events:
        return Events.of(self.filter.model, self.regimes[0].duration)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.filter.courses.scales), *self.events.log_chances.shape  # type: ignore[return-value]

    @functools.cached_property
    def components(self) -> Step:
        """A step whose columns run over the courses, the events and the windows."""
        courses, events, _ = self.shape
        places = torch.arange(courses * events, device=self.earlier.device)[:, None]
        return self.among(places // events, places % events)

    @functools.cached_property
    def log_joint(self) -> Tensor:
        """Of the row and each event, given the course: (courses, events, n)."""
        return self.events.log_chances - self.components.negative_log_density().view(self.shape)

    @functools.cached_property
    def log_densities(self) -> Tensor:
        """Of the row, given the course: (courses, n)."""
        return self.log_joint.logsumexp(1)

    @functools.cached_property
    def event_weights(self) -> Tensor:
        """Given the row and the course: (courses, events, n)."""
        return self.log_joint.softmax(1)

    @functools.cached_property
    def pairs(self) -> Tensor:
        """The chain's distribution at both ends, given this row too: (n, states, states)."""
        tracks, leg = self.filter.plain.tracks, self.leg
        chain, ends = self.filter.model.sde.latent.chain or ONE_STATE, tracks.times[leg.rows]
        moves = chain.transitions(ends - tracks.times[leg.earlier], tracks.origin + ends)
        densities = self.log_densities.softmax(0).clamp_min(FLOOR).T
        pairs = self.earlier[..., None] * moves * densities[:, self.filter.courses.of_ends]
        return pairs / pairs.sum((1, 2), keepdim=True)

    @functools.cached_property
    def weights(self) -> Tensor:
        """Of the components, given the window's rows up to this one: (courses, events, n)."""
        return self.filter.courses.pooled(self.pairs)[:, None] * self.event_weights

    def mean_of(self, values: Tensor) -> Tensor:
        """Under those weights, of something that has the components' columns."""
        return (values.unflatten(-1, self.shape) * self.weights).sum((-3, -2))

    def updated(self) -> tuple[Tensor, Tensor]:
        """The one Gaussian that has the updated mixture's mean and covariance."""
        means, covariances = self.components.updated()
        mean = self.mean_of(means)
        apart = means - mean.repeat(1, means.shape[1] // mean.shape[1])
        return mean, self.mean_of(covariances + outer(apart[:, None]))

    def among(self, course: Tensor, event: Tensor) -> Step:
        """The step with the components that these name, (components, n or 1), side by side."""
        model, first, courses = self.filter.model, self.regimes[0], self.filter.courses
        count, size = len(course), len(first.rows)

        def tiled(values: Tensor) -> Tensor:
            return values.repeat(*[1] * (values.ndim - 1), count)

        def blended(values: list[Tensor]) -> Tensor:
            shares = courses.regimes[course].unbind(-1)
            terms = (v[..., None, :] * share for v, share in zip(values, shares, strict=True))
            return functools.reduce(torch.add, terms)

        ends = [step.free for step in self.regimes]
        mean, covariance, jacobian, cumulants = map(blended, map(list, zip(*ends, strict=True)))
        if len(courses.of_ends) > 1:  # the time of a switch is uniform over the interval
            for end, share in zip(ends, courses.regimes[course].unbind(-1), strict=True):
                covariance += outer((end.mean[:, None] - mean)[:, None]) * (share / 3)
        if self.noise is not None:
            covariance += self.noise[:, :, None] * (courses.scales[course] - 1)
        _, counts, flags = (values.gather(0, event.expand(-1, size)) for values in self.events)
        if jumps := model.sde.latent.jumps:
            carried = self._jump_transfer[:, list(jumps.states)]
            means, variances = (mean.new_tensor(v)[:, None] for v in (jumps.means, jumps.variances))
            mean += (carried * means).sum(1)[:, None] * counts
            covariance += product(carried * variances, carried.transpose(0, 1))[:, :, None] * counts
            # The earlier in the step it came, the more the flow has made of its mean.
            timing = (self._jump_timing[:, list(jumps.states)] * means).sum(1, keepdim=True)
            covariance += outer(timing)[:, :, None] * (counts / 12)
            cumulants *= counts == 0
        errors = self.filter.grain_variances.expand(-1, count * size)
        if outliers := model.observation.get(Outliers):
            errors = errors + mean.new_tensor(outliers.variances)[:, None] * flags.flatten()
        end = Carried(*(values.flatten(-2) for values in (mean, covariance, jacobian, cumulants)))
        followed = torch.stack([step.followed for step in self.regimes]).all(0)
        return self.filter.plain.observed(
            Leg(*map(tiled, self.leg)),
            (tiled(first.mean), tiled(first.covariance)),
            end,
            tiled(first.duration),
            tiled(followed),
            errors,
        )

    @functools.cached_property
    def _jump_transfer(self) -> Tensor:
        """A jump is taken to happen halfway, and the flow to carry it linearly. Any wall then
        acts on the sum."""
        return self.regimes[0].free_transfer(0.5)

    @functools.cached_property
    def _jump_timing(self) -> Tensor:
        return self.regimes[0].free_transfer(0) - self.regimes[0].free_transfer(1)


@dataclass(frozen=True)
class MixtureFilter:
    """The generalised pseudo-Bayesian filter of first order (Ackerson and Fu 1970).

    Each row's prediction is a mixture of the Gaussian filter's, and the updated mixture is
    collapsed to one Gaussian. That loses nothing if the rows are exact. The windows give only each
    row's density under each course; the chain is then run over whole tracks. A pass costs one
    propagation for each regime, and one update for each component.
    """

    plain: Filter  # its model is the whole mixture

    @property
    def model(self) -> StateSpaceModel:
        return self.plain.model

    @functools.cached_property
    def courses(self) -> Courses:
        return Courses.of(self.model, self.plain.tracks.times)

    @functools.cached_property
    def regimes(self) -> list[Filter]:
        return [replace(self.plain, model=model) for model in self.model.regimes()]

    @functools.cached_property
    def grain_variances(self) -> Tensor:
        """What rounding adds to a change, where it is too fine to be a part of the model. Without
        it, a component could shrink onto the rows that did not change at all."""
        changes = self.plain.tracks.changes().abs().nan_to_num_(torch.inf)
        grains = changes.where(changes > 0, torch.inf).amin(1) * (changes == 0).any(1)
        if self.model.observation.hides_state:
            return torch.zeros_like(grains)[:, None]
        # A change holds the errors of two rows, unless the filter itself carries the earlier.
        return grains[:, None].square() / (12 if self.plain.recursive else 6)

    def steps(self, windows: Windows) -> Iterator[MixedStep]:
        plain, chain = self.plain, self.model.sde.latent.chain or ONE_STATE
        earlier = chain.occupancy(plain.tracks.origin + plain.tracks.times[windows.begin])
        start, legs = plain.first(windows.begin), plain.legs(windows)
        for leg in legs:
            step = self.step(leg, start, earlier)
            yield step
            if leg is not legs[-1]:
                start, earlier = plain.within_reach(step.updated()), step.pairs.sum(1)

    def step(self, leg: Leg, start: tuple[Tensor, Tensor], earlier: Tensor) -> MixedStep:
        steps, noise = [regime.step(leg, start) for regime in self.regimes], None
        if (chain := self.model.sde.latent.chain) and not chain.switches_regimes:
            sure = steps[0]
            if self.plain.recursive:
                sure = self.regimes[0].step(leg, (start[0], torch.zeros_like(start[1])))
            noise = sure.free.covariance * (sure.followed & steps[0].followed)
        return MixedStep(self, leg, steps, noise, earlier)
