"""Decide what the data call for: which instrument, which order, and a short or a smooth model."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.base import Training
from sdeid.learners.equations import Progress
from sdeid.learners.transition.blank import blank
from sdeid.learners.transition.cells import cells
from sdeid.learners.transition.estimate import Estimate, Instrument
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.imitation import Imitation
from sdeid.learners.transition.likelihood import Point
from sdeid.learners.transition.resolution import FLOORS
from sdeid.learners.transition.scoring import HOPELESS
from sdeid.learners.transition.signs import Suspects, outgrown, runs_away
from sdeid.models.fitted import Part
from sdeid.models.smooth import Smooth
from sdeid.models.sparse import Sparse
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.sde.structure import Structure

SAMPLE_ROWS = 30_000  # on which the choices are first made
CLEAR_GAIN = 3.0
UNDENIABLE = 10.0  # standard errors
PLAIN_INERTIA = 0.01  # the gain for each row that a second-order model must bring


@dataclass(frozen=True)
class Search:
    """A *scout*, a drift and G selected from terms on a sample, is linear in its parameters and
    converges from nothing. It shows the instrument, and gives every other model its start."""

    tracks: Tracks
    structure: Structure  # of what was recorded
    training: Training  # its second family, if any, steps in where no short formula fits
    suspects: Suspects

    def run(self, order: int, instrument: Instrument) -> Fit:
        scout = self._scout(order, instrument)
        while change := self.suspects.next(scout, form_is_settled=False):
            with _optional():
                scout = _better(self._scout(*change), scout)
        rough, scout = scout, self._settled(scout)
        while change := self.suspects.next(scout, form_is_settled=True):
            with _optional():
                if _better(trial := self._scout(*change), rough) is trial:
                    rough, scout = trial, _better(self._settled(trial), scout)
        fit = self._finished(scout)
        if self._sample is not self.tracks and replace(self.suspects).next(fit, False):
            with _optional():
                # The form that was asked for may cause the sign, so free terms must show it too.
                free = fit if self._scout_will_do else scout.again(tracks=self.tracks)
                if change := self.suspects.next(free, False):
                    fit = _better(self._finished(self._settled(self._scout(*change))), fit)
        return fit

    @functools.cached_property
    def _sample(self) -> Tracks:
        return self.tracks.some(SAMPLE_ROWS)

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.training.seed)

    @property
    def _scout_will_do(self) -> bool:
        return isinstance(self.training.families[0], Sparse) and not self.structure.hamiltonian

    def _scout(self, order: int, instrument: Instrument) -> Fit:
        sparse = self.training.families[0] if self._scout_will_do else Sparse()
        structure = replace(self.structure, hamiltonian=False)
        structure = structure.with_velocities() if order == 2 else structure
        model = blank(self.tracks, structure, sparse, instrument.noise, self.structure.hamiltonian)
        assert isinstance(self.training.optimizer, LevenbergMarquardt)
        return Fit.from_blank(
            self._sample, Estimate(model, instrument), self.training.optimizer, self._note
        ).sharpened()

    def _settled(self, scout: Fit) -> Fit:
        return self._freed(
            scout, self.training.families[1:] if self._scout_will_do else (Smooth(),)
        )

    def _finished(self, fit: Fit) -> Fit:
        """The model that was asked for, on all the data."""
        first, *others = self.training.families
        if not self._scout_will_do:
            structure = (
                self.structure if self.structure.hamiltonian else fit.estimate.model.structure
            )
            fit = self._freed(self._recast(fit, first, structure, "both"), others)
        if fit.scored.point.lost > HOPELESS:
            raise SdeidError(
                "The model carries the data far out of their range within one step. Check the "
                "formulas, give their constants' rough values in model.start, or use model=auto. "
                "Name any column that was imposed, not measured, in columns.inputs."
            )
        if self._sample is self.tracks:
            return fit
        return self._freed(fit.again(tracks=self.tracks), others)

    def _freed(self, fit: Fit, flexible: Any) -> Fit:
        """Where no short formula fits, the flexible family takes over, if it does better."""
        structure = fit.estimate.model.structure
        parts: tuple[Part, ...] = ("noise", "drift") if fit.scored.cramped else ("drift", "noise")
        for part in parts:
            if not (flexible and fit.scored.point.lost < HOPELESS and outgrown(fit, part)):
                continue
            with _optional():
                trial = self._recast(
                    fit, flexible[0], structure, "both" if structure.hamiltonian else part
                )
                margin = -CLEAR_GAIN if part == "drift" and runs_away(fit.estimate.model) else 1
                extra = trial.scored.proposal.effective_dof - fit.scored.proposal.effective_dof
                if trial.gain_over(fit) > extra + margin and trial.scored.point.lost < 0.05:
                    fit = trial
            if structure.hamiltonian:
                break
        return fit

    def _recast(self, fit: Fit, family: Any, structure: Structure, part: Part) -> Fit:
        def started(logarithmic: bool) -> Fit:
            local, domain = cells(fit.innovations, structure), self.training.domain
            imitation = Imitation(fit.estimate.model, local, structure, domain, self._generator)
            model = imitation.by(family, part, logarithmic)
            return fit.with_floor(FLOORS[0]).again(replace(fit.estimate, model=model)).sharpened()

        linear = isinstance(family, Smooth) and not structure.hamiltonian and part != "drift"
        trial = started(linear and fit.scored.cramped)
        return started(True) if linear and trial.scored.cramped else trial

    def _note(self, point: Point) -> None:
        model = point.estimate.model
        stage = "terms" if all(f.symbolic for f in model.functions()) else "smooth"
        stage = stage if point.estimate.instrument.perfect else "filter"
        self.training.report(Progress(stage, point.local.loss / point.count, model, point.misfit))


def _optional() -> contextlib.suppress:
    """A trial that diverges, or is too large, has lost: the fit in hand stands."""
    return contextlib.suppress(SdeidError)


def _better(trial: Fit, fit: Fit) -> Fit:
    higher = trial.estimate.model.structure.dimension > fit.estimate.model.structure.dimension
    needed = CLEAR_GAIN + higher * PLAIN_INERTIA * float(trial.innovations.counted.sum())
    # A noise that varies with the state can leave the likelihood lower, and still be there.
    before, after = (f.innovations.echo() for f in (fit, trial))
    silenced = before.z.min() < -UNDENIABLE and after.size.abs().max() < -before.size.min() / 2
    return trial if trial.gain_over(fit) > needed or (silenced and not higher) else fit
