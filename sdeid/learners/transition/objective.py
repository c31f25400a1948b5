"""The quasi-likelihood that the solver minimises: the line integral of the score equations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.learners.penalised import damping_scales
from sdeid.learners.transition.constraints import step_constraints
from sdeid.learners.transition.effort import Effort
from sdeid.optim.levenberg_marquardt import Constraints, Objective, Quadratic, inverse
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Evaluation, Likelihood
from sdeid.statespace.marginal_likelihood import MarginalLikelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import VaryingNoise

MANY_WINDOWS = 60_000
SHARE = 0.05  # of the windows, in each of two samples
TOLERANCE = 0.04  # the share that the samples' error may add to the estimate's variance
SLACK = 0.003  # for each row: how far the likelihood may fall on the way to the score's root
MOST_CONFLICTS = 4
HOPELESS = 0.2  # the share of the predictions that may run off
PAYING = 0.001  # for each row: the rise of the likelihood that counts as progress
HEAVY_TAILS = 2.0  # the variance of a squared innovation, over a normal one's
MOST_IDLE = 16  # passes without progress
SETBACK = 3  # the passes that one counts for if the likelihood fell by as much
SECANT = 3.0  # the factor within which the score's true slope is expected to be of the information


@dataclass
class Passes:
    """Evaluates a likelihood. Over many rows only the first pass needs them all:

        score(θ) ≈ score(θ₀) + (s(θ) − s(θ₀)) / share,

    where s is the score of a sample. The rows' noise cancels in the difference, as in Johnson and
    Zhang's SVRG (2013), and the same holds for a finer discretisation. Two samples measure the
    error. If it is too large, θ becomes the new θ₀.
    """

    likelihood: Likelihood
    report: Callable[[Evaluation], None]
    effort: Effort
    idle: int = 0  # the passes since the last that made progress
    record: float = math.inf  # the loss after it, or that of the fit to be beaten
    _anchor: Evaluation | None = None
    _before: Tensor | None = None  # each sample's gradients at the anchor

    @property
    def sampled(self) -> bool:
        """A sample of a track's rows says nothing of its marginal likelihood."""
        many = len(self.likelihood.windows) >= MANY_WINDOWS
        return many and not isinstance(self.likelihood, MarginalLikelihood)

    def at(self, model: StateSpaceModel, discretisation: Discretisation) -> Evaluation:
        """The model must have the same parameters as the last one."""
        point = self._anchor and self._near(self._anchor, model, discretisation)
        if not point:
            point = self.likelihood.at(model, discretisation)
            self.effort.count(self.likelihood, point)
            if self.sampled and point.finite and not (point.strayed or model.mixing_parts):
                self._anchor, self._before = point, None
        hidden = model.sde.structure.dimension > len(self.likelihood.tracks.states)
        doubtful = self.likelihood.lead and (model.mixing_parts or point.strayed)
        if hidden or doubtful or model.observation.get(VaryingNoise) or self.effort.exhausted:
            self._note(point)
        self.report(point)
        return point

    def _note(self, point: Evaluation) -> None:
        """Where a wrong model's variances follow states that it only estimates, the score can have
        no root near the likelihood's peak. The solver would then circle, at a high cost a pass.
        Heavy tails are a sign of such a model, and halve the patience."""
        change, enough = point.loss - self.record, PAYING * point.count + 10
        if self.effort.overdrawn and self.record < math.inf:
            self.idle = MOST_IDLE + 1
        elif change < -enough * (10 if self.effort.exhausted else 1):
            self.idle, self.record = 0, point.loss
        elif self.effort.exhausted:
            self.idle += MOST_IDLE // 2 + 1
        else:
            rough = point.dispersions[1] > HEAVY_TAILS or point.model.mixing_parts
            self.idle += SETBACK if not change < enough else 2 if rough else 1

    def _near(
        self, anchor: Evaluation, model: StateSpaceModel, discretisation: Discretisation
    ) -> Evaluation | None:
        def gradients(model: StateSpaceModel, discretisation: Discretisation) -> Tensor:
            parts = (s.gradients(model, discretisation) / s.count for s in self._samples)
            return anchor.count * torch.stack(list(parts))

        if self._before is None:
            self._before = gradients(anchor.model, anchor.discretisation)
        changes, free = gradients(model, discretisation) - self._before, model.chosen()
        error = (1 / anchor.dispersions @ (changes[0] - changes[1]))[free] / 2
        information = anchor.quadratic.curvature[free][:, free]
        if not error @ inverse(information) @ error <= TOLERANCE * len(error):
            return None
        now = anchor.gradients + changes.mean(0)
        rise = float((anchor.gradients + now).sum(0) @ (model.theta() - anchor.model.theta())) / 2
        moved = replace(anchor, model=model, discretisation=discretisation)
        return replace(moved, loss=anchor.loss + rise, gradients=now)

    @functools.cached_property
    def _samples(self) -> list[Likelihood]:
        return [self.likelihood.sample(SHARE, skipped) for skipped in (0, SHARE)]


