"""Cut tracks into many short windows, which a filter can run through side by side."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.tracks import GOLDEN, Tracks


def scattered(rows: Tensor, share: float, skipped: float = 0) -> Tensor:
    """Whether each row is in a quasi-random sample with this share of them.

    Skipping one share gives a sample of other rows.
    """
    return (rows.double() * GOLDEN - skipped) % 1 < share


@dataclass(frozen=True)
class Windows:
    """Every row but a track's first is counted in one window. The rows that a window holds before
    those only let the filter forget how it began."""

    begin: Tensor  # (windows,): rows of the tracks
    first_counted: Tensor
    end: Tensor

    @classmethod
    def of(cls, tracks: Tracks, length: int, lead: int) -> Windows:
        """Each counts at most `length` rows and begins `lead` earlier, within its track."""
        heads = tracks.first.nonzero()[:, 0]
        sizes = heads.diff(append=heads.new_tensor([len(tracks.first)])) - 1
        pieces = -(-sizes // length)
        place = torch.arange(int(pieces.sum()), device=heads.device)
        head, size, count, earlier = (
            values.repeat_interleave(pieces)
            for values in (heads, sizes, pieces, pieces.cumsum(0) - pieces)
        )
        place -= earlier
        first, end = (head + 1 + size * (place + k) // count for k in (0, 1))
        windows = cls((first - lead).maximum(head), first, end)
        # Windows that take about as many integration steps belong in the same chunk.
        work = tracks.times[end - 1] - tracks.times[windows.begin]
        uneven = len(work) and work.max() > 1.01 * work.min()
        return windows.among(work.argsort(stable=True)) if uneven else windows

    def __len__(self) -> int:
        return len(self.begin)

    @functools.cached_property
    def count(self) -> int:
        """Of the rows that are counted."""
        return int((self.end - self.first_counted).sum())

    def among(self, chosen: slice | Tensor) -> Windows:
        return Windows(self.begin[chosen], self.first_counted[chosen], self.end[chosen])

    def extended(self, end: Tensor) -> Windows:
        return Windows(self.begin, self.first_counted, end)

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """(length, windows): the rows, of which a short window repeats its last; whether each is
        no such repeat; and whether it is counted."""
        places = torch.arange(int((self.end - self.begin).max()), device=self.end.device)
        rows = self.begin + places[:, None]
        inside = rows < self.end
        return rows.minimum(self.end - 1), inside, inside & (rows >= self.first_counted)
