"""The hidden chain and the jumps, along simulated paths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sde.dynamics import Dynamics
from sdeid.sde.latent import drawn


@dataclass
class LatentPaths:
    """Both move between the integrator's steps. Half of a step's jumps come before it."""

    sde: Dynamics
    generator: torch.Generator
    states: Tensor | None = (
        None  # of the chain on each path; by default drawn as at a track's start
    )

    def advance(self, x: Tensor, conditions: Tensor, h: float) -> Tensor:
        """Move the chain on by a step whose middle has these conditions, and add half its jumps."""
        if chain := self.sde.latent.chain:
            clock = conditions[-1].expand_as(x[0]) if self.sde.structure.timed else x[0]
            chances = chain.occupancy(clock)
            if self.states is not None:
                chances = chain.moved(self.states, h, clock)
            self.states = drawn(chances, self.generator)
        return self.jumped(x, h / 2)

    def jumped(self, x: Tensor, h: float) -> Tensor:
        jumps = self.sde.latent.jumps
        return jumps.add_to(x, h, self.generator) if jumps else x

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        """As `Dynamics.increment`, for each path's own state of the chain."""
        chain, (first, *others) = self.sde.latent.chain, self.sde.regimes
        if chain and not chain.switches_regimes:
            scales = chain.log_scales().to(x).exp()[self.states]
            step = first.increment(x, u, h, dw * scales, True)
            if ito:
                return step
            # Stratonovich's correction to the drift grows as the noise's square.
            drifts = [first.increment(x, u, h, dw[:0], sense) for sense in (False, True)]
            return step + scales.square() * (drifts[0] - drifts[1])
        step = first.increment(x, u, h, dw, ito)
        for k, regime in enumerate(others, 1):
            assert self.states is not None
            step = regime.increment(x, u, h, dw, ito).where(self.states == k, step)
        return step
