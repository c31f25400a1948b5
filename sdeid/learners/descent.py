"""Run Adam on a learner's published losses."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.learners.checked import Checked
from sdeid.learners.equations import Equations, Progress, PublishedLoss
from sdeid.models.fitted import FittedSDE, Part
from sdeid.optim.adam import Adam

CHUNK_POINTS = 45000


def descend(
    equations: Equations,
    model: FittedSDE,
    optimizer: Adam,
    generator: torch.Generator,
    report: Callable[[Progress], None],
) -> Progress:
    """Train in single precision and return the last epoch's model, as the papers do."""
    if model.structure.timed:
        times = model.box[:, -1]
        if torch.finfo(torch.float32).eps * times.abs().max() > 1e-3 * times.diff():
            raise SdeidError(
                "Adam trains in single precision, which cannot tell these times apart. "
                "Use optimizer=lm, or count the time from nearer the data."
            )
    if not model.linear_noise:  # g = 0 is a saddle point, which a gradient never leaves
        noise = [f if f.theta.any() else f.randomised(generator) for f in model.noise_functions]
        model = model.with_functions(noise, "noise")
    model, last = equations.for_descent(model), math.inf

    def train(model: FittedSDE, part: Part, published: PublishedLoss) -> FittedSDE:
        single = model.to(equations.points.device, torch.float32)
        best, lowest = model, math.inf

        def loss(theta: Tensor, items: slice | Tensor) -> Tensor:
            return published(single.with_theta(theta, part), items)

        def record(theta: Tensor, value: float) -> None:
            nonlocal best, lowest, last
            if (last := value) < lowest:
                best, lowest = model.with_theta(theta.double(), part), value
            report(Progress("adam", value, best))

        chunk = CHUNK_POINTS // equations.points_an_item
        theta = optimizer.minimise(
            loss, single.theta(part), equations.items, chunk, generator, record
        )
        return model.with_theta(theta.double(), part)

    for part, published in equations.schedule():
        model = train(model, part, published)
    checked = Checked(equations, model, 0, equations.mismatch(model))
    return checked.finished()._replace(loss=last, misfit=None)
