"""The parts that propose themselves, each by a score test on a fit's innovations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.initial import noise_on_positions
from sdeid.learners.transition.objective import HEAVY_TAILS
from sdeid.learners.transition.penalty import FURTHER, PART
from sdeid.learners.transition.screening import with_scaled_noise
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.latent import Latent
from sdeid.sde.structure import Structure
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import (
    MeasurementNoise,
    MotionBlur,
    ObservationModel,
    VaryingNoise,
)

FEW_STATES = 3
BLUR = (0.25, 0.0)  # the correlations that blur alone can give, at lags 1 and 2
BEYOND_BLUR = 0.075  # the excess over those that is a sign of inertia


@dataclass(frozen=True)
class Specification:
    """A model's parts, apart from the form of f and G."""

    structure: Structure  # of what was recorded
    observation: ObservationModel
    inertial: tuple[str, ...] = ()  # the states that have a velocity
    hidden: tuple[str, ...] = ()  # for each other hidden state, the state that it drives
    latent: Latent = field(default_factory=Latent)

    @property
    def order(self) -> int:
        return 2 if self.inertial else 1


class Proposal(NamedTuple):
    name: str
    promise: float  # the fall of the criterion that the test predicts
    specification: Specification
    # What else must change in the model at hand, for the new part to start from.
    start: Callable[[StateSpaceModel], StateSpaceModel] | None = None
    then: Proposer | None = None  # of the parts that this one uncovers, and is judged with


Proposer = Callable[[Fit, Specification], Iterator[Proposal]]


