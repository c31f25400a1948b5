"""States that were not recorded, as candidates: velocities, and states with equations of their own.

Any smooth change of a hidden state's coordinate fits the same. To remove that freedom, h is added
as it is to the drift of the state that it drives, that drift has no constant, and the noise of h is
constant and independent of the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.learners.transition import candidates, cycles
from sdeid.learners.transition.candidates import Proposal, Specification
from sdeid.learners.transition.fit import LOOSE, Fit
from sdeid.learners.transition.memory import History, Memory, Start
from sdeid.learners.transition.objective import HEAVY_TAILS, SLACK
from sdeid.learners.transition.penalty import PART
from sdeid.models.build import assemble, bounding_box
from sdeid.models.fitted import FittedSDE
from sdeid.models.sparse import Sparse, degrees
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.matrices import triangle_places
from sdeid.sde.structure import Structure
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.marginals import Marginals
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import MeasurementNoise

MOST_STATES = 6  # recorded and hidden, up to which more are looked for
MOST_DRIVERS = 2  # of one state
REACH = 3.5  # deviations of a hidden state, that its box spans to each side
FEWEST_ROWS = 50
FLEETING = math.exp(-2.5)  # the persistence over a step below which a rate cannot be found
INERTIAL = 0.5  # the pole up to which memory may well be inertia, seen through measurement noise
CLEARLY = 3.0  # the ratio of two promises beyond which the cheaper candidate need not go first
MOST_ROUNDS = 3
DEGREE = 3  # of the terms that hold a hidden state


@dataclass(frozen=True)
class Unrecorded:
    """Proposes the states that the options leave open."""

    inertia: bool
    fewest: int  # hidden states beside the velocities
    most: int
    with_noise: bool  # whether measurement noise is open too
    with_trend: bool = False  # and a trend

    def __call__(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        """Both kinds explain the same memory. Inertia and measurement noise do so with fewer
        parameters, so they go first where they could be the cause."""
        yield from self._fewer(fit, now)
        simpler = list(candidates.inertia(fit, now, self.with_noise)) if self.inertia else []
        cost, dimension = PART + math.log(fit.point.count), fit.model.sde.structure.dimension
        room = min(self.most - len(now.hidden), MOST_STATES - dimension)
        if dimension > len(fit.tracks.states):
            cost += SLACK * fit.point.count  # the filter's own approximations leave some memory
            room = 0 if _is_rough(fit) else room
        shown = [pair for pair in (memories(fit) if room > 0 else []) if pair[1].gain > cost]
        found = {
            state: memory
            for state, memory in shown[:room]
            if memory.persistence > FLEETING and now.hidden.count(state) < MOST_DRIVERS
        }
        promise = (1 - LOOSE) * sum(memory.gain - cost for memory in found.values())
        # A slow hidden state can imitate a trend, which has fewer parameters and so goes first.
        for trend in cycles.trend(fit, now) if found and self.with_trend else ():
            promise = min(promise, trend.promise / 2) if trend.promise > 0 else promise
        if self.with_noise and shown:
            yield from self._behind_noise(fit, now, [memory for _, memory in shown], promise, cost)
        noisy = now.observation.get(MeasurementNoise)
        for proposal in simpler:
            poles = [found[x].pole for x in proposal.specification.inertial if x in found]
            least = promise + 1 if poles and (noisy or max(poles) < INERTIAL) else 0
            yield proposal._replace(promise=max(proposal.promise, least))
        if found:
            name = "a further hidden state" if now.hidden else "a hidden state"
            yield Proposal(f"{name} in {', '.join(found)}", promise, _with(now, tuple(found)))

    def required(self, fit: Fit, now: Specification) -> Proposal | None:
        """With one more hidden state, if more were asked for than the data have called for."""
        if len(now.hidden) >= self.fewest:
            return None
        strongest = next((state for state, _ in memories(fit)), now.structure.states[0])
        return Proposal("a hidden state", math.inf, _with(now, (strongest,)))

    def _behind_noise(
        self, fit: Fit, now: Specification, shown: list[Memory], rival: float, cost: float
    ) -> Iterator[Proposal]:
        """Measurement noise masks a slower memory, or passes for one. So it is fitted first, and
        judged together with any state that then shows."""
        noises = candidates.measurement_noise(fit, now)
        if not (noise := max(noises, key=lambda proposal: proposal.promise, default=None)):
            return
        masked = sum(max(0.0, memory.behind() - cost) for memory in shown)
        if masked > cost or noise.promise < rival < CLEARLY * noise.promise:
            promise = masked + sum(memory.gain for memory in shown)
            yield noise._replace(
                name=f"{noise.name}, and what it masks", promise=promise, then=self
            )

    def _fewer(self, fit: Fit, now: Specification) -> Iterator[Proposal]:
        """Without a hidden state that nothing moves; or with a velocity in place of one, if the
        state that it drives has no noise of its own."""
        sde = fit.model.pruned().sde
        structure, count = sde.structure, len(sde.structure.unknown)
        if len(now.hidden) <= self.fewest:
            return
        names = [structure.states[j] for j in structure.unknown]
        variances = sde.kramers_moyal(fit.support)[sde.reported_rows[count:]]
        noisy = dict(zip(names, variances.any(1).tolist(), strict=True))
        for k, (name, driven) in enumerate(structure.hidden.items()):
            rest = replace(now, hidden=now.hidden[:k] + now.hidden[k + 1 :])
            drift = sde.drift_functions[names.index(name)]
            assert isinstance(drift, Terms)
            if not noisy[name] and set(formulas.NAME.findall(" ".join(drift.library))) <= {name}:
                yield Proposal(f"no {name}", PART, rest)
            elif self.inertia and not noisy[driven] and driven in now.structure.states:
                inertial = tuple(x for x in now.structure.states if x in (driven, *now.inertial))
                if not rest.hidden:
                    yield Proposal(f"a velocity for {name}", PART, replace(rest, inertial=inertial))


def _with(now: Specification, driven: tuple[str, ...]) -> Specification:
    return replace(now, hidden=now.hidden + driven, observation=candidates.sharp(now.observation))


def memories(fit: Fit) -> list[tuple[str, Memory]]:
    """Of each noisy state that is not hidden itself, from the strongest."""
    structure, innovations = fit.model.sde.structure, fit.innovations
    if (innovations.counted[1:] & innovations.counted[:-1]).sum() < FEWEST_ROWS:
        return []
    found = [
        (structure.states[j], History.of(fit, place, terms).strongest())
        for place, (j, terms) in enumerate(zip(structure.unknown, _libraries(fit), strict=True))
        if structure.states[j] not in structure.hidden and innovations.variances[place].any()
    ]
    return sorted(found, key=lambda pair: -pair[1].gain)


def admits_smooth_forms(fit: Fit) -> bool:
    """A free function could not fix a hidden state's units. Nor does it settle over velocities in a
    rough model, where each of its passes is many times dearer."""
    return not (fit.model.sde.structure.hidden or is_precarious(fit))


def is_precarious(fit: Fit) -> bool:
    """Whether it is rough and has unrecorded states. A few rows then rule each track's score."""
    return fit.model.sde.structure.dimension > len(fit.tracks.states) and _is_rough(fit)


