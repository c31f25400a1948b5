"""The regression that finds a hidden state: a state's change, on moving averages of the past.

Let dx = (f + h) dt + g dW and dh = (a − γ h) dt + s dW′. Kalman's estimate of h then obeys
dĥ = (a − γ ĥ) dt + K (dx − (f + ĥ) dt), with (γ + K)² = γ² + s² / g². It forgets at the rate
z = γ + K, and with L for the integral of the past under exp(−z t),

    E[dx | past] / dt = F + L[B],    F = f + K x,    B = a − K F − K γ x.

For a given z that is linear in the terms of F and B. So a few regressions give both the gain in
likelihood and a start for the filter, at the cost of a tenth of one pass.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import linear_term
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.optim.subsets import best_subset
from sdeid.sde import formulas

MOST_ROWS = 40_000
# The share of its estimate that the filter keeps over a usual step. It is √3 − 2 under inertia.
POLES = (-0.27, 0.1, 0.4, 0.6, 0.75, 0.85, 0.92, 0.96, 0.98, 0.99, 0.996)
NEGLIGIBLE = 1e-3  # the weight at which a moving average is cut off
SLOWEST = 0.98  # the largest K / z, which keeps γ above zero
ROUNDING = 1e-6  # standard errors
DOMINANT = 0.1  # the gain for each row that goes with about a fifth of the variance
SIGNIFICANT = 3.0  # standard errors, for a term to be in the start


class Start(NamedTuple):
    """dx = (f + h) dt + g dW and dh = (a − γ h) dt + s dW′."""

    drift: dict[str, float]  # f, by term
    feedback: dict[str, float]  # a
    rate: float  # γ
    variance: float  # g²
    share: float  # of the variance that the state's innovations gained in a unit of time
    dominant: bool  # whether h explains so much that the former G says little of the new one
    hidden_variance: float  # s²
    span: tuple[float, float]  # of h


@dataclass(frozen=True)
class History:
    """The filter's estimates at consecutive rows, as one state's regression needs them."""

    terms: tuple[str, ...]  # the constant, the state itself, and others
    free: bool  # whether the drift may have a term in the state itself; an angle's may not
    values: Tensor  # (terms, n)
    slopes: Tensor  # (terms,): their mean derivatives in the state
    responses: Tensor  # (2, n): the filter's correction of the state, and its whole change
    deviations: Tensor  # (n,): of that correction
    durations: Tensor
    opening: Tensor  # whether a row has none just before it
    step: float
    beside: float | None = None  # the pole of a memory that is taken as known

    @classmethod
    def of(cls, fit: Fit, place: int, library: Terms) -> History:
        """For the state at this place among the unknown ones. The terms are those of `library` that
        are in use, that are linear, or that are low powers of the state."""
        innovations, structure = fit.innovations, fit.model.sde.structure
        j, counted, library = structure.unknown[place], innovations.counted, library.whole()
        rows = (counted[:-1] & counted[1:]).nonzero()[:MOST_ROWS, 0]
        name, points = structure.states[j], innovations.origin[:, rows]
        own, sizes = linear_term(library, name), degrees(library, structure)
        others = [
            term
            for k, term in enumerate(library.library)
            if k != own
            and term != "1"
            and (sizes[k] <= 3 if _is_power(term, name) else library.theta[k] or sizes[k] == 1)
        ]
        terms = ("1", name if own is None else library.library[own], *others)
        features = replace(library, library=terms, theta=points.new_ones(len(terms)))
        one = points.new_ones(1)
        variances = innovations.variances[place, rows]
        change = innovations.origin[j, rows + 1] - points[j]
        return cls(
            terms,
            own is not None,
            features.sensitivity(points[..., None], (0,), one)[:, 0].T.contiguous(),
            features.sensitivity(points[:, ::20, None], (1,), one)[:, j].mean(0),
            torch.stack([innovations.misses[place, rows], change]),
            variances.maximum(variances.mean() / 20).sqrt(),
            innovations.duration[rows],
            rows.diff(prepend=rows[:1] - 2) > 1,
            fit.tracks.usual_step,
        )

    def averages(self, pole: float) -> Tensor:
        """Of each term but the constant, over the rows before each one. Two more stand for what
        came before the track began."""
        decay = math.copysign(1, pole) * abs(pole) ** (self.durations / self.step)
        values, decay = self.values[1:], decay.roll(1) * ~self.opening
        inflow = values.where(self.opening, (1 - decay) * values.roll(1, 1))
        sums, reach = torch.cat([inflow, self.values[:2] * self.opening]), 1
        while reach < len(decay) and decay.abs().max() > NEGLIGIBLE:  # Hillis and Steele's scan
            sums[:, reach:] += decay[reach:] * sums[:, :-reach]
            decay[reach:] = decay[reach:] * decay[:-reach]
            reach *= 2
        return sums

    def strongest(self) -> Memory:
        """At the best pole. The gain has one hump as a rule, so every other pole is tried first."""
        found = {k: Memory(self, POLES[k]) for k in range(0, len(POLES), 2)}
        best = max(found, key=lambda k: found[k].gain)
        nearby = [Memory(self, pole) for pole in POLES[max(1, best - 1) : best + 2 : 2]]
        return max(found[best], *nearby, key=lambda memory: memory.gain)


@dataclass(frozen=True)
class Memory:
    """The regression at one pole."""

    history: History
    pole: float

    @functools.cached_property
    def gain(self) -> float:
        """The log-likelihood that the past adds to the present, beyond what chance would."""
        gram, present, count = self._gram, len(self.history.terms), len(self.history.durations)
        if self.history.beside is not None:
            known = Memory(self.history, self.history.beside)._columns[:-2]
            columns, present = torch.cat([known, self._columns[present:]]), len(known)
            gram = columns @ columns.T
        left = [
            float(gram[-2, -2] - gram[-2, :k] @ inverse(gram[:k, :k]) @ gram[:k, -2])
            for k in (present, len(gram) - 2)
        ]
        if min(left) <= 0:
            return 0.0
        return (count * math.log(left[0] / left[1]) - (len(gram) - 2 - present)) / 2

    @property
    def persistence(self) -> float:
        """exp(−Δt times the sum of the two rates). Measurement noise and blur look like a state
        that does not outlast one step, and make it zero."""
        now, past, _ = self._coefficients
        slopes, step = self.history.slopes, self.history.step
        return float(self.pole * (1 + step * now @ slopes) - step**2 * past @ slopes)

    def behind(self) -> float:
        """What a second memory would gain beside this one."""
        return replace(self.history, beside=self.pole).strongest().gain

    def start(self) -> Start:
        """The regression leaves K open. It is chosen so that h has the fewest terms."""
        history, (now, past, errors) = self.history, self._coefficients
        step, forgetting = history.step, self._forgetting
        gain = self._kalman_gain()
        rate, drift, feedback = forgetting - gain, now.clone(), past + gain * now
        drift[1] -= gain
        feedback[1] += gain * rate
        feedback[0] = 0
        # Over coarse steps the terms that cancel in a leave a remainder, which is not a's own.
        if (rest := self._beyond_linear(feedback)).norm() < self._beyond_linear(past).norm() / 3:
            line = history.values[:2]
            feedback[:2] = (feedback @ history.values - rest) @ line.T @ inverse(line @ line.T)
            feedback[2:] = 0
        origin, drift[0] = float(drift[0]), 0  # of h, so that f has no constant
        feedback[0] += rate * origin
        feedback[2:] *= feedback[2:].abs() > SIGNIFICANT * errors[1, 2:]
        for values, error in zip((drift, feedback), errors, strict=True):
            values[1] *= abs(values[1]) > ROUNDING * error[1]  # K may have been chosen to cancel it
        if not history.free:
            drift[1] = feedback[1] = 0

        # The changes are those of a moving average of order one, whose moments give g and s.
        size = float(
            (self._residuals * history.deviations).square().sum() / history.durations.sum()
        )
        slow = size * forgetting**2
        variance = max(size * self.pole + slow * step**2 / 6, size / 50)
        hidden_variance = max(slow - variance * rate**2, 0.0) if gain else 0.0
        estimates = (
            gain * history.values[1] + past[1:] @ history.averages(self.pole)[:-2] / forgetting
        )
        estimates += origin
        doubt = 3 * math.sqrt(gain * size)
        # Each rate so far is that of one Euler step.
        own, other = _undone(-float(drift @ history.slopes) * step), _undone(rate * step)
        return Start(
            _by_term(history.terms, own * drift),
            _by_term(history.terms, own * other * feedback),
            other * rate,
            own * variance,
            own * variance * float(history.durations.sum() / history.deviations.square().sum()),
            self.gain > DOMINANT * len(history.durations),
            (own * other) ** 2 * hidden_variance,
            (own * (float(estimates.min()) - doubt), own * (float(estimates.max()) + doubt)),
        )

    def _kalman_gain(self) -> float:
        """A term that is in f and not in a fixes K. A linear model has none, and any K from 0 to
        z fits it: take one that leaves x out of a, or else out of f, or else h without noise."""
        (now, past, _), forgetting = self._coefficients, self._forgetting
        if now[2:].any():
            own, remembered = self._beyond_linear(now), self._beyond_linear(past)
            return min(max(0.0, -float(own @ remembered / (own @ own))), SLOWEST * forgetting)
        options = [float(now[1])]
        if (discriminant := float((now[1] + forgetting) ** 2 + 4 * past[1])) > 0:
            roots = (now[1] + forgetting + sign * math.sqrt(discriminant) for sign in (1, -1))
            options[:0] = [float(root) / 2 for root in roots if self.history.free]
        return next(
            (min(k, SLOWEST * forgetting) for k in options if 0 < k < 1.1 * forgetting), 0.0
        )

    def _beyond_linear(self, coefficients: Tensor) -> Tensor:
        """A sum of terms at each row, less the straight line in the state that is nearest to it."""
        line, values = self.history.values[:2], coefficients @ self.history.values
        return values - values @ line.T @ inverse(line @ line.T) @ line

    @property
    def _forgetting(self) -> float:
        return (1 - self.pole) / self.history.step

    @property
    def _columns(self) -> Tensor:
        """The features, and then the two responses, each over its row's deviation."""
        history = self.history
        features = torch.cat([history.values, history.averages(self.pole)]) * history.durations
        return torch.cat([features, history.responses]) / history.deviations

    @functools.cached_property
    def _gram(self) -> Tensor:
        columns = self._columns
        return columns @ columns.T

    @functools.cached_property
    def _weights(self) -> Tensor:
        """Of the features that earn their place in the regression of the whole change."""
        count, size = len(self.history.durations), len(self.history.terms)
        gram, score = self._gram[:-2, :-2], self._gram[:-2, -1]
        unit = (self._gram[-1, -1] - score @ inverse(gram) @ score) / count
        penalties = np.full(len(score), math.log(count) / 2 + 1)
        penalties[[1, size, -2, -1]] = 0
        arrays = ((values / unit).cpu().numpy() for values in (gram, score))
        used = torch.from_numpy(best_subset(*arrays, penalties, penalties == 0)).to(score.device)  # type: ignore[call-arg]
        used[2:size] |= used[size + 1 : -2]
        used[size + 1 : -2] |= used[2:size]
        weights = torch.zeros_like(score)
        weights[used] = inverse(gram[used][:, used]) @ score[used]
        return weights

    @functools.cached_property
    def _residuals(self) -> Tensor:
        columns = self._columns
        return columns[-1] - self._weights @ columns[:-2]

    @functools.cached_property
    def _coefficients(self) -> tuple[Tensor, Tensor, Tensor]:
        """F and B by term, and about their standard errors, (2, terms)."""
        size, used = len(self.history.terms), self._weights != 0
        errors = torch.ones_like(self._weights)
        errors[used] = inverse(self._gram[:-2, :-2][used][:, used]).diagonal().abs().sqrt()
        both = torch.stack([self._weights, errors * self._residuals.square().mean().sqrt()])
        now, past = both[:, :size], torch.nn.functional.pad(both[:, size:-2], (1, 0))
        past = past * self._forgetting
        return now[0], past[0], torch.stack([now[1], past[1]])


def _is_power(term: str, name: str) -> bool:
    return set(formulas.NAME.findall(term)) == {name}


def _undone(euler: float) -> float:
    """The factor from the share that a step removes to the exponent that does so."""
    euler = min(euler, 0.9)
    return -math.log1p(-euler) / euler if abs(euler) > 1e-9 else 1.0


def _by_term(terms: tuple[str, ...], values: Tensor) -> dict[str, float]:
    return {term: value for term, value in zip(terms, values.tolist(), strict=True) if value}
