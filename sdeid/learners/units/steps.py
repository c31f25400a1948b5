"""A recording as steps from row to row, and what a model leaves of each."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.transition.penalty import PART_LEVEL
from sdeid.models.network import NetworkModel
from sdeid.models.particles import ParticleModel
from sdeid.resources import CACHED_VALUES, chunks, require_memory
from sdeid.sde.simulation import wiener
from sdeid.sde.structure import Structure

BRIDGED = 4  # rows, up to which a straight line stands in for a unit that others feel
PROBE = 0.02  # of the usual step: the time over which the generator is taken by differences
LONGEST_PACE = 1.2  # λh, beyond which the trapezoidal rule is left uncorrected
ESCAPE = 4  # deviations of a step: from so far inside a field of view, next to none leaves it
BLOCK = 20  # steps, over which residuals are summed for their long-run variance


@dataclass(frozen=True)
class View:
    """A field of view that particles leave. Near its edge only the steps that stay inside are
    seen, which looks like a field, and particles that are not seen push those that are."""

    depths: Tensor  # of each step's beginning, from the nearest open edge
    escape: float  # the depth from which a step can leave

    @classmethod
    def of(cls, steps: Steps, structure: Structure) -> View | None:
        """An edge is open if more tracks end within a step of it than its share of the rows
        explains. Edges are sought along the axes and the diagonals, to suit a round view too."""
        assert steps.frames is not None
        moved = steps.measured.all(0) & (steps.lengths > 0)
        # The last frame ends every track, wherever it is.
        seen = (pad(moved, (0, 1)) | pad(moved, (1, 0))) & torch.isin(
            steps.frames + 1, steps.frames
        )
        ends = seen & ~pad(moved, (0, 1))
        choices = [(0,) if x in structure.angles else (-1, 0, 1) for x in structure.states]
        directions, edges = [own for own in itertools.product(*choices) if any(own)], []
        for own in directions if ends.any() else ():
            along = steps.points.new_tensor(own) @ steps.points[: len(own)] / math.hypot(*own)
            depths, stride = along.max() - along, along.diff()[moved].square().mean().sqrt()
            near = seen & (depths < stride)
            count, expected = (ends & near).sum().double(), near.sum() * ends.sum() / seen.sum()
            if count and torch.special.gammainc(count, expected) < PART_LEVEL / len(directions):
                edges.append((depths[:-1], ESCAPE * float(stride)))
        if not edges:
            return None
        return cls(torch.stack([own for own, _ in edges]).amin(0), max(own for _, own in edges))


@dataclass(frozen=True)
class Steps:
    """Step k leads from row k to row k + 1. One that joins two tracks has no length."""

    points: Tensor  # (variables, rows), with missing values on straight lines
    lengths: Tensor
    measured: Tensor  # (states, steps): at both ends
    known: Tensor  # (variables, steps): measured at both ends, or bridged over a few rows
    tracks: Tracks
    frames: Tensor | None = None  # of particles: the rows of one frame feel each other
    view: View | None = None  # of particles whose tracks end at the edge of the data's range

    @classmethod
    def of(cls, tracks: Tracks, structure: Structure) -> Steps:
        copies = 150 if structure.interacting else 30  # of the states, that a fit holds at most
        size = 8 * copies * tracks.states.numel()
        require_memory(size, tracks.states.device, "The fit", "Give fewer rows.")
        if not structure.interacting:
            return cls._bridged(tracks)
        steps = cls._of_particles(tracks)
        return replace(steps, view=View.of(steps, structure))

    @classmethod
    def _bridged(cls, tracks: Tracks) -> Steps:
        states, present = tracks.states, tracks.states.isfinite()
        known = present
        if not present.all():
            rows, owners = (
                torch.arange(len(tracks.times), device=states.device),
                tracks.first.cumsum(0),
            )
            before = rows.where(present, -1).cummax(1).values
            after = rows.where(present, len(rows)).flip(1).cummin(1).values.flip(1)
            before, after = before.where(before >= 0, after), after.where(after < len(rows), before)
            known = (after - before <= BRIDGED + 1) & (before <= rows) & (rows <= after)
            known &= owners[before] == owners[after]
            early, late = tracks.times[before], tracks.times[after]
            shares = ((tracks.times - early) / (late - early)).nan_to_num(0).clamp(0, 1)
            states = states.gather(1, before).lerp(states.gather(1, after), shares)
        known = torch.cat([known, tracks.inputs.isfinite()])
        lengths = tracks.times.diff().masked_fill(tracks.first[1:], 0)
        present, known = (flags[:, 1:] & flags[:, :-1] for flags in (present, known))
        return cls(torch.cat([states, tracks.inputs]), lengths, present, known, tracks)

    @classmethod
    def _of_particles(cls, tracks: Tracks) -> Steps:
        """A particle that misses a few frames is still felt. Each group is a crowd of its own."""
        ticks = (tracks.times / tracks.usual_step).round(decimals=3).unique(return_inverse=True)[1]
        clock = tracks.times.new_zeros(int(ticks.max()) + 1).scatter_(0, ticks, tracks.times)
        gaps = pad(ticks.diff().masked_fill(tracks.first[1:], 1), (0, 1), value=1)
        if (gaps == 0).any():
            raise SdeidError("A particle has two rows at one time. Check columns.track.")
        if 2 * len(clock) > len(ticks) + 1 or (gaps > 1).double().mean() > 0.5:
            raise SdeidError(
                "interacting=true needs several tracks that are seen at the same times. Check "
                "columns.track and the times, or leave it out."
            )
        rows = torch.repeat_interleave(gaps.where(gaps <= BRIDGED + 1, 1))
        later = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        frames, states = (
            ticks[rows] + later,
            tracks.states[:, rows].masked_fill(later > 0, math.nan),
        )
        first, inputs = tracks.first[rows] & (later == 0), tracks.inputs[:, rows]
        steps = cls._bridged(Tracks(clock[frames], states, inputs, first))
        lengths = steps.lengths.where(frames.diff() == 1, 0)
        if tracks.groups:
            crowds = [[*tracks.groups.values()].index(tracks.groups[name]) for name in tracks.names]
            frames += len(clock) * frames.new_tensor(crowds)[tracks.owners[rows]]
        known = steps.known.all(0)
        placed = pad(known, (0, 1)) | pad(known, (1, 0)) | states.isfinite().all(0)
        frames = frames.where(placed, -1 - torch.arange(len(rows), device=rows.device))
        return replace(steps, lengths=lengths, known=known.expand_as(steps.known), frames=frames)

    @functools.cached_property
    def changes(self) -> Tensor:
        return self.points[: len(self.measured)].diff()

    def ends(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A function of the points, at the beginning and at the end of each step."""
        values = function(self.points)
        return values[..., :-1], (values if self._held is None else function(self._held))[..., 1:]

    def usable(self, state: int, variables: Sequence[int], longest: float) -> Tensor:
        """The steps at which a state's equation in those variables can be checked."""
        usable = self.measured[state] & (self.lengths > 0) & (self.lengths <= longest)
        return usable & self.known[list(variables)].all(0)

    @functools.cached_property
    def _held(self) -> Tensor | None:
        """The points with the inputs of the step before, if those differ."""
        states, inputs = self.points.tensor_split([len(self.measured)])
        return torch.cat([states, inputs.roll(1, 1)]) if self.tracks.inputs_vary else None