def _is_rough(fit: Fit) -> bool:
    """Whether its innovations are far from those of a diffusion, so that tests on them mislead."""
    return (
        not fit.converged
        or float(fit.point.dispersions[1]) > HEAVY_TAILS
        or bool(fit.model.mixing_parts)
    )


def extends(new: Specification, old: Specification) -> bool:
    """Whether it adds hidden states, and keeps the others."""
    same = replace(new, observation=old.observation, hidden=new.hidden[: len(old.hidden)]) == old
    return same and new.hidden != old.hidden


def extended(fit: Fit, new: Specification) -> Fit:
    """A fit of terms with the hidden states that it lacks, roughly solved."""
    found, sde = dict(memories(fit)), fit.model.sde
    for state in new.hidden[len(sde.structure.hidden) :]:
        if state not in found:
            raise SdeidError(
                "The tracks are too short, or too free of noise, to show a hidden state. "
                "Record longer ones, or set hidden=0."
            )
        sde = _with_state(sde, state, found[state].start())
    model, count = StateSpaceModel(sde, new.observation), fit.point.count
    trial = fit.fitter.start(model, fit.tracks, Discretisation(rotation=1.0), fit.point.variances)
    trial.passes.record = min(trial.passes.record, fit.point.loss)
    for _ in range(MOST_ROUNDS):
        trial = trial.solved(max(1, count / 5000))
        if not trial.point.loss < fit.point.loss + count * SLACK:
            return replace(trial, stalled=True)
        # The hidden states' box, their first guess and the windows follow the model.
        trial = trial.restarted(_reboxed(trial))
        if trial.remaining < max(1, count / 1000):
            break
    return trial


def _reboxed(fit: Fit) -> StateSpaceModel:
    """With a box that spans the hidden states' marginal law, and the filter's estimates of them."""
    model, marginals = fit.model, Marginals.of(fit.tracks, fit.model)
    d = model.sde.structure.dimension
    hidden, box = slice(d - len(model.sde.structure.hidden), d), model.sde.box.clone()
    reach = REACH * marginals.covariance.diagonal().sqrt()[:, None]
    ends = [marginals.mean[:, None] + reach, marginals.mean[:, None] - reach]
    seen = bounding_box(torch.cat([*ends, fit.point.probes.points[:d]], dim=1))
    box[:, hidden] = seen[:, hidden].cpu()
    return replace(model, sde=replace(model.sde, box=box))


