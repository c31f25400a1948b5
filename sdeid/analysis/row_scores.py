"""A model's loss at each row of a recording, with a fifth of the rows held out of its fit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.analysis.residuals import REFIT_ROWS, LocalFit, ResidualDiagnostics, local_fit
from sdeid.data.tracks import Tracks
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.likelihood import FEWEST_ROWS, Likelihood
from sdeid.statespace.marginal_likelihood import MarginalLikelihood
from sdeid.statespace.model import StateSpaceModel

HELD_OUT = 5  # one block of rows in so many
BATCHES = 40  # of rows, which are taken as independent of each other
DAMPINGS = (1e-4, 1e-2, 1.0, 1e2, 1e30)  # the last leaves no step


@dataclass(frozen=True)
class RowScores:
    """The rows are an even sample that depends on the data alone, so any two models of the same
    data have the same ones."""

    losses: Tensor  # (rows,): −log density given the rows before; NaN where it was not counted
    batches: Tensor  # the row at which each begins

    @property
    def held_out(self) -> Tensor:
        return _held_out(self.losses)


def held_out_scores(diagnostics: ResidualDiagnostics) -> tuple[float | None, RowScores | None]:
    """`gain` on the held-out rows, with the constants refitted to the rest; and every row's loss.

    The refit is one scoring step. Where a constant is poorly determined that step is long, and a
    formula that is not linear in it then lands anywhere. So the step is damped, as by Levenberg and
    Marquardt, until it does no harm on the rows that it was fitted to. The terms were chosen
    on all the rows.
    """
    model, whole = _whole(diagnostics)
    likelihood = whole.on(tracks := whole.tracks.some(REFIT_ROWS, 500))
    held, batches = _held_out(tracks.times), _batches(tracks)
    train = tracks.among((~held).nonzero()[:, 0], held.roll(1)[~held])
    local = local_fit(whole, model, train, diagnostics.discretisation)
    if (held & ~tracks.first).sum() < FEWEST_ROWS or not local:
        return None, None
    losses = _losses(diagnostics, likelihood, _refitted(local, 0.0))
    if model.mixing_parts or not all(function.linear for function in model.sde.functions()):
        before = _losses(diagnostics, likelihood, model)
        # The scores are not quite the likelihood's slope, so a sound step may lose a little.
        slack = local.free.shape[1] * local.point.dispersions.max()
        for damping in DAMPINGS:
            lost = (losses.isnan() & before.isfinite()).double().mean()
            if (losses - before)[~held].nansum() <= slack and lost < 0.01:
                break
            losses = _losses(diagnostics, likelihood, _refitted(local, damping))
    return _gain(losses.where(held, math.nan), tracks, train), RowScores(
        losses.cpu(), batches.cpu()
    )


def _refitted(local: LocalFit, damping: float) -> StateSpaceModel:
    return local.point.model.with_theta(local.point.model.theta() + local.step(damping))


def gain(diagnostics: ResidualDiagnostics) -> float:
    """The log density that the model gains, for each row, over a fitted random walk."""
    model, whole = _whole(diagnostics)
    return _gain(_losses(diagnostics, whole, model), whole.tracks, whole.tracks)


def _gain(losses: Tensor, tracks: Tracks, train: Tracks) -> float:
    rates = train.changes().square() / train.steps.where(train.steps > 0, math.nan)
    variances = rates.nanmean(1, keepdim=True) * tracks.times.diff()
    walk = (variances.log() + tracks.states.diff().square() / variances) / 2
    alike = (walk.isfinite() == tracks.states[:, 1:].isfinite()).all(0)
    return float((walk.nansum(0) - losses[1:])[alike].nanmean())


def _whole(diagnostics: ResidualDiagnostics) -> tuple[StateSpaceModel, Likelihood]:
    """With any individuals integrated out."""
    if not diagnostics.source:
        return diagnostics.state_space, diagnostics.likelihood
    model, tracks = diagnostics.source
    return model, MarginalLikelihood.like(diagnostics.likelihood, tracks)


def _losses(
    diagnostics: ResidualDiagnostics, likelihood: Likelihood, model: StateSpaceModel
) -> Tensor:
    if isinstance(likelihood, MarginalLikelihood):
        innovations = likelihood.innovations(model, diagnostics.discretisation)
    elif likelihood is diagnostics.likelihood and model is diagnostics.state_space:
        innovations = diagnostics.innovations
    else:
        innovations = Innovations.of(likelihood, model, diagnostics.discretisation)
    return innovations.loss.where(innovations.counted, math.nan)


def _held_out(like: Tensor) -> Tensor:
    rows = torch.arange(len(like), device=like.device)
    return rows // max(4, min(50, len(rows) // 25)) % HELD_OUT == HELD_OUT - 1


def _batches(tracks: Tracks) -> Tensor:
    """Whole tracks if there are enough, since a model can suit one track better than another."""
    rows = torch.arange(len(tracks.times), device=tracks.times.device)
    heads = tracks.heads if len(tracks.names) >= BATCHES // 4 else rows
    return heads[:: math.ceil(len(heads) / BATCHES)]