@dataclass(frozen=True)
class Residuals:
    """r = Δx − h (f₀ + f₁)/2 + h² (Lf₁ − Lf₀)/12, where L = f·∇ + ½ G:∇² is the generator.

    This is the Euler–Maclaurin rule for ∫ E[f] dt, so E[r | x₀] = O(h⁵). The variance of r is
    h (G₀ + G₁)/2 + h³ E[∇f G ∇fᵀ]/12, of which the second part is the Brownian bridge's. L is taken
    by differences along f and a random ±g, so all costs three evaluations of f.

    Particles get the trapezoidal rule alone, of O(h³), since Lf is singular where two meet.
    """

    values: Tensor  # (states, steps)
    targets: Tensor  # Δx + h² (Lf₁ − Lf₀)/12, which the trapezoidal rule must give
    bridge: Tensor
    variances: Tensor  # as known at the step's beginning, so that weights add no bias
    squares: Tensor  # r² over the variance that both ends give, which has a normal one's tails
    drift: Tensor  # at each step's beginning
    usable: Tensor
    pace: float  # the usual step, in units of the shortest time in which a drift changes

    @classmethod
    def of(cls, model: NetworkModel, steps: Steps) -> Residuals:
        h, probe = steps.lengths, PROBE * steps.tracks.usual_step
        begin, end = steps.ends(functools.partial(_fields, model, steps.frames, probe))
        usable = torch.stack(
            [steps.usable(*own, model.longest) for own in enumerate(model.parents)]
        )
        if isinstance(model, ParticleModel) and steps.view:
            usable &= steps.view.depths >= model.margin
        states = zip(begin[0], end[0], steps.changes, usable, strict=True)
        paces = [_pace(*(a[kept] for a in (*own, h))) for *own, kept in states]
        pace = float(torch.stack(paces).nan_to_num(0).max()) * steps.tracks.usual_step
        # The series diverges at long steps, where the plain rule at least stays finite.
        factor, found = h * h / (12 * probe) * (pace < LONGEST_PACE), torch.empty_like(begin)
        bridges = torch.empty_like(found[0])
        for i, kept in enumerate(usable):  # a state at a time, to stay in cache
            (f0, noise0, flow0, kick0), (f1, noise1, flow1, kick1) = begin[:, i], end[:, i]
            target, both = steps.changes[i] + (flow1 - flow0) * factor, (noise0 + noise1) * h / 2
            value, bridges[i] = target - (f0 + f1) * h / 2, kick0[kept].mean() * factor * h
            both += ((kick0 + kick1) * factor * h / 2).where(both > bridges[i], bridges[i])
            squares = (value.square() / both).nan_to_num(0, 0) * kept
            found[:, i] = torch.stack([value, target, noise0 * h + bridges[i], squares])
        values, targets, variances, squares = found
        return cls(values, targets, bridges, variances, squares, begin[0], usable, pace)

    @functools.cached_property
    def precisions(self) -> Tensor:
        """1 / variance, and zero at the steps that do not count."""
        return self.variances.reciprocal().where(self.usable & (self.variances > 0), 0)

    @functools.cached_property
    def whitened(self) -> Tensor:
        return self.values * self.precisions.sqrt()

    @functools.cached_property
    def loss(self) -> float:
        """The residuals' negative log-likelihood for each step, if they were normal."""
        logs = self.precisions.where(self.precisions > 0, 1).log()
        return float((self.whitened.square() - logs).sum() / (2 * self.usable.any(0).sum()))

    @functools.cached_property
    def dispersions(self) -> Tensor:
        """The factor by which each state's sums vary more than those of white noise, less three
        standard errors. Without it, residuals with memory would earn any number of terms."""
        whitened = pad(self.whitened, (0, -self.whitened.shape[1] % BLOCK))
        sums = whitened.unflatten(1, (-1, BLOCK)).sum(2)
        ratios = sums.square().sum(1) / whitened.square().sum(1)
        return (ratios / (1 + 3 * (2 / sums.shape[1]) ** 0.5)).nan_to_num(1).clamp_min(1)


