"""Individuals propose themselves by a score test, unless `vary` names them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdeid.chance import critical_gain
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, unknown
from sdeid.learners.transition.fit import Fit
from sdeid.learners.transition.mixtures import Mixtures
from sdeid.learners.transition.penalty import (
    PART,
    PART_LEVEL,
    individuals_penalty,
    linear_term,
    parameter_penalties,
)
from sdeid.learners.transition.regimes import without_chain
from sdeid.learners.transition.scatter import Scatter, changes_sign, scatters
from sdeid.models.effects import Effect
from sdeid.models.fitted import FittedSDE, Part
from sdeid.models.formula import Formula, Formulas
from sdeid.models.printing import labelled
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.sde.latent import Latent
from sdeid.sde.structure import Structure
from sdeid.statespace.individuals import Individuals
from sdeid.statespace.marginal_likelihood import MarginalEvaluation
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.outliers import Outliers

FEWEST_TRACKS = 2
MOST_EFFECTS = 6  # that are looked for; each adds two passes to an evaluation
TRIED = {False: 2, True: 1}  # effects in a round: on the drift, and on G
WIDEST = 1.0  # a logarithm's spread, beyond which it may only be imitating values across zero


class Change(NamedTuple):
    name: str
    promise: float
    model: StateSpaceModel
    in_noise: bool = False


@dataclass(frozen=True)
class Variation:
    """What `vary` says: the constants that differ between tracks, and whether to look for any."""

    stated: tuple[str, ...] = ()
    is_open: bool = True

    @classmethod
    def of(
        cls, vary: Any, family: Any, structure: Structure, tracks: Tracks, mixtures: Mixtures
    ) -> Variation:
        possible = tracks.ids is not None and len(tracks.names) >= FEWEST_TRACKS
        possible = possible and structure.noises > 0
        if vary in (None, "auto", True):
            return cls(is_open=possible and not mixtures.demands())
        if not vary:
            return cls(is_open=False)
        if not isinstance(family, Formulas):
            raise SdeidError(
                "vary names constants of your own formulas, as in model.drift='-k*x' vary=[k]. "
                "Give the formula, or leave vary out, and what varies is looked for."
            )
        if not possible:
            raise SdeidError(
                "vary needs a recording of at least two noisy tracks. "
                "Name the column that tells them apart in columns.track, or leave vary out."
            )
        if mixtures.demands():
            raise SdeidError(
                "vary cannot be combined with regimes, volatility, jumps or outliers. Drop one."
            )
        names = vary if isinstance(vary, list | tuple) else [vary]
        for name in names:
            if name not in (constants := family.constants(structure)):
                raise unknown("constant in vary", name, constants)
        return cls(tuple(dict.fromkeys(names)))

    def for_form(self, sde: FittedSDE, fit: Fit) -> Individuals | None:
        """For a new form of the fit's SDE: the effects that it has a place for, and the stated."""
        found, tracks = fit.model.individuals, fit.fitter.tracks
        individuals = found.suited_to(sde) if found else None
        present = individuals.effects if individuals else ()
        effects = [Effect(term=name) for name in self.stated]
        effects = [e for e in effects if e.suits(sde) and not {e, e.as_signed(sde)} & {*present}]
        for scatter in scatters(fit, StateSpaceModel(sde).pruned().sde, effects) if effects else ():
            individuals = _with_effect(individuals, scatter, tracks)
            # From one place for all, far tracks would show no pull to it.
            if (j := scatter.effect.position(sde)) is not None and j < len(tracks.states):
                places = tracks.means()[j].nan_to_num(typical := scatter.effect.typical(sde))
                individuals = individuals.starting_at(tracks, places - typical)
        return individuals

    def changes(self, fit: Fit) -> Iterator[Change]:
        if not self.is_open:
            return
        additions = self._rivals(fit) if fit.model.mixing_parts else self._additions(fit)
        ranked = sorted(additions, key=lambda change: -change.promise)
        for in_noise, most in TRIED.items():
            alike = [change for change in ranked if change.in_noise == in_noise]
            for name in [*dict.fromkeys(change.name for change in alike)][:most]:
                yield next(change for change in alike if change.name == name)
        if isinstance(fit.point, MarginalEvaluation):
            yield from self._revisions(fit.model, fit.point)

    def _rivals(self, fit: Fit) -> Iterator[Change]:
        """A spread in place of a mixture. Enough populations, or slow regimes, imitate any.

        The score test understates a wide spread, so every one that it shows is fitted.
        """
        if not fit.model.sde.latent.chain:
            return
        model = without_chain(fit.model)
        sde, observation = replace(model.sde, latent=Latent()), model.observation.without(Outliers)
        plain = fit.restarted(replace(model, sde=sde, observation=observation))
        for change in self._additions(plain):
            yield change._replace(promise=1 + change.promise / fit.point.count)

    def _is_free(self, effect: Effect) -> bool:
        """With `vary`, the formulas' other constants are the same in all tracks."""
        return bool(effect.equation or not self.stated)

    def _additions(self, fit: Fit) -> Iterator[Change]:
        present = fit.model.individuals.effects if fit.model.individuals else ()
        for part, model, cost in _starts(fit) if len(present) < MOST_EFFECTS else ():
            sde = model.pruned().sde
            offered = [*filter(self._is_free, _offered(sde, present))]
            effects = [e for e in offered if part == "both" or e.part == part]
            least = critical_gain(PART_LEVEL / max(1, len(offered)))
            for scatter in scatters(fit, sde, effects) if effects else ():
                if scatter.gain - cost > least:
                    # A spread of G fattens the pooled residuals' tails, which shrinks every gain.
                    promise = (scatter.gain - cost) * float(fit.point.dispersions.max()) - PART
                    name = f"spread of {scatter.effect.name(sde)}"
                    individuals = _with_effect(model.individuals, scatter, fit.fitter.tracks)
                    changed = replace(model, individuals=individuals)
                    yield Change(name, promise, changed, scatter.effect.part == "noise")

    def _revisions(self, model: StateSpaceModel, point: MarginalEvaluation) -> Iterator[Change]:
        """Each effect left out, or made signed."""
        sde, individuals, mixed = model.sde, model.individuals, point.mixed
        assert individuals
        sites = mixed.sites
        curvatures = sites.curvatures.diagonal(dim1=1, dim2=2) / sites.powers.square()
        refuted = changes_sign(-(sites.gradients / sites.powers).T, curvatures.T, curvatures.T)
        refuted |= mixed.covariance.diagonal() > WIDEST**2
        for k, effect in enumerate(individuals.effects):
            rest = individuals.among([other for other in individuals.effects if other != effect])
            if self._is_free(effect):
                saved = individuals_penalty(individuals) - individuals_penalty(rest)
                promise = saved - float((mixed.without(k).losses - mixed.losses).sum())
                name = f"no spread of {effect.name(sde)}"
                yield Change(name, promise, replace(model, individuals=rest or None))
            if refuted[k] and not effect.signed and (signed := effect.as_signed(sde)):
                changed = rest.with_effect(signed, abs(effect.typical(sde)))
                name = f"either sign of {effect.name(sde)}"
                yield Change(name, 1.0, replace(model, individuals=changed))


