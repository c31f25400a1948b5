"""How the filter's predictions respond to the parameters: forwards, or by the adjoint.

To first order, with the gain K, the row's error ε and s = S⁻¹ v, a step does

    δm⁺ = (I − K H) δm + Cov[(I − K H) x − K ε, sᵀ (H x + ε)],    δP⁺ = Var[(I − K H) x − K ε],

where each Cov and Var stands for its change. So everything is a moment of a few linear functions
of x and ε, the step's outputs: the row, the updated states and that last sum.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.matrices import identity, product, triangle_places
from sdeid.statespace.filter import Filter
from sdeid.statespace.sources import Slope, Source, Sources
from sdeid.statespace.step import Step

Pair = tuple[Tensor, Tensor]  # something of the mean, and the same of the covariance


class Outputs(NamedTuple):
    of_end: Tensor  # (outputs, the entries of `step.end`, n)
    of_errors: Tensor  # (outputs, recorded, n)

    @classmethod
    def of(cls, step: Step, row: Tensor, gain: Tensor, score: Tensor) -> "Outputs":
        """`row` is the matrix through which the row is seen."""
        of_errors, (recorded, d) = torch.cat([row, -gain, score[None]]), (len(row), len(gain))
        of_end = of_errors.new_zeros(len(of_errors), *step.end.mean.shape)
        of_end[:, step.recorded] = of_errors
        of_end[recorded:-1, :d] += identity(d, row)
        return cls(of_end, of_errors)


class Sensitivity:
    """Follows one chunk of windows.

    A pair of responses has the mean's, (entries, parameters from the first, n), and those of the
    covariance's lower triangle, (entries, parameters up to the last, n). The second begin at the
    noise's parameters, or at the first if states are hidden.
    """

    def __init__(self, filter: Filter) -> None:
        sde, self._recursive, self._sources = filter.model.sde, filter.recursive, Sources(filter)
        self._recorded, self._states = len(filter.tracks.states), sde.structure.dimension
        drift, self._size = len(sde.theta("drift")), len(filter.model.theta())
        self._mean_end = self._size if self._recursive else drift
        self._covariance_start = 0 if self._states > self._recorded else drift
        self._state: list[Slope] = []  # of the filter's estimate

    def of(self, step: Step) -> Pair:
        """The responses of the whitened row. They cost O(d⁴) for each parameter and row."""
        outputs = self._outputs(step)
        sources = [*self.injected(step, outputs), *self.shared(step, outputs)]
        return self.updated(self.responses(sources))

    def injected(self, step: Step, outputs: Outputs) -> list[Source]:
        return [source.through(outputs.of_end) for source in self._sources.of_prediction(step)]

    def shared(self, step: Step, outputs: Outputs) -> list[Source]:
        """The row's errors and the last estimate, which all of a mixture's components share."""
        sources = [Source(outputs.of_errors, self._sources.of_errors(step))]
        if self._state:
            sources.append(Source(step.transfer(0), self._state).through(outputs.of_end))
        return sources

    def responses(self, sources: list[Source]) -> Pair:
        """Of the outputs."""
        like, first = sources[0].transfer, self._covariance_start
        count, means = like.shape[2], self._recorded + self._states * self._recursive
        mean = like.new_zeros(means, self._mean_end, count)
        covariance = like.new_zeros(len(self._entries[0]), self._size - first, count)
        for (entry, span, values), factor in self._factors(sources):
            if len(entry) == 1:
                mean[:, span].addcmul_(factor[:means, None], values)
            else:
                own = covariance[:, span.start - first : span.stop - first]
                own.addcmul_(factor[:, None], values)
        return mean, covariance

    def of_row(self, responses: Pair) -> Pair:
        r = self._recorded
        return responses[0][:r], responses[1][: r * (r + 1) // 2]

    def updated(self, responses: Pair) -> Pair:
        """Keep the estimate's responses for the next step, and give the row's."""
        row, d = self.of_row(responses), self._states
        if self._recursive:
            mean, covariance = (a[len(b) :] for a, b in zip(responses, row, strict=True))
            mean[:, self._covariance_start :] += covariance[-d:]
            span = slice(self._covariance_start, self._size)
            pairs = zip(triangle_places(d), covariance, strict=False)
            self._state = [Slope((j,), slice(0, self._size), own) for j, own in enumerate(mean)]
            self._state += [Slope(entry, span, own) for entry, own in pairs]
        return row

    def score(self, steps: Sequence[tuple[Step, Pair]]) -> Tensor:
        """The sums of `of(step)` times each step's weights, for a vector and a symmetric matrix:
        (2, parameters). The adjoint runs backwards, at O(d³ + parameters) for each row."""
        r, total = self._recorded, steps[0][0].mean.new_zeros(2, self._size)
        later: Pair | None = None  # the weights of the estimate's responses
        for step, (vector, matrix) in reversed(steps):
            outputs, matrix = self._outputs(step), matrix[:, :, None]
            if self._recursive:  # the mean's equations then rest on covariances too
                size, own = len(outputs.of_end), (vector, matrix[:, :, 0])
                vector = vector.new_zeros(size, len(step.rows))
                matrix = vector.new_zeros(size, size, 2, len(step.rows))
                vector[:r], matrix[:r, :r, 1] = own
                if later:
                    vector[r:-1], matrix[r:-1, r:-1] = later
                    matrix[r:-1, -1, 0] = matrix[-1, r:-1, 0] = later[0] / 2
                later = _pulled(product(outputs.of_end, step.transfer(0)), vector, matrix)
            for source in [*self.injected(step, outputs), *self.shared(step, outputs)]:
                _add_score(total, source, vector, matrix)
        return total

    def information(self, step: Step, scales: Tensor) -> Tensor:
        """Σ response responseᵀ for exact rows, with those of the covariance times `scales`:
        (2, parameters, parameters). Each response is a sum of a few factors times slopes. The
        factors' products come first, which spares a sum over the d² / 2 equations for each pair of
        parameters."""
        outputs, total = self._outputs(step), step.mean.new_zeros(2, self._size, self._size)
        every = list(self._factors([*self.injected(step, outputs), *self.shared(step, outputs)]))
        places = torch.arange(self._size, device=total.device)
        for kind, scale in enumerate((scales.new_ones(()), scales)):
            if not (own := [pair for pair in every if len(pair[0].entry) == 1 + kind]):
                continue
            slopes, factors = [s for s, _ in own], torch.stack([f for _, f in own]) * scale
            batched = factors.permute(2, 0, 1).contiguous()
            links = (batched @ batched.mT).permute(1, 2, 0).contiguous()
            values = torch.cat([slope.values for slope in slopes])
            columns = torch.cat([places[slope.span] for slope in slopes])
            sizes = places.new_tensor([len(slope.values) for slope in slopes])
            owners, first = torch.arange(len(slopes)).to(places).repeat_interleave(sizes), 0
            for k, slope in enumerate(slopes):  # the blocks on and above the diagonal
                links[k, k] /= 2
                weighted = links[k].index_select(0, owners[first:]).mul_(values[first:])
                total[kind, slope.span].index_add_(1, columns[first:], slope.values @ weighted.T)
                first += len(slope.values)
        return total + total.mT

    def _outputs(self, step: Step) -> Outputs:
        if not self._recursive:
            return Outputs(step.whitener, step.whitener)
        return Outputs.of(step, step.whitener, step.gain, step.score)

    def _factors(self, sources: list[Source]) -> Iterator[tuple[Slope, Tensor]]:
        """Each slope, with what a unit of it adds to the outputs' means or to their `_entries`."""
        for transfer, slopes, weight in (source for source in sources if source.slopes):
            weighted = transfer if weight is None else transfer * weight
            first, second = weighted[self._entries[0]], transfer[self._entries[1]]
            for slope in slopes:
                i, j = slope.entry[0], slope.entry[-1]
                factor = weighted[:, i] if len(slope.entry) == 1 else first[:, i] * second[:, j]
                yield slope, factor if i == j else factor.addcmul_(first[:, j], second[:, i])

    @functools.cached_property
    def _entries(self) -> tuple[list[int], list[int]]:
        """The places in the outputs' covariance that are needed: its rows, and its columns."""
        r, d = self._recorded, self._states
        places = triangle_places(r)
        if self._recursive:
            places += [(r + i, r + j) for i, j in triangle_places(d)]
            places += [(r + d, r + j) for j in range(d)]
        return [i for i, _ in places], [j for _, j in places]


def _pulled(transfer: Tensor, vector: Tensor, matrix: Tensor) -> Pair:
    """Uᵀ c and Uᵀ C U."""
    back = transfer.transpose(0, 1)
    return product(back, vector), product(back, product(back, matrix).transpose(0, 1))


def _add_score(total: Tensor, source: Source, vector: Tensor, matrix: Tensor) -> None:
    if not source.slopes:
        return
    weights = _pulled(source.transfer, vector, matrix)
    vector, matrix = weights if source.weight is None else (w * source.weight for w in weights)
    for entry, span, values in source.slopes:
        if len(entry) == 1:
            total[0, span].addmv_(values, vector[entry])
        else:
            for own, weight in zip(total[-matrix.shape[2] :], matrix[entry], strict=True):
                own[span].addmv_(values, weight, alpha=len(set(entry)))
