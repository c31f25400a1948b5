"""A model's predictions beside a simulator's paths from held-out starts."""

from matplotlib.figure import Figure

from sdeid.analysis.held_out import HeldOut
from sdeid.chance import Z95
from sdeid.figures import style


def held_out_figure(held_out: HeldOut, states: tuple[str, ...]) -> Figure:
    states, paths = states[: style.MAX_STATES], held_out.paths[0]
    figure, axes = style.panels(2 if paths > 1 else 1, len(states))
    for j, (name, column) in enumerate(zip(states, axes.T, strict=True)):
        deviations = held_out.covariances[:, j, j].sqrt()
        quantities = (
            (f"mean change of {name}", held_out.means[:, j], deviations[0] / paths**0.5),
            (f"deviation of {name}", deviations, deviations[0] / (2 * paths) ** 0.5),
        )
        for panel, (title, (observed, predicted), error) in zip(column, quantities, strict=False):
            panel.errorbar(predicted, observed, Z95 * error, **style.DATA)
            ends = [float(end) for end in observed.aminmax()]
            panel.plot(ends, ends, **style.GUIDE)
            panel.set(title=title, xlabel="predicted", ylabel="observed")
            panel.locator_params(nbins=4)
    return figure