def _starts(fit: Fit) -> Iterator[tuple[Part, StateSpaceModel, float]]:
    """The models in which a spread is looked for, each with its rise in the criterion.

    False terms hide a spread: the beads that stray furthest are those in the weakest traps, which
    a cubic term imitates. So the test is made without the higher terms too.
    """
    model, chosen = fit.point.model, fit.point.model.chosen()
    yield "both", fit.model, 0.0
    if model.individuals or model.sde.structure.hamiltonian:
        return
    penalties, seen = parameter_penalties(model, fit.point), [chosen]
    for part, subset in _plainer(model):
        if not any(map(subset.equal, seen)):
            step = fit.step_to(subset)
            cost = fit.remaining - fit.gain_from(step) - float(penalties[chosen & ~subset].sum())
            yield part, fit.prior.model.with_theta((model.theta() + step) * subset), max(0.0, cost)
        seen.append(subset)


def _plainer(model: StateSpaceModel) -> Iterator[tuple[Part, Tensor]]:
    """The chosen parameters with a drift that is linear, or each state's own multiple, or constant;
    and with a constant G."""
    structure, chosen = model.sde.structure, model.chosen()
    linear, own, level, even = (chosen.clone() for _ in range(4))
    for k, (function, span) in enumerate(model.spans()):
        if not (isinstance(function, Terms) and chosen[span].any()):
            continue
        degree = function.theta.new_tensor(degrees(function, structure))
        if function in model.sde.noise_functions:
            even[span] = degree == 0
            continue
        linear[span] &= degree <= 1 + structure.gradient
        if not structure.gradient:
            place = linear_term(function, structure.states[structure.unknown[k]])
            own[span], level[span] = torch.arange(len(degree)) == (place or 0), degree == 0
    yield from (("drift", linear), ("drift", own), ("drift", level), ("noise", even))


def _offered(sde: FittedSDE, present: tuple[Effect, ...]) -> list[Effect]:
    """The formulas' constants; factors on the drift, on G and on their entries; their terms; and a
    constant in each drift. Of those that act alike, the first."""
    effects, pairs = [Effect("f"), Effect("U"), Effect("G")], list(labelled(sde))
    is_diagonal = all(
        row in sde.reported_rows or not function.theta.any()
        for row, function in enumerate(sde.functions())
        if function in sde.noise_functions
    )
    for function, (label, *_) in pairs:
        if isinstance(function, Formula):
            effects += [Effect(term=name) for name in function.constants]
        elif label.startswith("f") or (is_diagonal and label.startswith("G")):
            effects.append(Effect(label))
        if isinstance(function, Terms) and function in sde.drift_functions:
            effects += [Effect(label, term) for term in function.pruned().library if term != "1"]
    levels = [Effect(label, "1", True) for _, (label, *_) in pairs if label.startswith("f")]
    chosen = sde.theta() != 0
    seen = {tuple((effect.places(sde) & chosen).tolist()) for effect in (*present, *levels)}
    seen.add((False,) * len(chosen))
    offered = [level for level in levels if level.suits(sde) and level not in present]
    for effect in effects:
        if effect.suits(sde) and (key := tuple((effect.places(sde) & chosen).tolist())) not in seen:
            seen.add(key)
            offered.append(effect)
    return offered


def _with_effect(individuals: Individuals | None, scatter: Scatter, tracks: Tracks) -> Individuals:
    unit = scatter.unit if 0 < scatter.unit < math.inf else 1.0
    return (individuals or Individuals.alike(tracks)).with_effect(scatter.effect, unit)
