"""Fit a file of snapshots, for the command line and for `sdeid.fit` alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from sdeid.chance import chi_squared_tail
from sdeid.data.measurements import Source, declared, require_columns
from sdeid.data.snapshots import Snapshots
from sdeid.errors import SdeidError
from sdeid.learners.base import Method, Training
from sdeid.learners.snapshots import SnapshotSpinode, equation_count, is_aliased
from sdeid.learners.spinode import Spinode
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.result.result import Reading, Result
from sdeid.runner.fitting import Fitting
from sdeid.sde.structure import TIME, Structure

LAYOUT = "snapshots"
ALIASED = (
    "The model makes over half a turn between snapshots, so other rates of rotation may fit as "
    "well. model.start chooses among them; uneven times would tell them apart."
)
POOR_MISFIT = 1.5
LEVEL = 1e-4  # the chance of such a misfit, below which a run warns


@dataclass(frozen=True)
class SnapshotData:
    snapshots: Snapshots
    structure: Structure
    labels: dict[str, str]
    notes: list[str]

    @classmethod
    def of(
        cls, source: Source, learner: Method | None, family: Any, given: Structure | None = None
    ) -> SnapshotData | None:
        """None if the rows are to be read as tracks. There is no learner for a saved model.

        Without `layout=snapshots`, spinode takes the rows as snapshots if nothing links them, or
        if the model is a formula, which it fits to no other data.
        """
        is_spinode = isinstance(learner, Spinode)
        if source.layout == LAYOUT and learner and not is_spinode:
            raise SdeidError("Snapshots have no steps to learn from. Use learner=spinode.")
        if source.layout != LAYOUT and not (is_spinode and source.layout in (None, "long")):
            return None
        from sdeid.data.reading.snapshots import read_snapshots  # late: only files need pandas

        surely = source.layout == LAYOUT or isinstance(family, Formulas)
        columns, keys = source.reading_keys()
        if not (read := read_snapshots(source.data, source.dt, columns, surely, **keys)):
            return None
        if source.angles or isinstance(source.periodic, dict):
            raise SdeidError("Snapshots of an angle have no mean. Leave out angles and periodic.")
        if given:
            require_columns(read.states, read.inputs, given)
        if source.interacting:
            raise SdeidError("interacting=true needs tracks, not snapshots. Set columns.track.")
        structure = given or declared(source, read.states, read.labels)
        if not given:
            usual = dict(zip(read.inputs, read.snapshots.inputs.mean(1).tolist(), strict=True))
            timed = isinstance(family, Formulas) and TIME in {*family.words()} - {*read.labels}
            structure = replace(structure, inputs=usual, time_unit=read.time_unit, timed=timed)
        labels = dict(zip(structure.variables, read.labels.values(), strict=False))
        return cls(read.snapshots, structure, labels, list(read.notes))

    def fitting(self, learner: Method, training: Training, device: str) -> Fitting:
        if device != "cpu":
            raise SdeidError("Snapshots are fitted on the CPU. Leave out device.")
        own = SnapshotSpinode(hamiltonian=learner.hamiltonian)
        return Fitting.checked(own, training, device, self.structure)

    def fitted(self, fitting: Fitting) -> tuple[Result, dict[str, Any]]:
        fit = fitting.learner.fit(self.snapshots, self.structure, fitting.training)
        return Result(fit.model, reading=self.reading), {"loss": fit.loss, "misfit": fit.misfit}

    @property
    def reading(self) -> Reading:
        data = self.snapshots
        step = float(data.times.diff()[data.beginnings].median())
        return Reading(tuple(self.notes), step, None, int(data.first.sum()), int(data.counts.sum()))

    def warning(self, model: FittedSDE, misfit: float) -> str | None:
        count = equation_count(self.snapshots)
        if misfit < POOR_MISFIT or chi_squared_tail(torch.tensor(misfit * count), count) > LEVEL:
            return ALIASED if is_aliased(model, self.snapshots) else None
        return (
            f"The snapshots' residuals are {misfit:.3g} times what sampling explains. Check the "
            "formulas, or give their constants' rough values in model.start."
        )
