"""Adam, for the published training schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.errors import SdeidError, require_count, require_positive
from sdeid.resources import chunks, parallel_sum

# The summed loss of the selected items, as a differentiable function of the parameters.
Loss = Callable[[Tensor, slice | Tensor], Tensor]


@dataclass(frozen=True)
class Adam:
    """Minimise the mean of a loss over items, on all of them at once or in shuffled batches."""

    epochs: int = 1000
    learning_rate: float = 1e-3
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_count("optimizer.epochs", self.epochs)
        require_positive("optimizer.learning_rate", self.learning_rate)
        if self.batch_size is not None:
            require_count("optimizer.batch_size", self.batch_size)

    def minimise(
        self,
        loss: Loss,
        theta: Tensor,
        items: int,
        chunk: int,
        generator: torch.Generator,
        report: Callable[[Tensor, float], None],
    ) -> Tensor:
        """A full batch is differentiated `chunk` items at a time, so that it stays in cache."""
        theta = theta.clone()
        optimizer = torch.optim.Adam([theta], lr=self.learning_rate)

        def differentiate(part: slice | Tensor) -> tuple[Tensor, Tensor]:
            leaf = theta.detach().requires_grad_()
            value = loss(leaf, part)
            return value.detach(), torch.autograd.grad(value, leaf)[0]

        for epoch in range(self.epochs):
            before, total = theta.clone(), theta.new_zeros(())
            for parts, size in self._batches(items, chunk, generator, theta.device):
                value, gradient = parallel_sum(differentiate, parts, theta.device)
                total, theta.grad = total + value, gradient / size
                optimizer.step()
            mean = float(total) / items
            if not math.isfinite(mean + float(theta.sum())):
                raise SdeidError(
                    f"The fit diverged in epoch {epoch + 1}. "
                    f"Set optimizer.learning_rate below {self.learning_rate:g}."
                )
            report(before, mean)
        return theta

    def _batches(
        self, items: int, chunk: int, generator: torch.Generator, device: torch.device
    ) -> list[tuple[list[slice | Tensor], int]]:
        if self.batch_size is None:
            return [(list(chunks(items, chunk, device)), items)]
        order = torch.randperm(items, generator=generator).to(device)
        return [([batch], len(batch)) for batch in order.split(self.batch_size)]
