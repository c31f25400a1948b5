"""Passes of the mixture filter over the data: its sums, and the chain's distribution."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.resources import parallel_map
from sdeid.statespace.filter import Leg
from sdeid.statespace.markov import FLOOR, Forward, transitions
from sdeid.statespace.mixture import ONE_STATE, MixtureFilter
from sdeid.statespace.mixture_scores import DIFFERENCE, MixtureScores
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.step import Step
from sdeid.statespace.sums import Summer, Sums
from sdeid.statespace.windows import Windows

TABLE_VALUES = 30_000_000  # in the scores of the rows that are held at once
SCAN_VALUES = 1_000_000


class ChainPosterior(NamedTuple):
    filtered: Tensor  # (rows, states): given the rows up to each
    smoothed: Tensor  # and given all of its track
    predicted: Tensor  # (courses, rows): given the rows before it
    log_densities: Tensor  # (courses, rows)


@dataclass(frozen=True)
class MixturePasses:
    filter: MixtureFilter
    windows: Windows
    chunks: Callable[[Windows, int], list[Windows]]

    def sums(self, summer: Summer) -> Sums:
        """The information is the sum of the outer products of the rows' scores, each given the rows
        before it (Berndt, Hall, Hall and Hausman 1974)."""
        model, courses = self.filter.model, self.filter.courses
        size = model.offsets_span().start if summer.responds else 0
        total, chain = summer.empty(), model.sde.latent.chain or ONE_STATE
        state = chain.shares().to(total.loss)
        carried = state.new_zeros(chain.size, len(model.theta()))
        for rows, windows in self._blocks(TABLE_VALUES // (len(courses.scales) * (size + 1))):
            log_densities, scores = self._tables(rows, windows, size, summer, total)
            for part in self._slices(rows, chain.size * (chain.size + carried.shape[1])):
                here = slice(part.start - rows.start, part.stop - rows.start)
                forward = self._forward(state, part, log_densities[:, here])
                total.loss.add_(forward.losses.sum())
                state = forward.filtered[-1]
                if size:
                    terms = self._terms(forward, part, scores[..., here])
                    own, carried = forward.scores(terms, carried)
                    total.gradient[0].sub_(own.sum(0))
                    total.information[0].addmm_(own.T, own)
        if size:
            # A few rare events give too few outer products, and Newton's step would be wild.
            for kind, span in model.part_spans():
                if kind in model.mixing_parts:
                    total.information[0].diagonal()[span] += state.new_tensor(kind.units) ** -2
        return total._replace(score_covariance=total.information[0])

    @functools.cached_property
    def posterior(self) -> ChainPosterior:
        tracks, chain = self.filter.plain.tracks, self.filter.model.sde.latent.chain or ONE_STATE
        rows = slice(0, len(tracks.times))
        log_densities = self._tables(rows, self.windows, 0)[0]
        parts, starts = self._slices(rows, chain.size**2), [chain.shares().to(tracks.times)]
        filtered, predicted, smoothed = [], [], []
        for part in parts:
            forward = self._forward(starts[-1], part, log_densities[:, part])
            starts.append(forward.filtered[-1])
            filtered.append(forward.filtered)
            predicted.append(self.filter.courses.pooled(forward.earlier * forward.transitions))
        last = starts.pop()
        for part in reversed(parts):
            if part is not parts[-1]:
                forward = self._forward(starts[-1], part, log_densities[:, part])
            own, last = forward.smoothed(last)
            starts.pop()
            smoothed.append(own)
        return ChainPosterior(
            torch.cat(filtered), torch.cat(smoothed[::-1]), torch.cat(predicted, 1), log_densities
        )

    def last(self) -> Tensor:
        """The chain's distribution at the last row."""
        tracks, chain = self.filter.plain.tracks, self.filter.model.sde.latent.chain or ONE_STATE
        rows, state = slice(0, len(tracks.times)), chain.shares().to(tracks.times)
        log_densities = self._tables(rows, self.windows, 0)[0]
        for part in self._slices(rows, chain.size**2):
            state = self._forward(state, part, log_densities[:, part]).filtered[-1]
        return state

    def likeliest_steps(self, windows: Windows) -> Iterator[Step]:
        """The Gaussian filter along each row's likeliest course and event, for the smoother."""
        plain, states = self.filter.plain, self.posterior.smoothed
        start, of_ends = plain.first(windows.begin), self.filter.courses.of_ends

        def likeliest(leg: Leg, after: Leg) -> Step:
            mixed = self.filter.step(leg, start, states[leg.earlier])
            ends = states[leg.earlier].argmax(1), states[leg.rows].argmax(1)
            course = of_ends.expand(states.shape[1], -1)[ends][None]
            chances = mixed.log_joint.gather(0, course.expand_as(mixed.log_joint[0])[None])[0]
            # Only the next row shows whether this one was an outlier.
            for event in range(len(chances)) if self.filter.model.observation.get(Outliers) else ():
                end = mixed.among(course, torch.full_like(course, event)).updated()
                ahead = self.filter.step(after, plain.within_reach(end), states[leg.rows])
                chances[event] += ahead.log_densities.logsumexp(0) * (after.rows > leg.rows)
            return mixed.among(course, chances.argmax(0)[None])

        legs = plain.legs(windows)
        for leg, after in zip(legs, [*legs[1:], legs[-1]], strict=True):
            step = likeliest(leg, after)
            yield step
            start = plain.within_reach(step.updated())

    def _blocks(self, most: int) -> Iterator[tuple[slice, Windows]]:
        """Runs of about so many rows, each with the windows that count them."""
        heads, count = self.windows.first_counted, len(self.filter.plain.tracks.times)
        marks = torch.arange(most, max(most, int(heads.max())), most, device=heads.device)
        order = heads.sort().values if len(marks) else heads
        edges = [0, *order[torch.searchsorted(order, marks)].unique().tolist(), count]
        for first, end in itertools.pairwise(edges):
            yield slice(first, end), self.windows.among((heads >= first) & (heads < end))

    def _slices(self, rows: slice, values: int) -> list[slice]:
        edges = [*range(rows.start, rows.stop, max(256, SCAN_VALUES // values)), rows.stop]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def _tables(
        self,
        rows: slice,
        windows: Windows,
        size: int,
        summer: Summer | None = None,
        total: Sums | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The log densities, (courses, rows), and `size` scores of each, (courses, size, rows)."""
        filter, times = self.filter, self.filter.plain.tracks.times
        count, d = len(filter.courses.scales), filter.model.sde.structure.dimension
        table = times.new_zeros(count, 1 + size, rows.stop - rows.start)

        def fill(some: Windows) -> Sums | None:
            scores = MixtureScores(filter) if size else None
            tally = summer.empty() if summer else None
            for step in filter.steps(some):
                values, leg = step.log_densities[:, None], step.leg
                values = torch.cat([values, scores.of(step)], dim=1) if scores else values
                kept = slice(None) if leg.scored.all() else leg.scored
                table[..., leg.rows[kept] - rows.start] = values[..., kept]
                if summer and tally:
                    summer.tally(tally, step.regimes[0])
                    squares = step.mean_of(step.components.whitened.square()).sum(1)
                    tally.squares[: len(squares)] += squares
            return tally

        values = d * (d + 3) // 2 * (size + 8 * count) + count * size
        for tally in parallel_map(fill, self.chunks(windows, values), times.device):
            if total and tally:
                total.add_tally(tally)
        return table[:, 0], table[:, 1:]

    def _forward(self, start: Tensor, rows: slice, log_densities: Tensor) -> Forward:
        chain = self.filter.model.sde.latent.chain or ONE_STATE
        moves = transitions(chain, self.filter.plain.tracks, rows)
        return Forward(start, moves, log_densities.T[:, self.filter.courses.of_ends])

    def _terms(self, forward: Forward, rows: slice, scores: Tensor) -> Tensor:
        """What `Forward.scores` takes, for all of θ."""
        model, courses = self.filter.model, self.filter.courses
        scores, own = scores.permute(2, 0, 1), len(model.sde.theta())
        # An offset acts on a row for as long as its regime lasts.
        offsets = courses.regimes[:, 1:, None] * scores[:, :, None, :own]
        terms = torch.cat([scores, offsets.flatten(2)], dim=2)
        if len(courses.of_ends) > 1:
            terms = (terms[:, courses.of_ends] * forward.backward[..., None]).sum(1)
        for part, span in model.part_spans():
            if part is (chain := model.sde.latent.chain) and chain:
                weights = forward.backward / forward.transitions.clamp_min(FLOOR)
                for k, unit in enumerate(chain.units):
                    values = chain.parameters
                    values[k] += DIFFERENCE * unit
                    moved = transitions(
                        chain.with_parameters(values), self.filter.plain.tracks, rows
                    )
                    change = ((moved - forward.transitions) * weights).sum(1)
                    terms[..., span.start + k] += change / (DIFFERENCE * unit)
        return terms