def _fields(model: NetworkModel, frames: Tensor | None, probe: float, points: Tensor) -> Tensor:
    """f and G; and Lf and (∇f·±g)², both times the probe's time: (4, states, n)."""
    d = model.structure.dimension
    fields = points.new_zeros(4, d, points.shape[1])
    if isinstance(model, ParticleModel):
        fields[0], fields[1] = model.ito_drift(points, frames), model.variances(points)
        return fields
    for part in chunks(points.shape[1], CACHED_VALUES // (4 * d), points.device):
        x = points[:, part].contiguous()
        f, variances = model.ito_drift(x), model.variances(x)
        kick = wiener(d, x, part.start)(1).sign() * (probe * variances).sqrt()
        moves = (pad(probe * f + own, (0, 0, 0, len(x) - d)) for own in (kick, -kick))
        ahead, behind = (model.ito_drift(x + move) for move in moves)
        slopes = (ahead + behind) / 2 - f, (ahead - behind).square() / 4
        fields[..., part] = torch.stack([f, variances, *slopes])
    return fields


def _pace(before: Tensor, after: Tensor, changes: Tensor, lengths: Tensor) -> Tensor:
    """The rate at which a drift changes. For dx = −λx dt + dW both of its measures are about λ. The
    first sees an oscillation too, and the second a force that acts in rare and brief encounters."""
    turns = (after - before).square().mean()
    spread = 2 * before.var(correction=0) + 1e-12 * before.square().mean()
    decay = -(1 - turns / spread).clamp_min(1e-3).log() / lengths.mean()
    return (turns / changes.square().mean()).sqrt().maximum(decay)
