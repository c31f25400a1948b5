"""The centre and the width of a saturating coupling, which all edges of a network share. Without
them, tanh y would suit only data in its own units and about its own origin."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from sdeid.learners.transition.penalty import FURTHER, PART
from sdeid.learners.units.candidates import ALONE, Library, Term
from sdeid.learners.units.regression import Regression, whitening
from sdeid.sde.batch import Batch

CELLS = 256  # over a source's range, so fine that a coupling is all but constant in each
SHAPES = 6  # instruments for each source, which tell a coupling's shapes apart
BOUNDS = (-2, 2), (-3, 1.5)  # of the centre and the log of the width, in the source's deviations
DIGITS = 2  # beyond the width's first


class Response(NamedTuple):
    """One state's equation, on fixed instruments, and less its other terms. Any function of its
    sources then costs O(CELLS), however many steps there are."""

    sources: list[int]
    held: list[Term]  # its terms in one source alone
    cells: np.ndarray  # (sources, instruments, cells)
    target: np.ndarray

    @classmethod
    def of(cls, held: list[Term], others: Regression, places: Tensor) -> Response:
        """`places` are the cells of all variables, at each step's beginning and end."""
        sources = sorted({term.sources[0] for term in held})
        (begin, end), h = places[:, sources].long(), others.lengths
        shares = torch.stack([own.bincount(minlength=CELLS).cumsum(0) for own in begin]).to(h)
        orders = torch.arange(1, SHAPES + 1).to(h)[:, None]
        waves = (math.pi * orders * shares[:, None] / len(h)).cos()
        shapes = (wave[:, own] for wave, own in zip(waves, begin, strict=True))
        instruments = torch.cat([others.begin, *shapes])
        weighted = instruments * (others.precisions * h)
        target = weighted @ others.target
        white = whitening(weighted.mul_(h) @ instruments.T)
        rest = white @ weighted @ (others.begin + others.end).T
        rest = whitening(rest.T @ rest) @ rest.T
        white = white - rest.T @ rest @ white
        cells = [
            h.new_zeros(len(white), CELLS).index_add_(1, a, weighted).index_add_(1, b, weighted)
            for a, b in zip(begin, end, strict=True)
        ]
        arrays = white @ torch.stack(cells), white @ target
        return cls(sources, held, *(array.cpu().numpy() for array in arrays))

    def gain(self, values: np.ndarray, sources: list[int] | None = None) -> float:
        """Of terms with these values in the cells: one for each source, unless those are given."""
        cells = self.cells[[*map(self.sources.index, sources)]] if sources else self.cells
        design = (cells @ values[..., None])[..., 0].T
        design /= np.linalg.norm(design, axis=0) + 1e-150
        return float(self.target @ design @ np.linalg.lstsq(design, self.target, 1e-7)[0]) / 2


def grid(points: Tensor) -> tuple[Tensor, Tensor]:
    """The middles of each variable's cells; and its cell at each step's beginning and end."""
    low, high = points.aminmax(dim=1, keepdim=True)
    width = (high - low) / CELLS
    places = ((points - low) / width).nan_to_num_(0).clamp_(0, CELLS - 1).to(torch.uint8)
    middles = low + width * (torch.arange(CELLS).to(points) + 0.5)
    return middles, torch.stack([places[:, :-1], places[:, 1:]])


def arguments(library: Library, responses: list[Response], middles: Tensor) -> dict[int, str]:
    """Each variable's argument of tanh, if that beats the plain forms by more than chance. The
    centre and the width are alike in the data's units, or else in each source's deviations."""

    def values(texts: list[str]) -> np.ndarray:
        return Batch.of(texts, library.names)(middles).cpu().numpy()

    def total(table: np.ndarray) -> float:
        return sum(own.gain(table[own.sources]) for own in responses)

    def tuned(means: np.ndarray, spreads: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        def loss(p: np.ndarray) -> float:
            return -total(
                np.tanh(((cells - means[:, None]) / spreads[:, None] - p[0]) / np.exp(p[1]))
            )

        options = {"initial_simplex": [[0, 0], [0.3, 0], [0, -0.5]], "xatol": 0.01, "fatol": 0.05}
        best = scipy.optimize.minimize(
            loss, [0, 0], (), "Nelder-Mead", bounds=BOUNDS, options=options
        )
        return -best.fun, means + spreads * best.x[0], spreads * np.exp(best.x[1])

    # The forms in hand were picked edge by edge, so each that is not the commonest has a price.
    forms = Counter(term.form for own in responses for term in own.held)
    plain = sum(
        own.gain(values([t.text for t in own.held]), [t.sources[0] for t in own.held])
        for own in responses
    ) - FURTHER * (forms.total() - max(forms.values()))
    for form in ALONE:
        terms = (library.term(form, j, j) for j in range(len(middles)))
        plain = max(plain, total(values([term.text if term else "0" for term in terms])))
    points, cells = library.steps.points, middles.cpu().numpy()
    means, spreads = points.mean(1).cpu().numpy(), points.std(1).clamp_min(1e-150).cpu().numpy()
    used = [j for own in responses for j in own.sources]
    alike = (np.full_like(own, np.median(own[used])) for own in (means, spreads))
    gain, centres, widths = max(tuned(*alike), tuned(means, spreads), key=lambda own: own[0])
    if not gain > plain + PART + FURTHER:
        return {}
    return {
        j: _written(*own) for j, own in enumerate(zip(library.names, centres, widths, strict=True))
    }


def _written(name: str, centre: float, width: float) -> str:
    centre = round(float(centre), DIGITS - math.floor(math.log10(width)))
    moved = f"({name} {'-+'[centre < 0]} {abs(centre)!r})" if centre else name
    return f"{float(f'{1 / width:.{DIGITS}e}')!r}*{moved}"
