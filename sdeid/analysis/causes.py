"""From the checks that a model failed to their likeliest cause, and the key to try next."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.chance import chi_squared_tail, critical_gain
from sdeid.models.formula import Formula
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.chains import Volatility
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.observation import MeasurementNoise
from sdeid.statespace.outliers import Outliers

LEVEL = 0.001  # of the tests that tell causes apart
CLIP = 3.0  # deviations, so that a jump does not pass for a noisy spell
SPELL = 20  # rows
FEWEST_TRACKS = 4


class Cause(NamedTuple):
    words: str
    remedy: str  # what follows "Try"


class Finding(NamedTuple):
    """What a failed check saw, and what it points to."""

    evidence: str
    cause: Cause


def of_memory(diagnostics: ResidualDiagnostics, correlations: Tensor) -> Cause:
    """From the residuals' autocorrelation, (states, lags)."""
    model = diagnostics.state_space
    first, later = correlations[:, 0].min(), correlations[:, 1:].abs().max()
    if -first > later and not model.observation.get(MeasurementNoise):
        # Errors make successive changes correlate negatively, by their own variance.
        changes = diagnostics.tracks.changes()
        sizes = (-(changes[:, 1:] * changes[:, :-1]).nanmean(1)).clamp_min(0).sqrt()
        listed = ",".join(f"{size:.2g}" for size in sizes.tolist())
        return Cause("measurement noise", f"'measurement_noise=[{listed}]'")
    if _tracks_differ(diagnostics.innovations, diagnostics.innovations.whitened):
        return _individuals(diagnostics)
    return hidden_state(diagnostics)


def hidden_state(diagnostics: ResidualDiagnostics) -> Cause:
    unrecorded = diagnostics.model.structure.dimension - len(diagnostics.tracks.states)
    article = "a further" if unrecorded else "a"
    return Cause(f"{article} state that was not recorded", f"hidden={unrecorded + 1}")


def of_tails(diagnostics: ResidualDiagnostics, far: float) -> Cause:
    """Of residuals beyond `far`. They come in spells, or are taken back at once, or neither."""
    innovations, model = diagnostics.innovations, diagnostics.state_space
    if _tracks_differ(innovations, _sizes(innovations)):
        return _individuals(diagnostics)
    if gain_of_spells(innovations) > critical_gain(LEVEL):
        return of_changing_noise(diagnostics)
    whitened = innovations.whitened.clamp(-2 * far, 2 * far)
    large = whitened.where(whitened.abs() > far, 0)
    taken_back = (
        -(large * (whitened.roll(1, 1) + whitened.roll(-1, 1))).sum() / large.square().sum()
    )
    if taken_back > 1 / 3 and not model.observation.get(Outliers):
        return Cause("outliers among the measurements", "outliers=true")
    return of_changing_noise(diagnostics) if model.sde.jumps else Cause("jumps", "jumps=true")


def gain_of_spells(innovations: Innovations) -> float:
    """In log-likelihood, if a residual's size were to follow that of the earlier ones, beyond what
    the states explain. The row just before is left out, since an outlier makes a pair."""
    sizes, counted = _sizes(innovations), innovations.counted
    states = innovations.origin[: len(sizes), counted]
    ranks = states.argsort(1).argsort(1) / states.shape[1] - 0.5
    powers = torch.cat([torch.ones_like(ranks[:1]), *(ranks**k for k in range(1, 5))]).to(sizes)
    sizes[:, counted] -= sizes[:, counted] @ powers.T @ inverse(powers @ powers.T) @ powers
    scores = sum(sizes.roll(lag, 1) for lag in range(2, 2 + SPELL)) * sizes
    return float(scores.sum().clamp_min(0).square() / (2 * scores.square().sum() + 1e-300))


def of_changing_noise(diagnostics: ResidualDiagnostics) -> Cause:
    chain = diagnostics.model.latent.chain
    if _tracks_differ(diagnostics.innovations, _sizes(diagnostics.innovations)):
        return _individuals(diagnostics)
    if not chain:
        return Cause("a noise whose strength changes", "volatility=true, or else regimes=2")
    return another_regime(diagnostics)


def another_regime(diagnostics: ResidualDiagnostics) -> Cause:
    latent = diagnostics.model.latent
    instead = " volatility=false" if isinstance(latent.chain, Volatility) else ""
    words = "a further regime" if latent.regimes > 1 else "a switch between regimes"
    return Cause(words, f"regimes={latent.regimes + 1}{instead}")


def of_form(diagnostics: ResidualDiagnostics) -> Cause:
    if _has_formula(diagnostics):
        return Cause("a wrong formula", "another one, or model=auto")
    if all(function.symbolic for function in diagnostics.model.functions()):
        return Cause("a drift or a G that these terms cannot give", "model=smooth")
    return hidden_state(diagnostics)


def of_excursions(diagnostics: ResidualDiagnostics, state: int, side: int) -> Cause:
    """It is a boundary if the last twentieth of the range holds its share of the rows."""
    values = side * diagnostics.tracks.states[state]
    values = values[values.isfinite()]
    if (values < values.min().lerp(values.max(), 0.05)).double().mean() < 0.05 / 2:
        return Cause("a drift that does not hold the state in", of_form(diagnostics).remedy)
    name, end = diagnostics.model.structure.states[state], "low" if side > 0 else "high"
    return Cause("a wall", f"'walls={{{name}:{{{end}:{side * float(values.min()):.6g}}}}}'")


def form_is_imposed(diagnostics: ResidualDiagnostics) -> bool:
    structure = diagnostics.model.structure
    return _has_formula(diagnostics) or structure != structure.plain


def _has_formula(diagnostics: ResidualDiagnostics) -> bool:
    return any(isinstance(function, Formula) for function in diagnostics.model.functions())


def _individuals(diagnostics: ResidualDiagnostics) -> Cause:
    formulas = (f for f in diagnostics.model.functions() if isinstance(f, Formula))
    constants = ",".join(dict.fromkeys(name for f in formulas for name in f.constants))
    remedy = f"'vary=[{constants}]'" if constants else another_regime(diagnostics).remedy
    return Cause("a difference between the tracks", remedy)


def _sizes(innovations: Innovations) -> Tensor:
    """The residuals' squares, less their mean; zero where there is none."""
    squares, present = innovations.whitened.clamp(-CLIP, CLIP).square(), innovations.present
    return (squares - squares.sum(1, keepdim=True) / present.sum(1, keepdim=True)) * present


def _tracks_differ(innovations: Innovations, values: Tensor) -> bool:
    """Whether the mean of the values, (states, rows), differs more between tracks than between the
    halves of a track."""
    first = innovations.tracks.first
    owners, lengths = first.cumsum(0) - 1, torch.bincount(first.cumsum(0) - 1)
    if len(lengths) < FEWEST_TRACKS:
        return False
    places = torch.arange(len(first)) - first.nonzero()[owners, 0]
    halves = 2 * owners + (2 * places >= lengths[owners])
    sums = values.new_zeros(len(values), 2 * len(lengths)).index_add_(1, halves, values)
    early, late = (sums.unflatten(1, (-1, 2)) / lengths[:, None].sqrt()).unbind(2)
    between, within = (early + late).square().sum(1), (early - late).square().sum(1)
    ratio = between / (within + math.ulp(0))
    return bool(ratio.max() > 2) and chi_squared_tail(ratio * len(lengths), len(lengths)) < LEVEL
