"""Derivatives in the states by automatic differentiation, for functions with no closed form."""

from collections.abc import Callable

import torch
from torch import Tensor

from sdeid.models.function import Orders


def state_derivatives(
    function: Callable[[Tensor], Tensor], x: Tensor, states: int, orders: Orders
) -> Tensor:
    """Of a function from (..., variables, n) to (..., outputs, n) that treats each point alone.

    The result has the layout of `Function.derivatives`. Order k costs states^(k − 1) backward
    passes, however many points there are.
    """

    def up_to(order: int, x: Tensor) -> list[Tensor]:
        if not order:
            return [function(x)]

        def highest(x: Tensor) -> tuple[Tensor, list[Tensor]]:
            *lower, last = up_to(order - 1, x)
            return last, lower

        last, pullback, lower = torch.func.vjp(highest, x, has_aux=True)  # type: ignore[misc]
        picks = torch.eye(last.shape[-2]).to(last)[..., None]
        rows = [pullback(pick.expand_as(last))[0][..., :states, :] for pick in picks]
        return [*lower, last, torch.cat(rows, dim=-2)]

    values = up_to(max(orders), x)
    return torch.cat([values[order] for order in orders], dim=-2)
