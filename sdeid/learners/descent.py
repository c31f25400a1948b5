"""Run Adam on a learner's published loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sdeid.learners.equations import Equations, Progress
from sdeid.models.function import Family
from sdeid.optim.adam import Adam

CHUNK_POINTS = 45000


def descend(
    equations: Equations,
    family: Family,
    optimizer: Adam,
    generator: torch.Generator,
    report: Callable[[Progress], None],
) -> Progress:
    """Train in single precision and return the last epoch's model, as the papers do."""
    model = equations.new_model(family, generator)
    if not model.linear_noise:  # g = 0 is a saddle point, which a gradient never leaves
        noise = [f if f.theta.any() else f.randomised(generator) for f in model.noise_functions]
        model = model.with_functions(noise, "noise")
    single = model.to(equations.points.device, torch.float32)
    best, lowest, last = model, math.inf, math.inf

    def loss(theta: Tensor, items: slice | Tensor) -> Tensor:
        return equations.published_loss(single.with_theta(theta), items)

    def record(theta: Tensor, value: float) -> None:
        nonlocal best, lowest, last
        if (last := value) < lowest:
            best, lowest = model.with_theta(theta.double()), value
        report(Progress("adam", value, best))

    chunk = CHUNK_POINTS // equations.points_an_item
    theta = optimizer.minimise(loss, single.theta(), equations.items, chunk, generator, record)
    return Progress("adam", last, model.with_theta(theta.double()))
