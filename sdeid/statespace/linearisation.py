"""The linear SDE that is nearest to a model over some points, and what follows from it exactly."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.sde.matrices import outer, stiffness

FORGOTTEN = 3e-4  # the share of an innovation's variance that may stem from the filter's start
LONGEST_MEMORY = 120  # rows


class Linearisation(NamedTuple):
    """dx = (b + A (x − x̄)) dt + g dW, with the means of f, of its slopes and of G."""

    drift: Tensor  # b
    jacobian: Tensor  # A
    covariance: Tensor  # G

    @classmethod
    def of(cls, sde: FittedSDE, points: Tensor, reach: Tensor) -> Linearisation:
        """The points are (variables, n). Slopes are taken over ± `reach` in each state."""
        f, g = sde.coefficients(points)
        shifts = torch.eye(len(points), len(reach)).to(points)[..., None] * reach[:, None]
        ahead, behind = (sde.ito_drift(points[:, None] + sign * shifts) for sign in (1, -1))
        return cls(f.mean(1), (ahead - behind).mean(2) / (2 * reach), outer(g).mean(2))

    def stationary(self, duration: float) -> Tensor:
        """The P with A P + P Aᵀ + G = 0. A is first damped, if it would not settle in this time."""
        one = torch.eye(len(self.drift)).to(self.drift)
        growth = float(torch.linalg.eigvals(self.jacobian.cpu()).real.max())
        a = (self.jacobian - max(0.0, growth + 0.1 / duration) * one).contiguous()
        lyapunov = torch.kron(a, one) + torch.kron(one, a)
        return torch.linalg.solve(lyapunov, -self.covariance.flatten()).view_as(a)

    def transition(self, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Over each step: the flow's matrix, where it takes x̄, and the covariance that the noise
        adds. Van Loan's (1978) exponential has a block that grows, so it is taken over a short
        time, which is then doubled."""
        d, a = (
            len(self.drift),
            pad(torch.cat([self.jacobian, self.drift[:, None]], 1), (0, 0, 0, 1)),
        )
        blocks = torch.block_diag(-a, a.T)
        blocks[:d, d + 1 : -1] = self.covariance
        size = float((stiffness(self.jacobian[..., None]) * steps.max()).nan_to_num(0, 0))
        doublings = math.ceil(math.log2(1 + size))
        whole = torch.linalg.matrix_exp(steps[:, None, None] / 2**doublings * blocks)
        flow = whole[:, d + 1 :, d + 1 :].mT
        added = flow @ whole[:, : d + 1, d + 1 :]
        for _ in range(doublings):
            flow, added = flow @ flow, added + flow @ added @ flow.mT
        return flow[:, :d, :d], flow[:, :d, d], added[:, :d, :d]

    def memory(self, start: Tensor, errors: Tensor, step: float) -> int:
        """The rows after which Kalman's filter, begun from this covariance, predicts as well as it
        ever will. The first states are recorded, with these variances of error."""
        flow, _, added = (own[0] for own in self.transition(errors.new_tensor([step])))
        seen = len(errors)
        covariance, variances = start, []
        for _ in range(2 * LONGEST_MEMORY):
            innovation = covariance[:seen, :seen] + errors.diag()
            variances.append(innovation.diagonal())
            if len(variances) > 3 and torch.allclose(
                variances[-1], variances[-3], FORGOTTEN / 30, 0
            ):
                break
            gain = flow @ torch.linalg.solve_ex(innovation, covariance[:seen])[0].T
            kept = torch.cat([flow[:, :seen] - gain, flow[:, seen:]], dim=1)
            covariance = kept @ covariance @ kept.T + gain * errors @ gain.T + added
        excess = ((torch.stack(variances) / variances[-1] - 1).abs() > FORGOTTEN).any(1)
        return min(LONGEST_MEMORY, 1 + max(excess.nonzero()[:, 0].tolist(), default=0))


def is_linear(sde: FittedSDE) -> bool:
    """Whether its formulas give a drift that is linear in the states, and a constant G."""
    structure = sde.structure
    plain = type(sde) is FieldModel and not structure.gradient
    return (
        plain
        and set(structure.known.values()) <= set(structure.states)
        and all(function.is_polynomial(1) for function in sde.drift_functions)
        and all(function.is_polynomial(0) for function in sde.noise_functions)
    )
