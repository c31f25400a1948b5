"""Tail probabilities, and the penalties that give a likelihood ratio a significance level."""

import statistics

import torch
from torch import Tensor

Z95 = 1.959964  # the deviations to each side of a 95% interval


def chi_squared_tail(values: Tensor, dof: int) -> float:
    """The chance that χ² passes the largest of the values, times their number (Bonferroni)."""
    half = values.new_tensor(dof / 2), values.nan_to_num(0).clamp_min(0).max() / 2
    return float(torch.special.gammaincc(*half)) * values.numel()


def critical_gain(level: float) -> float:
    """The log-likelihood that one idle parameter adds with this probability."""
    return statistics.NormalDist().inv_cdf(level / 2) ** 2 / 2
