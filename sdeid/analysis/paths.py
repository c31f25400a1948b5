"""Paths of a fitted SDE and of the true one under the same noise."""

import math

import torch
from torch import Tensor

from sdeid.analysis.errors import noise_rotation
from sdeid.sde.base import SDE
from sdeid.sde.boxes import volume_points
from sdeid.sde.simulation import Simulator, wiener

FEWEST_TIMES, MOST_TIMES = 150, 2000


class Aligned(SDE):
    """The fitted SDE with its noises rotated, at each point, towards the true ones.

    G, and so the law of the paths, is unchanged. Only the pairing with a given Wiener path is set.
    """

    def __init__(self, fitted: SDE, true: SDE) -> None:
        self._fitted, self._true = fitted, true
        self.structure, self.box = true.structure, true.box

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        f, g = self._fitted.coefficients(points)
        if not g.numel():
            return f, g
        fitted, true = (
            noise.nan_to_num(0, 0, 0).movedim((1, 0), (-2, -1))
            for noise in (g, self._true.coefficients(points)[1])
        )
        return f, (fitted.mT @ noise_rotation(fitted, true)).movedim((-2, -1), (0, 1))


def same_noise_paths(
    true: SDE, models: list[SDE], starts: Tensor, duration: float, seed: int
) -> tuple[Tensor, Tensor]:
    """The elapsed times, and the paths from `starts`, (variables, n), of the true SDE and then of
    each model: (1 + models, times, d, n). A path that diverges ends in NaN."""
    step = Simulator("rk4").suited_to(true, starts, [0, duration]).step
    assert step
    step *= 1 if true.structure.noises else 3  # without noise the scheme is of fourth order
    count = min(max(FEWEST_TIMES, math.ceil(duration / step)), MOST_TIMES)
    times = torch.linspace(0, duration, count + 1, dtype=torch.float64)

    def walk(sde: SDE) -> Tensor:
        draw = wiener(true.structure.noises, starts, seed)
        rotation = torch.eye(true.structure.noises).to(starts)
        if sde is not true and sde.structure.hamiltonian:  # one rotation serves everywhere
            points = volume_points(true.box)
            fields = (x.coefficients(points)[1].transpose(0, 1).flatten(1) for x in (sde, true))
            rotation = noise_rotation(*fields)
        elif sde is not true:
            sde = Aligned(sde, true)
        states = Simulator("rk4", step).walk(
            sde, starts, times.tolist(), lambda h: rotation @ draw(h)
        )
        return torch.stack(list(states))

    with torch.inference_mode():
        return times, torch.stack([walk(sde) for sde in (true, *models)])
