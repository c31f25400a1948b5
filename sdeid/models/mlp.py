"""`model=mlp`: a fully connected network."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.errors import require_count, unknown
from sdeid.models.autodiff import state_derivatives
from sdeid.models.function import Function, Orders

# The least log precision of a layer. A linear field draws a network towards tiny first weights and
# vast last ones, where the steps no longer converge.
LOOSEST = -5.0
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sin": torch.sin,
    "sigmoid": torch.sigmoid,
    **{
        name: getattr(torch.nn.functional, name)
        for name in ("elu", "gelu", "leaky_relu", "mish", "relu", "selu", "silu", "softplus")
    },
}


@dataclass(frozen=True, eq=False)
class Network(Function):
    """With one tanh layer, H = Σᵤ vᵤ tanh(wᵤ·x + bᵤ) has k-th derivative Σᵤ vᵤ wᵤ^⊗k tanh⁽ᵏ⁾.

    So a gradient or a Hessian costs one more matrix product, and training needs no nested autograd.
    Any other depth or activation takes them by automatic differentiation.
    """

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    activation: str

    gives_factor = True

    @property
    def terms(self) -> int:
        return max(self.widths)

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        return self._forward(self.theta, self.normalise(points), orders).view(-1, *points.shape[1:])

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        x = self.normalise(points).view(-1, *points.shape[1:]).transpose(0, 1)
        if orders == (0,) and self._closed_form:  # backpropagation, for all the rows at once
            (first, last), (bias, _) = self._layers(self.theta)
            hidden, outer = torch.tanh(first @ x + bias).mT, cotangent.movedim(3, 1) * self.scale
            inner = (outer @ last) * (1 - hidden**2)[:, :, None]
            layers = [(inner.flatten(2), x.mT), (outer.flatten(2), hidden)]
            rows = [part for delta, fed in layers for part in (delta.mT @ fed, delta.sum(1))]
            return torch.cat([part.view(*cotangent.shape[:2], -1) for part in rows], dim=2)
        # Each group gets its own copy of θ, so one backward pass gives a Jacobian row for all.
        theta = self.theta.expand(points.shape[1], -1).clone().requires_grad_()
        with torch.enable_grad():
            values = self._forward(theta, x, orders)
        rows = [
            torch.autograd.grad(values, theta, row, retain_graph=True)[0]
            for row in cotangent.unbind(1)
        ]
        return torch.stack(rows, dim=1)

    def hyperprior_features(self) -> tuple[Tensor, Tensor]:
        """One weight decay for each layer. Beyond one tanh layer the settings are log variances,
        which may only rise: Laplace's approximation would trade one layer against the next, and
        end with no weights at all."""
        sizes = torch.tensor([(a + 1) * b for a, b in itertools.pairwise(self.widths)])
        features = torch.eye(len(sizes)).repeat_interleave(sizes, dim=0).to(self.theta)
        if not self._closed_form:
            return -features, torch.zeros_like(self.settings)
        return features, torch.full_like(self.settings, LOOSEST)

    def randomised(self, generator: torch.Generator) -> Self:
        layers = [
            torch.randn((a + 1) * b, generator=generator) * (1.0 if i == 0 else 1 / math.sqrt(a))
            for i, (a, b) in enumerate(itertools.pairwise(self.widths))
        ]
        settings = torch.zeros_like(self.settings)
        if self._closed_form and (inputs := self.widths[0]) > 2:
            # With more inputs the units would begin saturated, so take LeCun's variance.
            # The last layer's prior makes up for the smaller slopes.
            layers[0] /= math.sqrt(inputs)
            settings = math.log(inputs) * settings.new_tensor([1, -1])
        return replace(self, theta=torch.cat(layers).to(self.theta), settings=settings)

    @property
    def _closed_form(self) -> bool:
        return len(self.widths) == 3 and self.activation == "tanh"

    def _layers(self, theta: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The weight matrices, and the biases as columns."""
        shapes = list(itertools.pairwise(self.widths))
        pieces = theta.split([size for a, b in shapes for size in (a * b, b)], dim=-1)
        matrices = [p.unflatten(-1, (b, a)) for p, (a, b) in zip(pieces[::2], shapes, strict=True)]
        return matrices, [piece[..., None] for piece in pieces[1::2]]

    def _forward(self, theta: Tensor, x: Tensor, orders: Orders) -> Tensor:
        """θ and x, (variables, n), may share leading axes."""
        if orders != (0,) and not self._closed_form:
            unit = self.half_width[:, None]

            def in_units(offsets: Tensor) -> Tensor:
                return self._forward(theta, offsets / unit, (0,))

            return state_derivatives(in_units, x * unit, self.states, orders)
        matrices, biases = self._layers(theta)
        affine = torch.addmm if theta.ndim == 1 else torch.baddbmm
        for matrix, bias in zip(matrices[:-1], biases, strict=False):
            x = ACTIVATIONS[self.activation](affine(bias, matrix, x))
        if orders == (0,):
            return affine(biases[-1], matrices[-1], x) * self.scale[:, None]

        w = (matrices[0] / self.half_width)[..., : self.states].mT
        factor, slope, rows = (
            matrices[-1] * self.scale,
            torch.addcmul(x.new_ones(()), x, x, value=-1),
            [],
        )
        for order in range(1, max(orders) + 1):
            factor = (factor[..., None, :] * w[..., None, :, :]).flatten(-3, -2)
            if order not in orders:
                continue
            if order == 1:
                rows.append(factor @ slope)
            elif order == 2:
                rows.append((-2 * factor) @ (x * slope))
            else:
                rows.append(factor @ (slope * (4 - 6 * slope)))
        return torch.cat(rows, dim=-2)


