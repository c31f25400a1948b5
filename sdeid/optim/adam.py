"""Adam, for the published training schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sdeid.errors import SdeidError, require_count, require_positive
from sdeid.resources import chunks, parallel_sum

ANNEALED = 5e-3  # a share of the first rate, between its second fall and its third
MOST_OVERRUN = 20  # times the epochs

# The summed loss of the selected items, as a differentiable function of the parameters.
Loss = Callable[[Tensor, slice | Tensor], Tensor]


@dataclass(frozen=True)
class Adam:
    """Minimise the mean of a loss over items, on all of them at once or in shuffled batches.

    With `patience`, the rate falls tenfold whenever the loss has not improved for so many epochs.
    Training then goes on past `epochs` until the rate has fallen three times.
    """

    epochs: int = 1000
    learning_rate: float = 1e-3
    batch_size: int | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        require_count("optimizer.epochs", self.epochs)
        require_positive("optimizer.learning_rate", self.learning_rate)
        if self.batch_size is not None:
            require_count("optimizer.batch_size", self.batch_size)
        if self.patience is not None:
            require_count("optimizer.patience", self.patience)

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
        schedule = ReduceLROnPlateau(optimizer, patience=self.patience or 0, eps=0)

        def differentiate(part: slice | Tensor) -> tuple[Tensor, Tensor]:
            leaf = theta.detach().requires_grad_()
            value = loss(leaf, part)
            return value.detach(), torch.autograd.grad(value, leaf)[0]

        for epoch in range(self.epochs * (MOST_OVERRUN if self.patience else 1)):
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
            if self.patience:
                schedule.step(mean)
                annealed = schedule.get_last_lr()[0] < ANNEALED * self.learning_rate
                if annealed and epoch + 1 >= self.epochs:
                    break
        return theta

    def _batches(
        self, items: int, chunk: int, generator: torch.Generator, device: torch.device
    ) -> list[tuple[list[slice | Tensor], int]]:
        if self.batch_size is None:
            return [(list(chunks(items, chunk, device)), items)]
        order = torch.randperm(items, generator=generator).to(device)
        return [([batch], len(batch)) for batch in order.split(self.batch_size)]