def measurement_noise(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """It makes successive innovations correlate negatively. Much noise hides in a steeper drift:
    that correlation is then faint, and later lags turn positive."""
    if now.observation.get(MeasurementNoise):
        return
    innovations = fit.innovations
    size, z = innovations.lag_one_correlation()
    later = torch.stack([innovations.autocorrelation(k).z for k in (2, 3, 4)]).sum(0) / 3**0.5
    gains = (z.square() + later.clamp_min(0).square() * (later.square() > 2 * PART)) / 2
    shown = (z < 0) & (gains > PART) & innovations.noisy()
    if not shown.any():
        return
    share = (-size).maximum(0.4 * (later.square() > 8 * PART)).clamp(0.01, 0.7)
    # Once one state shows noise, all are given the chance, unless an exposure is being fitted:
    # the two leave the same mark, with opposite signs.
    blur = now.observation.get(MotionBlur)
    fitted = (shown | (not (blur and blur.longest))).nonzero()[:, 0].tolist()
    noise = MeasurementNoise(tuple((share * shown * fit.point.variances).tolist()), tuple(fitted))
    specification = replace(now, observation=now.observation.with_part(noise))
    promise = float(gains[shown].sum()) - PART
    yield Proposal(noise.name, promise, specification)
    for varying in _varying_from_the_start(fit, now, share) if shown.all() else ():
        # The test is rough before any noise is fitted. A mild variation is found after that.
        if varying.promise > promise / 4:
            yield varying._replace(promise=promise + varying.promise)


def varying_noise(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """If the errors' variance follows the state, so does each row's score for it."""
    innovations, recorded = fit.innovations, len(fit.tracks.states)
    noise = now.observation.get(MeasurementNoise)
    if now.observation.get(VaryingNoise) or recorded > FEW_STATES or not (noise and noise.fitted):
        return
    both, scores = _error_scores(innovations)
    states = innovations.origin[:recorded, 1:][:, both]
    flat = VaryingNoise((), tuple(states.mean(1).tolist()), tuple(states.std(1).tolist()))
    varying = flat.with_parameters([0.0] * (2 * recorded**2))
    promise = _gain_by_variation(varying, states, scores)
    yield Proposal(
        varying.name, promise, replace(now, observation=now.observation.with_part(varying))
    )


def _error_scores(innovations: Innovations) -> tuple[Tensor, Tensor]:
    """Whether each pair of successive rows is counted; and, for those that are, the score for the
    variance of the first one's errors, which is a product of the two innovations' scores."""
    both = innovations.counted[1:] & innovations.counted[:-1]
    return both, -(innovations.earlier_score[:, 1:] * innovations.score[:, :-1])[:, both]


def _gain_by_variation(varying: VaryingNoise, states: Tensor, scores: Tensor) -> float:
    """Less its penalty, from the scores for each state's error variance at these states."""
    features = torch.cat([torch.ones_like(states[:1]), varying.features(states)])
    gain = 0.0
    for terms in features * scores[:, None]:
        total, information = terms.sum(1), terms @ terms.T
        gain += float(total @ inverse(information) @ total - total[0] ** 2 / information[0, 0]) / 2
    return gain - PART - FURTHER * (2 * len(states) ** 2 - 1)


def _varying_from_the_start(fit: Fit, now: Specification, share: Tensor) -> Iterator[Proposal]:
    """Where the errors vary much, they have passed for a G that does, and no constant error can fit
    the quietest rows. They then start as the same share of every innovation's variance."""
    innovations, recorded = fit.innovations, len(fit.tracks.states)
    if recorded > FEW_STATES or now.inertial or now.hidden or now.latent.regimes > 1:
        return
    both, scores = _error_scores(innovations)
    states, variances = innovations.origin[:recorded, :-1][:, both], innovations.variances[:, :-1]
    variances = variances[:, both].maximum(variances.mean(1, keepdim=True) / 100)
    flat = VaryingNoise((), tuple(states.mean(1).tolist()), tuple(states.std(1).tolist()))
    features = torch.cat([torch.ones_like(states[:1]), flat.features(states)])
    # What a constant error would explain is taken out, or any G(x) would seem to show this.
    level = (scores / variances.square()).sum(1) / variances.pow(-4).sum(1)
    gain = _gain_by_variation(
        flat, states, (scores - level[:, None] / variances.square()) * variances
    )
    fitted = torch.stack([inverse(f @ f.T) @ f.sum(1) for f in features / variances[:, None]])
    fitted *= share[:, None]
    if gain <= 0 or not (fitted[:, 0] > 0).all():
        return
    noise = MeasurementNoise(tuple(fitted[:, 0].tolist()), tuple(range(recorded)))
    varying = flat.with_parameters(fitted[:, 1:].flatten().tolist())
    observation = now.observation.with_part(noise).with_part(varying)

    def start(model: StateSpaceModel) -> StateSpaceModel:
        return replace(model, sde=with_scaled_noise(model.sde, (1 - 2 * share).clamp_min(0.2)))

    yield Proposal(varying.name, gain, replace(now, observation=observation), start)


def motion_blur(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """It makes successive innovations correlate positively."""
    if now.observation.get(MotionBlur) or now.inertial or now.hidden:
        return
    size, z = fit.innovations.lag_one_correlation()
    gains = (z * (BLUR[0] / size).clamp_max(1)).square() / 2
    # In data that are far from a diffusion anyway, a faint correlation is no sign of blur.
    is_far = fit.point.dispersions[1] > HEAVY_TAILS or fit.model.mixing_parts
    least = BEYOND_BLUR if is_far else 0
    shown = (size > least) & (gains > PART) & fit.innovations.noisy()
    if not shown.any():
        return
    step, observation = fit.tracks.usual_step, now.observation
    if (noise := observation.get(MeasurementNoise)) and noise.fitted:
        fitted = tuple(j for j in noise.fitted if noise.variances[j] > 0 and not shown[j])
        variances = tuple(v if j in fitted else 0.0 for j, v in enumerate(noise.variances))
        observation = observation.without(MeasurementNoise)
        if fitted:
            observation = observation.with_part(MeasurementNoise(variances, fitted))
    blur = MotionBlur(0.8 * step, step)
    specification = replace(now, observation=observation.with_part(blur))
    yield Proposal(blur.name, float(gains[shown].sum()) - PART, specification)


def noise_with_blur(fit: Fit, now: Specification) -> Iterator[Proposal]:
    """Successive changes have the covariance G e / 6 − R, for an exposure e and errors of variance
    R. So one of the two stands in for both, unless G varies from row to row."""
    blur, noise = now.observation.get(MotionBlur), now.observation.get(MeasurementNoise)
    if now.inertial or now.hidden or now.observation.get(VaryingNoise) or bool(blur) == bool(noise):
        return
    if not (blur and blur.longest) and not (noise and noise.fitted):
        return
    innovations, step = fit.innovations, fit.tracks.usual_step
    both, scores = _error_scores(innovations)
    noises = (innovations.variances / innovations.duration)[:, 1:][:, both]
    # The scores for each state's R, and for its own exposure.
    terms = torch.stack([scores, -noises * scores / 6], dim=1)
    covariances = torch.stack([inverse(own @ own.T) for own in terms])
    changes, new = (covariances @ terms.sum(2, keepdim=True))[..., 0], int(not blur)
    gains = changes[:, new].clamp_min(0).square() / covariances[:, new, new] / 2
    exposure = min(step, now.observation.exposure + float(changes[gains.argmax(), 1]))
    if gains.max() < PART or exposure < step / 10:
        return
    variances = noises.mean(1) * (exposure - now.observation.exposure) / 6
    variances = variances.clamp_min(0) + variances.new_tensor(noise.variances if noise else 0)
    both_parts = now.observation.with_part(MotionBlur(exposure, step)).with_part(
        MeasurementNoise(tuple(variances.tolist()), tuple(range(len(variances))))
    )
    promise = float(gains.sum()) - PART
    yield Proposal("measurement noise with blur", promise, replace(now, observation=both_parts))


def inertia(fit: Fit, now: Specification, with_noise: bool) -> Iterator[Proposal]:
    """Its innovations correlate by more than blur's can."""
    correlations = [fit.innovations.autocorrelation(lag) for lag in (1, 2)]
    signs = [
        (size > limit + BEYOND_BLUR) & (z.square() > 4 * PART)
        for (size, z), limit in zip(correlations, BLUR, strict=True)
    ]
    states, shown = now.structure.states, torch.logical_or(*signs) & fit.innovations.noisy()
    shown &= shown.new_tensor([name not in now.inertial for name in states])
    if now.hidden or not shown.any():
        return
    moving = shown | shown.new_tensor([name in now.inertial for name in states])
    observation, guess = sharp(now.observation), noise_on_positions(fit.tracks) * moving
    if with_noise and (guess.any() or observation.get(MeasurementNoise)):
        noise = MeasurementNoise(tuple(guess.tolist()), tuple(range(len(guess))))
        observation = observation.with_part(noise)
    largest = torch.stack([size for size, _ in correlations]).amax(0)[shown]
    # A wrong drift makes innovations correlate too, so one that explains half of them goes first.
    promise = float(largest.square().clamp_max(0.5).sum()) * fit.point.count / 2
    inertial = tuple(compress(states, moving.tolist()))
    name = "inertia" if moving.all() else f"inertia in {', '.join(inertial)}"
    yield Proposal(name, promise, replace(now, observation=observation, inertial=inertial))


def sharp(observation: ObservationModel) -> ObservationModel:
    """Without a blur that was fitted. It may have stood in for a state that was not recorded."""
    blur = observation.get(MotionBlur)
    return observation.without(MotionBlur) if blur and blur.longest else observation


def with_fewer_errors(fit: Fit) -> Iterator[tuple[str, float, ObservationModel]]:
    """Wald's test for each fitted measurement noise: a name, a promise, and what is left."""
    observation, states = fit.model.observation, fit.model.sde.structure.states
    if not ((noise := observation.get(MeasurementNoise)) and noise.fitted):
        return
    first = fit.model.spans()[-1][1].stop
    for part, span in observation.spans(first):
        if isinstance(part, VaryingNoise):
            chosen = fit.point.model.chosen()
            chosen[span] = False
            loss = max(0.0, fit.remaining - fit.gain_from(fit.step_to(chosen)))
            cost = PART + FURTHER * (len(part.parameters) - 1)
            yield f"constant {noise.name}", cost - loss, observation.without(VaryingNoise)
    span = next(span for part, span in observation.spans(first) if part is noise)
    for place, j in enumerate(noise.fitted, span.start):
        chosen = fit.point.model.chosen()
        chosen[place] = False
        loss = max(0.0, fit.remaining - fit.gain_from(fit.step_to(chosen)))
        fitted = tuple(k for k in noise.fitted if k != j)
        variances = tuple(0.0 if k == j else v for k, v in enumerate(noise.variances))
        rest = observation.with_part(MeasurementNoise(variances, fitted))
        rest = rest if fitted else observation.without(MeasurementNoise).without(VaryingNoise)
        yield f"no {noise.name} on {states[j]}", (FURTHER if fitted else PART) - loss, rest
