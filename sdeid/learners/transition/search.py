"""The search for a model: a pilot fit of terms, the parts that the data call for, and the form."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.base import Training
from sdeid.learners.transition import hidden
from sdeid.learners.transition.candidates import (
    Proposal,
    Proposer,
    Specification,
    with_fewer_errors,
)
from sdeid.learners.transition.choice import EXPLOSION, Choice
from sdeid.learners.transition.confinement import of_lower_degree
from sdeid.learners.transition.effort import pass_cost
from sdeid.learners.transition.fit import Fit, Fitter
from sdeid.learners.transition.individuals import Variation
from sdeid.learners.transition.initial import data_box, initial_guess
from sdeid.learners.transition.last_step import with_checked_step
from sdeid.learners.transition.objective import HOPELESS
from sdeid.learners.transition.penalty import PART_LEVEL
from sdeid.learners.transition.regimes import joined, with_chain_of
from sdeid.learners.transition.stated import start_within_grains
from sdeid.learners.transition.warm_start import WarmStart
from sdeid.models.fitted import FittedSDE, Part
from sdeid.models.formula import Formulas
from sdeid.models.smooth import Smooth
from sdeid.models.sparse import Sparse, degrees
from sdeid.models.terms import Terms
from sdeid.optim.selector import Candidate, Selector
from sdeid.sde.latent import Latent
from sdeid.sde.structure import Structure
from sdeid.statespace.cells import cells
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.observation import FieldOfView
from sdeid.statespace.outliers import Outliers

SAMPLE_ROWS = 30_000  # on which the choices are first made
WORTHWHILE = 0.01  # a promise for each row


@dataclass
class Search:
    """The pilot fit selects f and G from terms, on a sample. It is linear in its parameters and
    converges from nothing. It shows which parts the data call for, and starts every other model."""

    fitter: Fitter
    given: Specification
    training: Training  # its second family, if any, steps in where no short formula fits
    proposers: list[Proposer]
    demands: list[Proposer]  # of the parts that the user asked for, whatever they gain
    unrecorded: hidden.Unrecorded
    variation: Variation
    selector: Selector = field(default_factory=Selector)

    def run(self) -> Choice:
        choice = self._chosen()
        fit = with_checked_step(choice.fit.positive_everywhere())
        return choice if fit is choice.fit else replace(choice, fit=fit)

    def _chosen(self) -> Choice:
        self.fitter.effort.allow(self._sample)
        choice = self._pilot(self.given, self._sample)
        for demand in self.demands:
            self.fitter.effort.allow(self._sample)
            proposals = demand(choice.fit, choice.specification)
            choice = self._proposed(choice, max(proposals, key=lambda p: p.promise))
        choice = self.selector.select(choice, self._affordable)
        while more := self.unrecorded.required(choice.fit, choice.specification):
            self.fitter.effort.allow(self._sample, 1 / 2)
            choice = self.selector.select(self._proposed(choice, more), self._affordable)
        if self._pilot_will_do:
            return self._on_all_rows(choice)
        final = self._requested(choice)
        # A faint part shows only in all the rows. The form that was asked for may cause its sign,
        # so the pilot must show it too.
        faint = (
            p.promise > 0
            for propose in self.proposers
            for p in propose(final.fit, final.specification)
        )
        if self._sample is not self.fitter.tracks and any(faint):
            whole = self._on_all_rows(choice)
            final = final if whole.given == choice.given else self._requested(whole)
        return final

    @functools.cached_property
    def _sample(self) -> Tracks:
        return self.fitter.tracks.some(SAMPLE_ROWS)

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.training.seed)

    @property
    def _pilot_will_do(self) -> bool:
        first = self.training.families[0]
        return isinstance(first, Sparse) and self.given.structure == self.given.structure.plain

    def _pilot(self, specification: Specification, tracks: Tracks) -> Choice:
        if specification.hidden:
            return self._pilot(replace(specification, hidden=()), tracks).extended(specification)
        structure = specification.structure.with_velocities(specification.inertial)
        box, fields = data_box(self.fitter.tracks, structure), structure.plain
        sparse = self.training.families[0] if self._pilot_will_do else Sparse()
        model = initial_guess(self._sample, fields, box, sparse, specification.observation)
        model = start_within_grains(model, self._sample)
        if latent := specification.latent:
            model = replace(model, sde=replace(model.sde, latent=latent))
        coarse = Discretisation(rotation=float(specification.order == 2))
        # A mixture's information is no guide to its terms until its own parameters are near.
        enough = self._sample.observations / (5000 if model.mixing_parts else 20)
        fit = self.fitter.start(model, self._sample, coarse).solved(enough)
        choice = Choice.of(fit, specification)
        return choice if tracks is self._sample else choice.moved(tracks)

    def _on_all_rows(self, choice: Choice) -> Choice:
        if choice.fit.tracks is self.fitter.tracks:
            return choice
        self.fitter.effort.allow(self.fitter.tracks, 1 / 3)
        return self.selector.select(choice.moved(self.fitter.tracks), self._affordable)

    def _requested(self, pilot: Choice) -> Choice:
        """The model that was asked for, on all the rows."""
        first, *others = self.training.families
        self.fitter.effort.allow(self._sample)
        choice = self._recast(pilot, first, "both")
        if choice.fit.point.strayed > HOPELESS:
            raise SdeidError(
                "The model carries the data far out of their range within one step. Check the "
                "formulas, give their constants' rough values in model.start, or use model=auto. "
                "Name any column that was imposed, not measured, in columns.inputs."
            )
        if choice.fit.tracks is not self.fitter.tracks:
            self.fitter.effort.allow(self.fitter.tracks, 1 / 3)
            choice = choice.moved(self.fitter.tracks)
        selector = Selector(self.selector.trials)
        return selector.select(choice, lambda c: [*self._forms(c, others), *self._individuals(c)])

    def _individuals(self, choice: Choice) -> Iterator[Candidate[Choice]]:
        if hidden.is_precarious(choice.fit):
            return
        for name, promise, model, _ in self.variation.changes(choice.fit):
            fitted = functools.partial(choice.restarted, model)
            yield Candidate(name, promise - choice.fit.unresolved, fitted)

    def _keeping_individuals(self, choice: Choice, trial: Choice) -> Choice:
        """A trial that began anew looks for the individuals that its rival has."""
        model = trial.fit.model
        lost = choice.fit.model.individuals and not (model.individuals or model.mixing_parts)
        return Selector().select(trial, self._individuals) if lost else trial

    def _affordable(self, choice: Choice) -> Iterator[Candidate[Choice]]:
        if _affords(fit := choice.fit, choice.specification):
            # In such a fit, a small gain says more about its other faults than about the part.
            least = WORTHWHILE * fit.point.count if hidden.is_precarious(fit) else 0
            yield from (part for part in self._parts(choice) if part.promise > least)

    def _parts(self, choice: Choice) -> Iterator[Candidate[Choice]]:
        fit = choice.fit
        yield from self._forms(choice, self._flexible)
        if not fit.model.sde.noise_functions:
            return
        yield from self._individuals(choice)
        if choice.explodes:
            lower = functools.partial(choice.restarted, of_lower_degree(fit.model))
            yield Candidate("lower degree", EXPLOSION - fit.unresolved, lower)

        for propose in self.proposers:
            yield from self._candidates(choice, propose)
        for name, promise, observation in with_fewer_errors(fit):
            simpler = replace(fit.model, observation=observation)
            yield Candidate(
                name, promise - fit.unresolved, functools.partial(choice.restarted, simpler)
            )

    def _candidates(self, choice: Choice, propose: Proposer) -> Iterator[Candidate[Choice]]:
        for proposal in propose(choice.fit, choice.specification):
            if not _affords(choice.fit, proposal.specification):
                continue
            yield Candidate(
                proposal.name,
                proposal.promise - choice.fit.unresolved,
                functools.partial(self._proposed, choice, proposal, True),
            )

    def _proposed(self, choice: Choice, proposal: Proposal, may_lose: bool = False) -> Choice:
        """The fit with a proposal's parts, and with whatever those uncover."""
        new, old = proposal.specification, choice.fit.model.sde
        symbolic = all(f.symbolic for f in old.functions())
        if symbolic and old.offsets is None and hidden.extends(new, choice.specification):
            return self._keeping_individuals(choice, choice.extended(new))
        trial = self._with_parts(choice, proposal, choice.criterion if may_lose else math.inf)
        trial = self._keeping_individuals(choice, trial)
        if then := proposal.then:
            return Selector().select(trial, lambda choice: self._candidates(choice, then))
        if symbolic:
            return trial
        trial = Selector().select(trial, lambda choice: self._forms(choice, self._flexible))
        # A smooth function is the same in all regimes, so it may have left none.
        lost_chain = new.latent.chain and not trial.fit.model.sde.latent.chain
        return choice if may_lose and lost_chain else trial

    def _with_parts(self, choice: Choice, proposal: Proposal, rival: float) -> Choice:
        """A new pilot fit takes over the hidden chain only once it has its terms."""
        new, model = proposal.specification, choice.fit.model
        if _needs_pilot(choice, new):
            unchained = replace(new, latent=Latent(jumps=new.latent.jumps))
            pilot = self._pilot(unchained, choice.fit.tracks)
            latent = replace(pilot.specification.latent, chain=new.latent.chain)
            choice, new = pilot, replace(pilot.specification, latent=latent)
            if not latent.chain:
                return replace(pilot, given=new)
            model = replace(pilot.fit.model, sde=with_chain_of(model.sde, pilot.fit.model.sde))
        model = proposal.start(model) if proposal.start else model
        sde = replace(model.sde, latent=new.latent)
        model = replace(model, sde=sde, observation=new.observation)
        if model.mixing_parts:  # individuals and mixtures are rivals: no model has both
            model = replace(model, individuals=None)
        return replace(choice, given=new).restarted(model, rival)

    @property
    def _flexible(self) -> Any:
        if self.unrecorded.fewest:  # a free function could not fix a hidden state's units
            return []
        return self.training.families[1:] if self._pilot_will_do else [Smooth()]

    def _forms(self, choice: Choice, flexible: Any) -> Iterator[Candidate[Choice]]:
        """The flexible family, for a drift or a G that no short formula seems to fit."""
        fit, sde = choice.fit, choice.fit.model.pruned().sde
        if not flexible or fit.point.strayed > HOPELESS or not hidden.admits_smooth_forms(fit):
            return
        parts: tuple[Part, ...] = ("drift", "noise")
        for part, test in zip(parts, fit.residuals.lack_of_fit(), strict=True):
            terms = [f for f in sde.functions(part) if isinstance(f, Terms)]
            promise = test.gain if test.chance < PART_LEVEL else 0.0
            if not fit.converged or any(_is_series(f, sde.structure, part) for f in terms):
                promise += 1
            if part == "drift" and choice.explodes:
                promise += EXPLOSION
            if not terms:
                continue
            name, changed = "smooth drift" if part == "drift" else "smooth G", part
            if sde.structure.hamiltonian:
                name, changed = "smooth Hamiltonians", "both"
            yield Candidate(
                name, promise, functools.partial(self._recast, choice, flexible[0], changed)
            )

    def _recast(self, choice: Choice, family: Any, part: Part) -> Choice:
        fit, given = choice.fit, self.given.structure
        structure = fit.model.sde.structure
        if part == "both":
            structure = structure.with_form_of(given)
        # A smooth G is fitted through its logarithm, unless some state has no noise to speak of.
        pilot = fit.model.sde.kramers_moyal(fit.support)[fit.model.sde.reported_rows]
        noisy = bool(pilot[len(structure.unknown) :].any(1).all() and fit.innovations.noisy().all())
        logarithmic = noisy and part == "noise" and isinstance(family, Smooth)
        local = cells(fit.innovations, structure)

        def recast(sde: FittedSDE) -> FittedSDE:
            start = WarmStart(sde, local, structure, self.training.domain, self._generator)
            return start.by(family, part, logarithmic)

        old = fit.model.sde
        if old.offsets is not None and isinstance(family, Sparse | Formulas):
            sde = replace(joined([recast(regime) for regime in old.regimes]), latent=old.latent)
        else:  # only terms and constants differ between regimes
            sde = recast(old.regimes[0]).with_latent_of(old)
        if sde.offsets is not None and not sde.offsets.any():
            sde = replace(sde, latent=Latent(jumps=sde.jumps), offsets=None)
        individuals = self.variation.for_form(sde, fit)
        return choice.restarted(replace(fit.model, sde=sde, individuals=individuals))


def _needs_pilot(choice: Choice, new: Specification) -> bool:
    """A part of the observation or of the latent model can start from the terms in hand, unless
    those stood in for it, as they do for exits and outliers."""
    model, given = choice.fit.model, choice.given
    before, after = model.observation, new.observation
    return (
        not all(function.symbolic for function in model.sde.functions())
        or replace(new, observation=given.observation, latent=given.latent) != given
        or after.get(FieldOfView) != before.get(FieldOfView)
        or bool(after.get(Outliers) and not before.get(Outliers))
    )


def _affords(fit: Fit, parts: Specification) -> bool:
    cost = pass_cost(fit.likelihood, fit.point, parts.latent, parts.observation)
    return fit.fitter.effort.affords(cost)


def _is_series(terms: Terms, structure: Structure, part: Part) -> bool:
    """Whether the terms look like the start of an expansion."""
    count = len(terms.library)
    many = count > max(8, 2 * len(terms.variables) + 2) * (1 + len(structure.forcing))
    # An energy is one degree above the field that it gives.
    is_energy = structure.hamiltonian or (structure.gradient and part == "drift")
    return many or (count > 2 and max(degrees(terms, structure)) >= (5 if is_energy else 4))