def _libraries(fit: Fit) -> tuple[Terms, ...]:
    """The drift's terms, or those that it would have been chosen from."""
    sde = fit.model.sde
    own = tuple(f for f in sde.drift_functions if isinstance(f, Terms))
    return own or Sparse().drift(sde.structure, sde.box.to(fit.support))


def _with_state(sde: FittedSDE, driven: str, start: Start) -> FittedSDE:
    old, structure = sde.structure, sde.structure.with_hidden(driven)
    functions = [f for f in sde.functions() if isinstance(f, Terms)]
    like, d, name = functions[0].theta, old.dimension, structure.states[-1]
    box = sde.box.to(like)
    box = torch.cat([box[:, :d], like.new_tensor(start.span)[:, None], box[:, d:]], dim=1)

    def terms(library: list[str], values: dict[str, float], fixed: tuple[str, ...] = ()) -> Terms:
        names = tuple(dict.fromkeys([*library, *values]))
        theta = like.new_tensor([values.get(term, 0.0) for term in names])
        numbers = like.new_ones(1), theta, like.new_zeros(0)
        return Terms(d + 1, box, *numbers, structure.variables, names, fixed)

    def values(function: Terms) -> dict[str, float]:
        return dict(zip(function.library, function.theta.tolist(), strict=True))

    drift, noise = functions[: len(old.unknown)], functions[len(old.unknown) :]
    place = old.unknown.index(old.states.index(driven))
    highest = max(degrees(drift[place], old), default=0)  # which model.degree may have set
    mixed = _mixed_terms(structure, box, name) if highest > 1 else []
    # Hidden states do not act on each other, as any mixture of them would then fit the same.
    plain = [
        term
        for term, degree in zip(drift[place].library, degrees(drift[place], old), strict=True)
        if 0 < degree <= DEGREE and not set(formulas.NAME.findall(term)) & set(old.hidden)
    ]
    functions = [
        terms(list(f.library), values(f), f.fixed)
        if old.states[j] in old.hidden
        else terms([*f.library, name, *mixed], values(f), f.fixed)
        for j, f in zip(old.unknown, drift, strict=True)
    ]
    own = drift[place]
    first = {term: value for term, value in start.drift.items() if term not in own.fixed}
    varying = [term for term in own.library if term != "1"]
    functions[place] = terms([*varying, *mixed], first, (*own.fixed, name))
    feedback = {term: value for term, value in start.feedback.items() if term in ("1", *plain)}
    functions.append(terms([name, "1", *plain, *mixed], feedback | {name: -start.rate}))
    for earlier in own.fixed:  # only the sum of the two has an origin, and the new one carries it
        k = old.unknown.index(old.states.index(earlier))
        functions[k] = _frozen_constant(functions[k])

    entries = [terms(list(f.library), values(f)) for f in noise]
    for k, pair in enumerate(triangle_places(len(drift))):
        factor = start.share ** (pair.count(place) / 2)
        entries[k] = replace(entries[k], theta=factor * entries[k].theta)
        if start.dominant and place in pair:
            entries[k] = terms(
                list(entries[k].library), {"1": start.variance * (pair[0] == pair[1])}
            )
    entries += [*[terms([], {})] * len(old.unknown), terms(["1"], {"1": start.hidden_variance})]
    return replace(assemble(structure, box, tuple(functions), tuple(entries)), latent=sde.latent)


def _frozen_constant(drift: Terms) -> Terms:
    """With its constant no longer among the parameters."""
    constant = dict(zip(drift.library, drift.theta.tolist(), strict=True)).get("1")
    others = drift.among(drift.theta.new_tensor([term != "1" for term in drift.library]).bool())
    return replace(others, fixed=(*drift.fixed, f"{constant:.3g}")) if constant else others


def _mixed_terms(structure: Structure, box: Tensor, name: str) -> list[str]:
    """The nonlinear terms that hold a hidden state. Among many states it enters only linearly."""
    if structure.dimension > candidates.FEW_STATES:
        return []
    timeless = replace(structure, forcing=(), trend=False)
    terms = Sparse(degree=DEGREE).drift(timeless, box)[0]
    others = set(structure.hidden) - {name}
    return [
        term
        for term, degree in zip(terms.library, degrees(terms, timeless), strict=True)
        if degree > 1 and name in (words := set(formulas.NAME.findall(term))) and not others & words
    ]
