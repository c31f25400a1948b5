"""Walls that a state bounces off."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Wall:
    """At an impact the velocity v becomes −restitution · v. With no velocity, it is a mirror."""

    state: int
    position: float
    side: int  # 1 if the state stays above the position, −1 if below
    velocity: int | None = None
    restitution: float = 1.0

    def behind(self, x: Tensor) -> Tensor:
        """Which of the states are on the wrong side."""
        return x[self.state] < self.position if self.side > 0 else x[self.state] > self.position

    def bounce(self, x: Tensor) -> Tensor:
        """Put back, in place, the paths that went through in the last step. Return which did."""
        hit = self.behind(x)
        if x.device.type == "cpu" and not hit.any():  # on a GPU this test would force a sync
            return hit
        x[self.state] -= (1 + self.restitution) * (x[self.state] - self.position) * hit
        if self.velocity is not None:
            velocity = x[self.velocity]
            x[self.velocity] = torch.where(hit, -self.restitution * velocity, velocity)
        return hit
