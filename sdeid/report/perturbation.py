"""What perturbed starts do to a cloud's moments: Figure 9(a) of the few-shot paper."""

from dataclasses import replace

from matplotlib.figure import Figure
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.moments import Moments
from sdeid.data.observe import observe
from sdeid.figures import style
from sdeid.sde.base import SDE
from sdeid.sde.simulation import Simulator

PATHS, STEPS = 10_000, 25


def moments_figure(
    true: SDE, start: Tensor, horizon: float, perturbation: float, seed: int
) -> Figure:
    """Each state's mean and variance over the horizon, from one start, exact and perturbed."""
    design = Design(paths=PATHS, horizon=horizon, reduced=True).evenly(STEPS)
    states = true.structure.states[: style.MAX_STATES]
    figure, axes = style.panels(2, len(states), widen=1 if len(states) > 1 else 1.4)
    looks = style.looks(["exact start", f"perturbed by {perturbation:g}"])
    for deviation, look in zip((0.0, perturbation), looks, strict=True):
        perturbed = replace(design, perturbation=deviation)
        data = observe(true, start[:, None], perturbed, Simulator(), (seed,))
        assert isinstance(data, Moments)
        for j, (name, (mean, variance)) in enumerate(zip(states, axes.T, strict=True)):
            mean.plot(data.times, data.means[j, 0], **look)
            variance.plot(data.times, data.covariances[j, j, 0], **look)
            mean.set(xlabel="time", ylabel=f"mean of {name}")
            variance.set(xlabel="time", ylabel=f"variance of {name}")
    style.legend(figure)
    return figure
