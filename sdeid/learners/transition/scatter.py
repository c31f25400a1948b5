"""The score test for individuals: do the tracks' scores scatter by more than their rows explain?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.chance import critical_gain
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.penalty import PART, PART_LEVEL
from sdeid.models.effects import ConditionalSDE, Effect, with_their_terms
from sdeid.models.fitted import FittedSDE
from sdeid.statespace.cells import counted_rows
from sdeid.statespace.score_tests import Residuals

RATIOS = [10 ** (k / 3) for k in range(-6, 16)]  # of a spread's variance to a usual error's
LEANING = 2.0  # deviations; under a walk, a statistic like Dickey and Fuller's leans by so many


class Scatter(NamedTuple):
    effect: Effect  # it is signed if a factor will not do
    gain: float  # in marginal log-likelihood
    unit: float  # about the error of one track's own estimate; 1 for a factor


def scatters(fit: Fit, sde: FittedSDE, effects: list[Effect]) -> Iterator[Scatter]:
    """For the fit's own SDE, or for one with fewer terms.

    With each track's score S and information I for an effect, a spread τ gains about

        ½ Σ (τ² S² / (1 + τ² I) − log(1 + τ² I)).

    Only the products of different rows' scores count in S², so heavy tails do not pass for a
    spread. It costs one evaluation of the model's slopes at each row.
    """
    residuals, tracks = _residuals(fit, sde), fit.innovations.tracks
    sde, points = with_their_terms(sde, tuple(effects)), residuals.points
    owners = tracks.owners[counted_rows(fit.innovations)]
    sums = points.new_zeros(3, len(effects), len(tracks.names))
    is_level = torch.ones_like(sums[0, :, 0], dtype=torch.bool)  # with one slope at every row
    for row, live, slopes in _slopes(fit, sde, effects, owners):
        weighed = slopes * residuals.leverage[row]
        terms = weighed * residuals.values[row]
        squares = (weighed * fit.residuals.values[row]).square()
        for total, values in zip(sums, (terms, squares, weighed.square()), strict=True):
            total[live] += torch.zeros_like(total[live]).index_add_(1, owners, values)
        is_level[live] &= slopes.amax(1) - slopes.amin(1) <= 1e-6 * slopes[:, 0].abs()

    scores, squares, expected = sums
    totals = expected.sum(1, keepdim=True).clamp_min(1e-300)
    informations = expected * squares.sum(1, keepdim=True) / totals
    scores = scores - expected * scores.sum(1, keepdim=True) / totals
    starts = tracks.states[:, tracks.heads].nan_to_num()
    gains = _gains(scores, squares, informations, starts)
    is_signed = changes_sign(scores, informations, squares) | is_level | (totals[:, 0] < 2 * PART)
    units = informations.mean(1).clamp_min(1e-300).rsqrt().tolist()
    for k, (effect, gain) in enumerate(zip(effects, gains.tolist(), strict=True)):
        if effect.signed:
            returning = _return_gain(effect, residuals, starts, owners)
            yield Scatter(effect, max(gain, returning), units[k])
        elif (signed := effect.as_signed(sde)) and (
            is_signed[k] or effect.position(sde) is not None
        ):
            yield Scatter(signed, gain, units[k] * abs(effect.typical(sde)))
        else:
            yield Scatter(effect, gain, 1.0)


def changes_sign(scores: Tensor, informations: Tensor, variances: Tensor) -> Tensor:
    """Whether the tracks' own estimates of a factor, 1 + S / I, lie plainly below zero: any one of
    them, or all together, beyond what a factor of zero would give. Each argument is (effects,
    tracks), and the variances are those of the scores."""
    gains = (-(scores + informations) / variances.sqrt().clamp_min(1e-300)).relu().square() / 2
    count = scores.shape[1]
    together = gains.sum(1) > count / 4 + PART + (PART * count * 5 / 8) ** 0.5
    return together | (gains.amax(1) > critical_gain(PART_LEVEL / count))


def _residuals(fit: Fit, sde: FittedSDE) -> Residuals:
    residuals, fitted = fit.residuals, fit.model.pruned().sde
    if sde.theta().equal(fitted.theta()):
        return residuals
    change = fitted.kramers_moyal(residuals.points) - sde.kramers_moyal(residuals.points)
    return replace(residuals, values=residuals.values + residuals.leverage * change)


def _gains(scores: Tensor, squares: Tensor, informations: Tensor, starts: Tensor) -> Tensor:
    """With the best τ, and with what the distance of a first row from the others adds."""
    usual = informations.mean(1, keepdim=True).clamp_min(1e-300)
    scatter = scores.square() - squares + informations
    distances = ((starts.T - starts.mean(1)) / (starts.std(1) + 1e-300)).square().mean(1)
    gains = []
    for ratio in RATIOS:
        kept = 1 / (1 + ratio * informations / usual)
        weights = kept * informations
        centred = distances - (weights @ distances / (weights.sum(1) + 1e-300))[:, None]
        trend = (centred * kept * scores).sum(1).square()
        trend /= (weights * centred.square()).sum(1) + 1e-9 * weights.sum(1) + 1e-300
        gains.append(((ratio / usual * kept * scatter + kept.log()).sum(1) + trend) / 2)
    return torch.stack(gains).amax(0)


def _return_gain(effect: Effect, residuals: Residuals, starts: Tensor, owners: Tensor) -> float:
    """Of a pull to where each track began. Tracks that each stay near a place of their own scatter
    less than a walk's do, not more."""
    structure = residuals.structure
    for row, j in enumerate(structure.unknown):
        if effect.covers(f"f[{structure.states[j]}]") and j < len(starts):
            x = residuals.points[j]
            known = torch.stack([torch.ones_like(x), x - x.mean()])
            gain = float(residuals.gains((x - starts[j, owners])[None], known, row))
            return max(0.0, (2 * gain) ** 0.5 - LEANING) ** 2 / 2
    return 0.0


def _slopes(
    fit: Fit, sde: FittedSDE, effects: list[Effect], owners: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each reported row of f and G: which effects move it, and their slopes, (effects, n)."""
    theta, rows, points = sde.theta(), sde.reported_rows, fit.residuals.points
    individuals = fit.model.individuals and fit.model.individuals.suited_to(sde)
    if not individuals and all(function.symbolic for function in sde.functions()):
        directions = torch.stack([e.places(sde) * (1.0 if e.signed else theta) for e in effects])
        by_row = sde.sensitivities(points[..., None], points.new_ones(1))
        for row, (columns, values) in zip(rows, by_row, strict=True):
            own = directions[:, columns].to(values)
            yield row, own.any(1), own[own.any(1)] @ values.T
        return
    present: tuple[Effect, ...] = ()
    deviations = points.new_zeros(len(effects), len(owners))
    if individuals:  # a trap's stiffness acts about its track's own centre
        means = individuals.start(fit.innovations.tracks, fit.model.theta())[0]
        present, deviations = individuals.effects, torch.cat([means[owners].T, deviations])
    model = ConditionalSDE.of(sde, (*present, *effects), theta.new_ones(len(deviations)))
    at = model.deviation_rows.start
    slopes = model.effect_slopes(torch.cat([points[:at], deviations, points[at:]]), len(present))
    for row in rows:
        yield row, slopes[:, row].any(1), slopes[slopes[:, row].any(1), row]
