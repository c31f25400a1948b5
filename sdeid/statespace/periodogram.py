"""The score test for a period: a periodogram of residuals, along the time or along a state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OVERSAMPLING = 4
MOST_BINS = 1 << 19
FEWEST_CYCLES = 2.5
NEIGHBOURS = 64  # independent frequencies, whose median gives the background's level
MOST_HARMONICS = 6


class Peak(NamedTuple):
    period: float
    error: float  # its standard error
    gain: float  # in log-likelihood, of its sine and cosine, less the log of the number of trials


def strongest_period(
    positions: Tensor, values: Tensor, spacing: float, level: float
) -> Peak | None:
    """The period that best explains any row of `values`, (k, n), if noise alone would give such a
    peak with a probability below `level`. Positions closer than `spacing` count as one.

    The power is measured against the background nearby, so that residuals with memory show no
    period. A peak may be a harmonic, so the lowest significant frequency that divides it is taken.
    """
    low, high = (float(end) for end in positions.aminmax())
    spacing = max(spacing, (high - low) / MOST_BINS)
    if not high - low > 8 * FEWEST_CYCLES * spacing:
        return None
    bins = ((positions - low) / spacing).round().long()
    size = 1 << math.ceil(math.log2(OVERSAMPLING * (int(bins.max()) + 1)))
    resolution = size * spacing / (high - low)  # bins between independent frequencies
    first, block = math.ceil(FEWEST_CYCLES * resolution), math.ceil(NEIGHBOURS * resolution)
    gains = values.new_zeros(size // 2 + 1)
    for row in values:
        binned = torch.zeros(size, device=row.device).index_add_(0, bins, row.float())
        power = torch.view_as_real(torch.fft.rfft(binned)).square().sum(1)
        power /= float(row.square().sum()) + 1e-30
        gains = gains.maximum(power / _background(power, block))
    # Two samples in a cycle cannot tell its sine from its cosine.
    gains[:first], gains[int(0.45 * size) :] = 0, 0
    trials = math.log(len(values) * size / resolution)
    best = int(gains.argmax())
    gain = float(gains[best]) - trials
    if gain < -math.log(level):
        return None
    left, centre, right = gains[best - 1 : best + 2].tolist()
    place = best + (right - left) / (2 * (2 * centre - left - right) + 1e-30)
    divisors = range(1, min(MOST_HARMONICS, best // first) + 1)
    # The main peak's side lobes fall as the inverse square of their distance.
    lobes = {k: centre * (resolution / (place - place / k)) ** 2 if k > 1 else 0 for k in divisors}
    harmonic = max(
        k for k in divisors if gains[round(place / k)] > lobes[k] - 2 * math.log(level) or k == 1
    )
    period = size * spacing / place
    error = period**2 / (math.tau * float(positions.std()) * math.sqrt(2 * centre))
    return Peak(harmonic * period, harmonic * error, gain)


def _background(power: Tensor, block: int) -> Tensor:
    """The mean power around each frequency, from medians; at least that of white noise."""
    block = min(block, len(power))
    medians = power.unfold(0, block, block).median(1).values / math.log(2)
    places = (torch.arange(len(power), device=power.device) // block).clamp_max(len(medians) - 1)
    return medians.clamp_min(1)[places]
