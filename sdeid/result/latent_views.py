"""Regimes, a volatility, jumps and outliers, as models, metrics and sentences."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.chance import Z95
from sdeid.learners.estimate import Estimate
from sdeid.models import printing
from sdeid.models.fitted import FittedSDE
from sdeid.sde.chains import Changes, Populations, Switching, Volatility
from sdeid.sde.latent import Jumps
from sdeid.sde.parts import Part
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.outliers import Outliers

DIFFERENCE = 1e-6  # of a parameter's unit


def regime_models(model: StateSpaceModel, estimate: Estimate) -> list[FittedSDE]:
    """Each with only its own terms."""
    size, first, models = len(model.sde.theta()), model.offsets_span().start, []
    for k, sde in enumerate(model.sde.regimes):
        own, posterior = StateSpaceModel(sde), None
        if estimate.covariance is not None:
            whole = torch.eye(len(estimate.covariance)).to(estimate.covariance)
            rows = whole[:size] + whole[first + (k - 1) * size :][:size] if k else whole[:size]
            rows = rows[own.chosen()[:size]]
            posterior = rows @ estimate.covariance @ rows.T
        models.append(replace(own.pruned().sde, posterior=posterior))
    return models


def metrics(model: StateSpaceModel, estimate: Estimate) -> dict[str, Any]:
    """Each figure has its 95% interval under `<name>_interval`. One for each state is a list,
    unless there is only one."""
    found: dict[str, Any] = dict.fromkeys(("jump_rate", "jump_mean", "jump_sd"))
    found["regimes"] = model.sde.latent.regimes

    def add(name: str, part: Part, figure: Callable[[Any], Any], positive: bool = True) -> None:
        values, low, high = _interval(model, estimate, part, figure, positive)
        high = high.clamp_max(1) if "share" in name else high
        found[name] = values.squeeze().tolist()
        found[f"{name}_interval"] = torch.stack([low, high], dim=-1).squeeze().tolist()

    for part in model.mixing_parts:
        if isinstance(part, Jumps):
            add("jump_rate", part, lambda p: p.rate)
            add("jump_mean", part, lambda p: p.means, positive=False)
            add("jump_sd", part, lambda p: [math.sqrt(v) for v in p.variances])
        elif isinstance(part, Outliers):
            add("outlier_share", part, lambda p: p.share)
            add("outlier_sd", part, lambda p: [math.sqrt(v) for v in p.variances])
        elif isinstance(part, Volatility):
            add("volatility_rate", part, lambda p: p.rate)
            add("volatility_sd", part, lambda p: p.deviation)
        elif isinstance(part, Changes):
            found |= {
                "change_times": part.times,
                "change_times_interval": estimate.change_intervals,
            }
        else:
            add("regime_shares", part, lambda p: p.shares())
        if isinstance(part, Switching):
            add("switching", part, lambda p: p.generator().fill_diagonal_(0))
    if model.sde.latent.regimes > 1:
        regimes = regime_models(model, estimate)
        found["regime_equations"] = [printing.equations(sde) for sde in regimes]
        found["regime_constants"] = [
            [c._asdict() for c in printing.constants(sde)] for sde in regimes
        ]
    return found


def sentences(model: StateSpaceModel, estimate: Estimate) -> list[str]:
    found, lines, states = metrics(model, estimate), [], model.sde.structure.states

    def figures(name: str) -> list[str]:
        values = torch.tensor(found[name], dtype=torch.float64).view(-1, 1)
        ends = torch.tensor(found[f"{name}_interval"], dtype=torch.float64).view(-1, 2)
        digits = 9 if name == "change_times" else 4
        return [
            f"{v:.{digits}g} ({low:.{digits}g} to {high:.{digits}g})"
            for v, low, high in torch.cat([values, ends], dim=1).tolist()
        ]

    def listed(name: str) -> str:
        return ", ".join(figures(name))

    count, h = model.sde.latent.regimes, "h_" if "h" in states else "h"
    for part in model.mixing_parts:
        if isinstance(part, Jumps):
            lines.append(
                f"There are jumps in {', '.join(states[j] for j in part.states)}, at a rate of "
                f"{listed('jump_rate')}. Their mean is {listed('jump_mean')} and their deviation "
                f"{listed('jump_sd')}. f and G hold between them."
            )
        elif isinstance(part, Outliers):
            lines.append(
                f"A share of {listed('outlier_share')} of the rows are outliers, with errors of "
                f"deviation {listed('outlier_sd')}. The state itself does not jump there. "
                "Any wilder rows were dropped on reading, and are not among these."
            )
        elif isinstance(part, Volatility):
            lines.append(
                f"The volatility changes: the noise is g exp({h}) dW, so G is its median. The "
                f"hidden {h} has a deviation of {listed('volatility_sd')}, and relaxes at a rate "
                f"of {listed('volatility_rate')}."
            )
        elif isinstance(part, Changes):
            lines.append(f"The process passes to its next regime at t = {listed('change_times')}.")
        elif isinstance(part, Populations):
            lines.append(
                f"The tracks fall into {count} populations, each with one regime. Their shares "
                f"are {listed('regime_shares')}."
            )
            if len(model.mixing_parts) > 1:
                lines.append(
                    "They may stand for a continuous spread between the tracks, which cannot be "
                    "fitted beside jumps or outliers. jumps=false outliers=false looks for one."
                )
        else:
            ways = ((*divmod(k, count), text) for k, text in enumerate(figures("switching")))
            rates = "; ".join(f"from {a} to {b}, {text}" for a, b, text in ways if a != b)
            lines.append(f"The process switches between {count} regimes, at these rates: {rates}.")
    if estimate.groups_ignored:
        lines.append(
            "The groups were not compared, since this model has no constants of each track's own. "
            "To compare them, set regimes=0 volatility=false jumps=false outliers=false."
        )
    return lines


def _interval(
    model: StateSpaceModel,
    estimate: Estimate,
    part: Part,
    figure: Callable[[Any], Any],
    positive: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """By the delta method, on the logarithm of a figure that is positive."""

    def at(parameters: list[float]) -> Tensor:
        return torch.as_tensor(figure(part.with_parameters(parameters)), dtype=torch.float64)

    values, slopes = at(part.parameters), []
    if estimate.covariance is None:
        return values, values, values
    for k, unit in enumerate(part.units):
        moved = part.parameters
        moved[k] += DIFFERENCE * unit
        slopes.append((at(moved) - values) / (DIFFERENCE * unit))
    span = next(span for other, span in model.part_spans() if other is part)
    slope = torch.stack(slopes, dim=-1)
    reach = Z95 * (slope @ estimate.covariance[span, span] * slope).sum(-1).sqrt()
    if not positive:
        return values, values - reach, values + reach
    # A figure that is hardly told from zero would get a vast factor.
    factors, sure = (reach / values).nan_to_num(0).exp(), reach < 2 * values
    return values, (values / factors) * sure, (values * factors).where(sure, values + reach)
