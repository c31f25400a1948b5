"""Carry moments over an interval whose last part is an exposure."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.learners.transition.estimate import Instrument
from sdeid.statespace.propagation import Carried, Propagator


def carry_exposed(
    propagator: Propagator,
    instrument: Instrument,
    mean: Tensor,
    covariance: Tensor,
    inputs: Tensor,
    duration: Tensor,
) -> Carried:
    """Under blur each recorded state's mean over the exposure is one more state, which starts at
    zero and follows dy = x dt / exposure. Without blur this is `propagator.carry`."""
    if not instrument.exposure:
        return propagator.carry(mean, covariance, inputs, duration)
    d, recorded = len(mean), len(instrument.noise)
    exposure, stretch = duration.clamp_max(instrument.exposure), mean.new_zeros(())
    if instrument.exposure < (1 - 1e-6) * duration.max():
        mean, covariance, stretch = propagator.carry(mean, covariance, inputs, duration - exposure)

    def exposing(points: Tensor) -> Tensor:
        rates = propagator.kramers_moyal(points[:-1])
        return torch.cat([rates[:d], points[:recorded] * points[-1], rates[d:]])

    end = replace(propagator, kramers_moyal=exposing).carry(
        pad(mean, (0, 0, 0, recorded)),
        pad(covariance, (0, 0, 0, recorded, 0, recorded)),
        torch.cat([inputs, 1 / exposure.where(exposure > 0, 1)[None]]),
        exposure,
    )
    return end._replace(integrated_jacobian=end.integrated_jacobian[:d] + stretch)
