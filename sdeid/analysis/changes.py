"""Whether a model's residuals are the same early and late in the recording."""

from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.chance import chi_squared_tail
from sdeid.optim.levenberg_marquardt import inverse

PERIODS = 8
DRIFT_PERIODS = 4
ROWS_A_PERIOD = 100
RELAXATIONS = 15  # in each period, for its states to say nothing of its number
CLIP = 4.0  # deviations, so that a few jumps do not pass for a change


class Periods(NamedTuple):
    levels: Tensor  # (3, periods): the time, the residuals' mean square, and its error
    noise_chance: float  # p-values
    drift_chance: float


def compare_periods(diagnostics: ResidualDiagnostics) -> Periods:
    """In equal shares of the rows, by time."""
    innovations, counted = diagnostics.innovations, diagnostics.innovations.counted
    times = innovations.clock[counted]
    count = max(1, min(PERIODS, len(times) // ROWS_A_PERIOD))
    members = times.argsort(stable=True)[: len(times) // count * count].view(count, -1)
    whitened = innovations.whitened[:, counted].clamp(-CLIP, CLIP)
    # Where the weights' floor holds, a square is expected to be less than 1.
    excess = whitened.square() - innovations.expected[:, counted]
    excess = (excess.sum(0) / innovations.present[:, counted].sum(0))[members]
    means, errors = excess.mean(1), excess.std(1).clamp_min(excess.std()) / members.shape[1] ** 0.5
    chi = ((means - means.mean()) / errors).square().sum()
    levels = torch.stack([times[members].mean(1), (1 + means).clamp_min(0.01), errors])

    states = diagnostics.model.structure.wrapped(innovations.origin[:, counted])[: len(whitened)]
    rows = members.flatten()
    drift = _drift_chance(whitened[:, rows], states[:, rows], diagnostics.discretisation.rate)
    return Periods(levels, chi_squared_tail(chi, max(1, count - 1)), drift)


def _drift_chance(whitened: Tensor, states: Tensor, rate: float) -> float:
    """The score test for a level and a slope of its own in each period; the rows are in order.

    A fitted polynomial can mimic a change that moved the state, so the test looks only at what no
    polynomial could. That is fair if the state forgets its past many times in a period.
    """
    count = whitened.shape[1]
    periods = min(DRIFT_PERIODS, count // ROWS_A_PERIOD)
    if periods < 2:
        return 1.0
    places = torch.arange(count) * periods // count
    later, chi = (places == torch.arange(1, periods)[:, None]).to(states), []
    mixing = rate * count / periods > RELAXATIONS
    for residual, x in zip(whitened, states, strict=True):
        x = (x - x.mean()) / x.std()
        changes = torch.cat([later, later * x]) if mixing else later
        known = x ** torch.arange(4 if mixing else 1)[:, None]
        changes = changes - changes @ known.T @ inverse(known @ known.T) @ known
        scores = changes * residual
        chi.append(scores.sum(1) @ inverse(scores @ scores.T) @ scores.sum(1))
    return chi_squared_tail(torch.stack(chi), len(changes))
