"""The long-time figures: models beside the true system."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from sdeid.analysis.long_time import LongTime, Section
from sdeid.chance import Z95
from sdeid.figures import layout, style


def figures(experiments: LongTime, names: list[str]) -> Iterator[tuple[str, Figure]]:
    """`names` are those of the SDEs, the true one's first."""
    structure = experiments.sdes[0].structure
    if structure.hamiltonian:
        yield "energy", _energy(experiments, names)
        yield "symplectic", _defect(experiments, names)
    if section := experiments.section():
        yield "poincare", _section(section, names, structure.states)


def _energy(experiments: LongTime, names: list[str]) -> Figure:
    times, means, errors = experiments.energy()
    figure, ((panel,),) = layout.panels(1, 1, widen=1.7)
    for mean, error, look in zip(means, Z95 * errors, style.looks(names), strict=True):
        panel.plot(times, mean, **look)
        panel.fill_between(times, mean - error, mean + error, color=look["color"], alpha=0.12, lw=0)
    panel.set(xlabel="t", ylabel="mean of the true H0")
    style.legend(figure)
    return figure


def _defect(experiments: LongTime, names: list[str]) -> Figure:
    times, defects = experiments.symplectic_defect()
    figure, ((panel,),) = layout.panels(1, 1, widen=1.7)
    for defect, look in zip(defects, style.looks(names), strict=True):
        panel.plot(times[1:], defect[1:], **look)
    panel.set(xlabel="t", ylabel="‖MᵀJM − J‖ / ‖J‖")
    style.log_axis(panel.yaxis)
    style.legend(figure)
    return figure


def _section(section: Section, names: list[str], states: tuple[str, ...]) -> Figure:
    columns = min(len(names), style.MAX_STATES)
    figure, axes = style.panels(-(-len(names) // columns), columns, widen=1.15, heighten=1.3)
    x, y = (states[j] for j in section.axes)
    for panel, name, points, orbits in zip(
        axes.flat, names, section.points, section.orbits, strict=False
    ):
        colours = [style.COLOURS[k % len(style.COLOURS)] for k in orbits.tolist()]
        panel.scatter(*points, c=colours, s=4, linewidths=0)
        panel.set(title=name, xlabel=x, ylabel=y)
        panel.sharex(axes[0, 0])
        panel.sharey(axes[0, 0])
    for panel in axes.flat[len(names) :]:
        panel.set_visible(False)
    figure.suptitle(section.plane, fontsize=10)
    return figure
