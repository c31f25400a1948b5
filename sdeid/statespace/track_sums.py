"""Passes of the filter that keep each track's sums apart, at several deviations for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.resources import parallel_sum
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import PROBES, Likelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.sensitivity import Pair
from sdeid.statespace.step import Step
from sdeid.statespace.sums import Summer, Sums
from sdeid.statespace.windows import Windows

SIDE_BY_SIDE = 6000  # windows, below which a step of the filter costs much the same for more


def with_deviations(tracks: Tracks, deviations: Tensor) -> Tracks:
    """With each track's, (tracks, effects), as its last inputs."""
    return replace(tracks, inputs=torch.cat([tracks.inputs, deviations.T[:, tracks.owners]]))


def track_sums(
    likelihood: Likelihood,
    model: StateSpaceModel,
    discretisation: Discretisation,
    deviations: Tensor,
    own: Tensor,
) -> tuple[Sums, Tensor, Tensor]:
    """At deviations (nodes, tracks, effects), whose parameters `own` picks from θ.

    It gives the mean of the nodes' sums; each track's gradient in its deviations, followed by their
    rows of the information, (nodes, tracks, 2, effects, 1 + parameters); and each track's loss.
    """
    nodes, count, size = deviations.shape
    d, totals = model.sde.structure.dimension, []
    for copies, owners in _copies(likelihood, deviations):
        filter, probed = copies.filter(model, discretisation), PROBES / likelihood.count / nodes
        summer = _TrackSummer(filter, "responses", probed, own=own)
        work = functools.partial(summer.by_track, owners=owners, count=nodes * count)
        chunks = copies.chunks((d * (d + 3) // 2 + 2 * size) * (len(own) + 8))
        totals.append(parallel_sum(work, chunks, own.device))
    *sums, probes, table, losses = (sum(rest, first) for first, *rest in zip(*totals, strict=True))
    mean = Sums._make([*(total / nodes for total in sums), probes])
    return mean, table.unflatten(0, (nodes, count)), losses.view(nodes, count)


def track_losses(
    likelihood: Likelihood,
    model: StateSpaceModel,
    discretisation: Discretisation,
    deviations: Tensor,
) -> Tensor:
    """The losses alone: (nodes, tracks)."""
    losses = torch.zeros_like(deviations[..., 0]).flatten()
    for copies, owners in _copies(likelihood, deviations):
        filter = copies.filter(model, discretisation)
        for windows in copies.chunks(20 * model.sde.structure.dimension**2):
            for step in filter.steps(windows):
                losses.index_add_(0, owners[windows.begin], step.negative_log_likelihood())
    return losses.view(len(deviations), -1)


def _copies(likelihood: Likelihood, deviations: Tensor) -> Iterator[tuple[Likelihood, Tensor]]:
    """Likelihoods that hold a copy of the tracks for each of some nodes; and for each of their
    rows, its place among all the nodes' tracks."""
    tracks, windows = likelihood.tracks, likelihood.windows
    nodes, count = torch.arange(len(deviations), device=deviations.device), deviations.shape[1]
    for some in nodes.split(max(1, SIDE_BY_SIDE // len(windows))):
        owners = (count * some[:, None] + tracks.owners).flatten()
        copies = tracks.repeated(len(some))
        inputs = torch.cat([copies.inputs, deviations.flatten(0, 1).T[:, owners]])
        shifts = (some - some[0]) * len(tracks.times)
        rows = windows.begin, windows.first_counted, windows.end
        shifted = Windows(*((row[:, None] + shifts).flatten() for row in rows))
        parts = replace(copies, inputs=inputs), likelihood.marginals, likelihood.lead, shifted
        yield Likelihood(*parts), owners


@dataclass(frozen=True)
class _TrackSummer(Summer):
    """It also sums, for each track, the deviations' gradient and their rows of the information."""

    own: Tensor | None = None
    table: Tensor | None = None  # (2, effects, 1 + parameters, windows)
    losses: Tensor | None = None  # (windows,)

    def by_track(self, windows: Windows, owners: Tensor, count: int) -> tuple[object, ...]:
        assert self.own is not None
        table = self.own.new_zeros(2, self.own.shape[1], 1 + len(self.own), len(windows))
        losses, places = self.own.new_zeros(len(windows)), owners[windows.begin]
        sums = replace(self, table=table, losses=losses)(windows)
        table, losses = (
            v.new_zeros(*v.shape[:-1], count).index_add_(-1, places, v) for v in (table, losses)
        )
        return *sums, table.permute(3, 0, 1, 2), losses

    def tally(self, sums: Sums, step: Step) -> None:
        super().tally(sums, step)
        assert self.losses is not None
        self.losses.add_(step.negative_log_likelihood())

    def _add(self, sums: Sums, residuals: Pair, responses: Pair) -> None:
        super()._add(sums, residuals, responses)
        assert self.own is not None
        assert self.table is not None
        for kind, (residual, response) in enumerate(zip(residuals, responses, strict=True)):
            first = kind * (len(self.own) - response.shape[1])
            end = first + response.shape[1]
            for values, slopes in zip(residual, response, strict=True):
                own = self.own[first:end].T @ slopes
                self.table[kind, :, 0].addcmul_(own, values, value=-1)
                self.table[kind, :, 1 + first : 1 + end].addcmul_(own[:, None], slopes)