@dataclass(frozen=True)
class MLP:
    """`initialisation` is `scaled` (to the data's box and size), or as published, in raw units:
    `quadrature` (Cheng, Wang and Cao, Example 2) or `torch` (that of torch.nn.Linear). `xavier` is
    SPINODE's: Glorot's uniform weights and no biases, on standardised inputs."""

    width: int = 32
    depth: int = 1
    activation: str = "tanh"
    initialisation: str = "scaled"

    def __post_init__(self) -> None:
        require_count("model.width", self.width, most=1024)
        require_count("model.depth", self.depth, most=8)
        if self.activation not in ACTIVATIONS:
            raise unknown("model.activation", self.activation, ACTIVATIONS)
        if self.initialisation not in (choices := ("scaled", "quadrature", "torch", "xavier")):
            raise unknown("model.initialisation", self.initialisation, choices)

    def build(
        self, states: int, box: Tensor, scale: Tensor, generator: torch.Generator
    ) -> tuple[Network, ...]:
        widths = (box.shape[1], *[self.width] * self.depth, len(scale))
        settings = box.new_zeros(self.depth + 1)
        network = Network(states, box, scale, box.new_empty(0), settings, widths, self.activation)
        if self.initialisation == "scaled":
            return (network.randomised(generator),)
        pieces = []
        for a, b in itertools.pairwise(widths):
            if self.initialisation == "quadrature":
                pieces.append(torch.randn(a * b, generator=generator) * math.sqrt(2 / (a * b)))
                pieces.append(torch.randn(b, generator=generator) * math.sqrt(2 / self.width))
            elif self.initialisation == "xavier":
                weights = torch.nn.init.xavier_uniform_(torch.empty(b, a), generator=generator)
                pieces += [weights.flatten(), torch.zeros(b)]
            else:
                pieces.append((2 * torch.rand((a + 1) * b, generator=generator) - 1) / math.sqrt(a))
        theta = torch.cat(pieces).to(box)
        if self.initialisation == "xavier":  # a uniform variable's deviation is its half-width / √3
            return (replace(network, box=box.mean(0).lerp(box, 3**-0.5), theta=theta),)
        unit = torch.ones_like(box) * box.new_tensor([[-1.0], [1.0]])
        return (replace(network, box=unit, scale=torch.ones_like(scale), theta=theta),)

    def check(self, hamiltonian: bool) -> None:
        """A network can stand for any field or Hamiltonian."""
