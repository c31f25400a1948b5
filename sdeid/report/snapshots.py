"""Snapshots beside the course that a model predicts from the first of them."""

from matplotlib.figure import Figure

from sdeid.chance import Z95
from sdeid.data.snapshots import Snapshots
from sdeid.figures import style
from sdeid.learners.snapshots import course
from sdeid.models.fitted import FittedSDE


def snapshots_figure(model: FittedSDE, data: Snapshots, labels: dict[str, str]) -> Figure:
    """A colour for each population; only the first few are shown."""
    states, d = model.structure.states[: style.MAX_STATES], model.structure.dimension
    figure, axes = style.panels(2, len(states), widen=1.15)
    owners, errors = data.first.cumsum(0) - 1, data.errors.diagonal(dim1=1, dim2=2).T.sqrt()
    for number, colour in zip(range(int(data.first.sum())), style.COLOURS, strict=False):
        own = (owners == number).nonzero()[:, 0]
        if len(own) < 2:
            continue
        times, look = data.times[own], style.DATA | {"color": colour}
        predicted = course(model, data, int(own[0]), float(times[-1]))
        for j, (name, (upper, lower)) in enumerate(zip(states, axes.T, strict=True)):
            row = d + j * (j + 3) // 2
            deviations = data.moments[row, own].sqrt()
            upper.errorbar(times, data.moments[j, own], Z95 * errors[j, own], **look)
            bars = (Z95 * errors[row, own] / (2 * deviations)).nan_to_num(0, 0)
            lower.errorbar(times, deviations, bars, **look)
            upper.plot(predicted.times, predicted.means[j], color=colour, linewidth=1)
            lower.plot(predicted.times, predicted.deviations[j], color=colour, linewidth=1)
            upper.set(xlabel="t", ylabel=f"mean of {labels[name]}")
            lower.set(xlabel="t", ylabel=f"deviation of {labels[name]}")
    return figure