class QuasiLikelihood(Objective):
    """In the free parameters z, with θ = directions · z.

    The score U is not quite the likelihood's gradient; docs/methods.md says why. So a step δ gains
    ½ (U + U′) · δ, the integral of the score along it, provided that the likelihood does not
    plainly fall. Far from the root that rule is rough, and the likelihood's own gain counts.
    """

    def __init__(self, passes: Passes, start: Evaluation, directions: Tensor, variances: Tensor):
        self._passes, self._directions, self._variances = passes, directions, variances
        self.start = start.model.theta() @ directions / directions.sum(0)
        self._points = [(self.start, start)]  # the current one, and those tried from it
        self._local = start.quadratic.along(directions)
        self.last_gain = 0.0  # of the step to the current point
        self.best = start  # the point of the highest likelihood
        self._conflicts = 0  # steps that the score asked for and the likelihood refused

    def evaluation(self, z: Tensor) -> Evaluation:
        for known, point in self._points:
            if known.equal(z):
                return point
        current = self._points[0][1]
        model = current.model.with_theta(self._directions @ z)
        self._points.append((z, self._passes.at(model, current.discretisation)))
        return self._points[-1][1]

    def linearise(self, theta: Tensor) -> Quadratic:
        if (step := theta - self._points[0][0]).any():
            point, loss = self.evaluation(theta), self.loss(theta)
            self.last_gain = self._local.loss - loss
            _, gradient, information = point.quadratic.along(self._directions)
            curvature = _with_secant(information, step, gradient - self._local.gradient)
            self._local, self._points = Quadratic(loss, gradient, curvature), [(theta, point)]
            self.best = min(self.best, point, key=lambda point: point.loss)
        return self._local

    @property
    def stalled(self) -> bool:
        """Under a wrong model the score's root can have a far lower likelihood. It is given up."""
        return self._conflicts >= MOST_CONFLICTS or self._passes.idle > MOST_IDLE

    def loss(self, theta: Tensor) -> float:
        if self.stalled:
            return math.inf
        (z, current), point = self._points[0], self.evaluation(theta)
        if point.strayed > max(HOPELESS, current.strayed):
            return math.inf
        # The data only bound from below a rate that is far too fast for their step.
        if not point.finite or point.stiff > max(0.5, current.stiff):
            return math.inf
        integral = float((self._local.gradient + self.gradient(theta)) @ (theta - z)) / 2
        dispersion = float(current.dispersions.max())
        slack = SLACK * point.count + 20 * dispersion
        if point.loss > self.best.loss + slack:
            if integral < 0:  # it counts double where the likelihood was falling already
                self._conflicts += 1 if current is self.best else 2
            return math.inf
        # A hidden state's noise enters far from linearly, and the rule then misses real gains.
        slack = 0 if point.model.sde.structure.hidden else slack
        return self._local.loss + min(integral, (point.loss - current.loss + slack) / dispersion)

    def gradient(self, theta: Tensor) -> Tensor:
        return self._directions.T @ self.evaluation(theta).quadratic.gradient

    def constraints(self, theta: Tensor) -> Constraints:
        rows, least = step_constraints(self.evaluation(theta).model, self._variances)
        return Constraints(rows @ self._directions, least)

    def metric(self, curvature: Tensor) -> Tensor:
        """Mostly the information itself, so that damping shortens a step without turning it."""
        functions = self._points[0][1].model.sde.functions()
        whole = (self._directions @ curvature.diagonal()).diag()
        count = sum(len(function.theta) for function in functions)
        scales = torch.cat(
            [damping_scales(functions, whole[:count, :count]), whole.diagonal()[count:]]
        )
        return curvature + (scales @ self._directions).diag() / 100


def _with_secant(information: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """Over coarse steps the score's slope differs from the information, and steps would overshoot
    or fall short. This scales the information along the last step to the slope that was seen."""
    along = information @ step
    expected = float(step @ along) + 1e-300
    ratio = float(step @ change) / expected
    if not 1 / SECANT < ratio < SECANT:
        return information
    return information + (ratio - 1) * along.outer(along) / expected
