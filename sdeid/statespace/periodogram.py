"""The score test for a period: a periodogram of residuals, along the time or along a state."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

OVERSAMPLING = 4
MOST_BINS = 1 << 19
FEWEST_CYCLES = 1.8
NEIGHBOURS = 64  # independent frequencies, whose median gives the background's level
BESIDE = 10  # independent frequencies to each side of a peak
MOST_HARMONICS = 6


class Peak(NamedTuple):
    period: float
    gain: float  # in log-likelihood, of its sine and cosine
    place: int  # among the frequencies
    power: float


@dataclass(frozen=True)
class Periodogram:
    """Of each row of the values, whose positions need not be even.

    Power is measured against the background nearby, so that residuals with memory show no period.
    """

    bins: Tensor  # (n,): of the positions
    values: Tensor  # (k, n), with unit sums of squares
    spacing: float  # of the bins
    span: float
    deviation: float  # of the positions

    @classmethod
    def of(cls, positions: Tensor, values: Tensor, spacing: float) -> Periodogram | None:
        """Positions closer than `spacing` count as one. None if they span too few such steps."""
        low, high = (float(end) for end in positions.aminmax())
        spacing = max(spacing, (high - low) / MOST_BINS)
        if not high - low > 16 * spacing:
            return None
        bins = ((positions - low) / spacing).round().long()
        values = (values / (values.norm(dim=1, keepdim=True) + 1e-300)).float()
        return cls(bins, values, spacing, high - low, float(positions.std()))

    @property
    def trials(self) -> float:
        """The log of the number of independent frequencies."""
        return math.log(len(self.values) * self.span / self.spacing)

    def error(self, period: float, gain: float) -> float:
        """The standard error of the period of a wave that gains so much."""
        return period**2 / (math.tau * self.deviation * math.sqrt(2 * gain))

    def peak(self, row: int, level: float) -> Peak:
        """The row's highest peak. That may be a harmonic, so its period is that of the lowest
        frequency that divides it and has power at this significance level."""
        power, first = self._power(self.values[row]), math.ceil(FEWEST_CYCLES * self._resolution)
        gains = power / self._background(power)
        # Two samples in a cycle cannot tell its sine from its cosine.
        best = first + int(gains[first : int(0.45 * self._size)].argmax())
        left, centre, right = power[best - 1 : best + 2].tolist()
        place = best + min(
            1, max(-1, (right - left) / (2 * abs(2 * centre - left - right) + 1e-30))
        )
        harmonic = 1
        for k in range(2, min(MOST_HARMONICS, best // first) + 1):
            # The peak's own side lobes fall as the inverse square of their distance.
            lobe = float(gains[best]) * (self._resolution / (place - place / k)) ** 2
            if gains[round(place / k)] > lobe - 2 * math.log(level):
                harmonic = k
        period = harmonic * self._size * self.spacing / place
        return Peak(period, float(gains[best]), best, centre)

    def sharpness(self, row: int, peak: Peak) -> float:
        """A peak's power over that right beside it, which is small for a resonance."""
        reach = round(BESIDE * self._resolution)
        beside = self._tapered_power(row)[max(0, peak.place - reach) : peak.place + reach]
        return peak.power / float(beside.median() / math.log(2) + 1e-30)

    def background(self, row: int, period: float) -> float:
        """The row's mean power around a period, over white noise's."""
        level = self._background(self._tapered_power(row))
        return float(level[round(self._size * self.spacing / period)])

    def _tapered_power(self, row: int) -> Tensor:
        """The taper keeps a strong peak's side lobes from raising the level around it."""
        taper = (math.pi * self.bins * self.spacing / self.span).sin().square()
        tapered = self.values[row] * taper
        return self._power(tapered / (tapered.norm() + 1e-30))

    @functools.cached_property
    def _size(self) -> int:
        return 1 << math.ceil(math.log2(OVERSAMPLING * (self.span / self.spacing + 2)))

    @property
    def _resolution(self) -> float:
        """The places between independent frequencies."""
        return self._size * self.spacing / self.span

    def _power(self, values: Tensor) -> Tensor:
        binned = values.new_zeros(self._size).index_add_(0, self.bins, values)
        return torch.view_as_real(torch.fft.rfft(binned)).square().sum(1)

    def _background(self, power: Tensor) -> Tensor:
        block = min(math.ceil(NEIGHBOURS * self._resolution), len(power))
        medians = power.unfold(0, block, block).median(1).values / math.log(2)
        places = torch.arange(len(power), device=power.device) // block
        return medians.clamp_min(1)[places.clamp_max(len(medians) - 1)]
