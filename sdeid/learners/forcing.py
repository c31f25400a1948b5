"""Find that fitted forces are periodic in time. A few harmonics then replace a long series."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.learners.checked import Checked
from sdeid.learners.penalised import Solution, solve
from sdeid.learners.steps import Judged, judged
from sdeid.models.fields import box_on_circles
from sdeid.models.forced import ForcedModel
from sdeid.models.smooth import Series, Smooth
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt
from sdeid.optim.selector import Candidate, Selector
from sdeid.sde.boxes import volume_points

STATES, TIMES = 32, 256  # at which the fitted forces are sampled
CYCLES = 1.5, 30.0  # the range of the number of periods in the data's range of times
HARMONICS = 3
EXPLAINED = 0.9  # the share of the forces' variation in time that makes a period worth a fit


def with_period(
    fit: Checked,
    optimizer: LevenbergMarquardt,
    refined: Callable[[Solution], Checked],
    selector: Selector,
) -> Checked:
    """Offer forces that are a series in the states and in the phase. The evidence decides."""
    model = fit.model
    if not isinstance(model, ForcedModel) or not model.structure.timed:
        return fit
    energy, *forces = model.drift_functions
    series = [force for force in forces if isinstance(force, Series)]
    if series != forces or "forces" in model.structure.autonomous:
        return fit
    period, explained = _period(model)
    if not explained > EXPLAINED:
        return fit

    def periodic() -> Judged:
        epoch = float(model.box[:, -1].mean())
        structure = replace(model.structure, forcing=(period,), epoch=epoch, trend=False)
        box, family = box_on_circles(structure, series[0].box), Smooth(series[0].max_terms)
        scales = torch.cat([force.scale for force in series])
        waves = family.build(structure.dimension, box, scales, torch.Generator())
        start = replace(model, structure=structure, periodic=True)
        start = start.with_functions([energy, *waves], "drift")
        return judged(refined(solve(fit.regression.only("drift"), start, optimizer)), fit)

    candidate = Candidate(f"period {period:.5g}", fit.effective_dof, periodic)
    smooth = judged(fit, fit)
    return selector.select(smooth, lambda now: [candidate] if now is smooth else []).fit


def _period(model: ForcedModel) -> tuple[float, float]:
    """The period that best fits the forces' course in time, and the share that it explains.

    A periodogram gives the strongest wave, and a finer search with its harmonics settles it. The
    ends count for less, since a series is least sure there.
    """
    first, last = model.box[:, -1].tolist()
    inner = model.box[:, :-1].lerp(model.box[:, :-1].mean(0), 0.5)
    shares = (torch.arange(TIMES, dtype=torch.float64) + 0.5) / TIMES
    states = volume_points(inner, STATES)[..., None].expand(-1, -1, TIMES)
    points = torch.cat([states, (first + (last - first) * shares).expand(1, STATES, -1)])
    scales = torch.cat([force.scale for force in model.drift_functions[1:]]).cpu()
    courses = (model.force_field(points) / scales[:, None, None]).flatten(0, 1).T
    roots = torch.sin(math.pi * shares)[:, None] ** 0.25
    courses = (courses - courses.mean(0)) * roots

    def misses(cycles: Tensor, harmonics: int) -> Tensor:
        phases = math.tau * cycles[:, None, None] * shares[:, None] * torch.arange(1, harmonics + 1)
        waves = torch.cat([torch.ones_like(phases[..., :1]), phases.cos(), phases.sin()], dim=2)
        fitted = torch.linalg.qr(waves * roots).Q.mT @ courses
        return 1 - fitted.square().sum((1, 2)) / courses.square().sum()

    rough = torch.arange(*CYCLES, 0.05, dtype=torch.float64)
    fine = rough[misses(rough, 1).argmin()] + torch.linspace(-0.1, 0.1, 401, dtype=torch.float64)
    least, best = misses(fine, HARMONICS).min(0)
    return (last - first) / float(fine[best]), 1 - float(least)
