"""A user's torch module as a function of a fitted SDE."""

from __future__ import annotations

import copy
import math
import threading
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sdeid.errors import SdeidError, described
from sdeid.models.autodiff import state_derivatives
from sdeid.models.function import Function, Orders
from sdeid.sde.boxes import volume_points
from sdeid.sde.matrices import lower_triangle, outer

PROBES = 7  # points at which a module is tried; unlike any usual number of columns
JITTER = 0.1  # of a restart, as a share of each tensor's RMS value


class Copies(threading.local):
    """A module for each thread, device and precision. A functional call swaps its parameters in
    place, so threads cannot share one."""

    def __init__(self, module: nn.Module) -> None:
        self.original = module
        self._copies: dict[tuple[torch.device, torch.dtype], nn.Module] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self.original,)

    def like(self, values: Tensor) -> nn.Module:
        key = values.device, values.dtype
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = copy.deepcopy(self.original).to(*key)
        return self._copies[key]


@dataclass(frozen=True, eq=False)
class ModuleFunction(Function):
    """θ is the module's parameters that require a gradient. It takes points as (n, variables), in
    the user's units. As the diffusion it returns g, or g's diagonal, and the function is G.

    A file holds the numbers and no code, so a loaded one has no module until `attached`.
    """

    role: str  # the model's key, such as "drift" or "noise_hamiltonians[0]"
    name: str  # of the class, for messages only
    arguments: dict[str, Any]  # of its constructor, where they are known and plain
    layout: dict[str, list[int]]  # the shape of each entry of its state_dict
    trained: tuple[str, ...]
    state: Tensor  # that state_dict before the fit, flattened
    probe: Tensor  # its outputs then, which tell whether another module computes the same
    module: Copies | None = field(default=None, metadata={"saved": False})

    @classmethod
    def of(
        cls,
        module: nn.Module,
        role: str,
        arguments: dict[str, Any],
        states: int,
        box: Tensor,
        outputs: int,
    ) -> ModuleFunction:
        module = copy.deepcopy(module).to("cpu", torch.float64).eval()
        own = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
        if not own:
            raise SdeidError(
                f"The module for {role} has no parameters to train. Give it an nn.Parameter that "
                "requires a gradient."
            )
        state = module.state_dict()
        theta, flat = (torch.cat([v.flatten().double() for v in x.values()]) for x in (own, state))
        numbers = box.new_ones(outputs), theta.to(box), box.new_zeros(len(own))
        layout = {name: list(value.shape) for name, value in state.items()}
        origin, weights = (role, type(module).__name__, arguments), (layout, tuple(own), flat)
        function = cls(states, box, *numbers, *origin, *weights, box.new_empty(0), Copies(module))
        return replace(
            function, settings=function.hyperprior_features()[1], probe=function._tried()
        )

    def attached(self, module: nn.Module) -> Self:
        """With a copy of the caller's module, which must be of the kind that was trained."""
        module = copy.deepcopy(module).to("cpu", torch.float64).eval()
        remedy = f"Give a {self.name}, built with the arguments that it was trained with."
        if {k: list(v.shape) for k, v in module.state_dict().items()} != self.layout:
            raise SdeidError(f"The module for {self.role} has other parameters. {remedy}")
        module.load_state_dict(self._unflattened(self.state, tuple(self.layout)))
        function = replace(self, module=Copies(module))
        miss = replace(function, theta=self._initial)._tried() - self.probe
        if miss.norm() > 1e-5 * self.probe.norm():
            raise SdeidError(f"The module for {self.role} computes something else. {remedy}")
        return function

    def fitted_module(self) -> nn.Module:
        """A copy with the fitted parameters."""
        assert self.module
        module = copy.deepcopy(self.module.original)
        module.load_state_dict(self._unflattened(self.theta, self.trained), strict=False)
        return module

    @property
    def terms(self) -> int:
        return max(size for shape in self.layout.values() for size in (1, *shape))

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        return self._values(self.theta, points.flatten(1), orders).reshape(-1, *points.shape[1:])

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        def of_group(x: Tensor, rows: Tensor) -> Tensor:
            pull = torch.func.vjp(lambda theta: self._values(theta, x, orders), self.theta)[1]
            return torch.stack([pull(row)[0] for row in rows])

        try:
            return torch.func.vmap(of_group, in_dims=(1, 0))(points, cotangent)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise SdeidError(
                f"torch.vmap cannot batch the module for {self.role} ({described(error)}). Avoid "
                ".item() and branches on values, or train it with optimizer=adam."
            ) from error

    def hyperprior_features(self) -> tuple[Tensor, Tensor]:
        """One log variance for each tensor of parameters. As in a deep `Network` it may only rise,
        from 1, or from the size of the user's initial values if that is more."""
        return -self._membership, self._initial_variances.clamp_min(1).log()

    def zeroed(self) -> Self:
        return replace(self, scale=torch.zeros_like(self.scale))

    def randomised(self, generator: torch.Generator) -> Self:
        """Near the user's own start."""
        initial, variances = self._initial, self._initial_variances
        noise = torch.randn(len(initial), generator=generator).to(initial)
        theta = initial + JITTER * noise * (
            self._membership @ variances.where(variances > 0, 1).sqrt()
        )
        settings = self.hyperprior_features()[1]
        return replace(self, theta=theta, settings=settings, scale=torch.ones_like(self.scale))

    @property
    def _initial(self) -> Tensor:
        state = self._unflattened(self.state, tuple(self.layout))
        return torch.cat([state[name].flatten() for name in self.trained]).to(self.theta)

    @property
    def _membership(self) -> Tensor:
        """Which tensor each parameter belongs to, (parameters, tensors)."""
        sizes = torch.tensor([math.prod(self.layout[name]) for name in self.trained])
        return torch.eye(len(sizes)).repeat_interleave(sizes, dim=0).to(self.theta)

    @property
    def _initial_variances(self) -> Tensor:
        return self._initial.square() @ self._membership / self._membership.sum(0)

    def _unflattened(self, values: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        pieces = values.split([math.prod(self.layout[name]) for name in names])
        return {k: piece.view(self.layout[k]) for k, piece in zip(names, pieces, strict=True)}

    def _values(self, theta: Tensor, points: Tensor, orders: Orders) -> Tensor:
        assert self.module
        module, parameters = self.module.like(theta), self._unflattened(theta, self.trained)

        def forward(x: Tensor) -> Tensor:
            rows = x.T.clone(memory_format=torch.contiguous_format)  # it may work in place
            output = torch.func.functional_call(module, parameters, (rows,))
            return self._as_rows(output, len(rows)) * self.scale[:, None]

        return state_derivatives(forward, points[: self.box.shape[1]], self.states, orders)

    def _as_rows(self, output: Any, count: int) -> Tensor:
        size, is_noise = len(self.scale), self.role == "diffusion"
        size = math.isqrt(2 * size) if is_noise else size
        shape = tuple(output.shape) if isinstance(output, Tensor) else None
        if shape == (count, size) or (size == 1 and shape == (count,)):
            output = output.reshape(count, size)
            output = torch.diag_embed(output) if is_noise else output
        elif not (is_noise and shape and len(shape) == 3 and shape[:2] == (count, size)):
            wanted = f"(n, {size}) or (n, {size}, noises)" if is_noise else f"(n, {size})"
            raise SdeidError(
                f"For n = {count} points, the module for {self.role} returned "
                f"{shape or type(output).__name__}. Return a tensor of shape {wanted}."
            )
        values = output.movedim(0, -1)
        return lower_triangle(outer(values)) if is_noise else values

    def _tried(self) -> Tensor:
        points = volume_points(self.box.cpu(), PROBES).to(self.theta)
        try:
            values, first = (self.derivatives(x, (0,)) for x in (points, points[:, :2]))
        except SdeidError:
            raise
        except Exception as error:
            raise SdeidError(
                f"The module for {self.role} raised {described(error)}. It must take one float64 "
                f"tensor of shape (n, {len(points)}): the states, then any inputs, then any time."
            ) from error
        if not values.isfinite().all():
            raise SdeidError(
                f"The module for {self.role} returns NaN or infinity within the data's range. "
                "Correct it, or its initial parameters."
            )
        if (first - values[:, :2]).norm() > 1e-6 * values.norm():
            raise SdeidError(
                f"The module for {self.role} is random, or mixes its rows. Make each row of its "
                "output a function of that row of its input."
            )
        return values
