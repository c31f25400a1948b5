"""Figures that set one or several fitted models beside the true system."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from sdeid.analysis.errors import aligned_hamiltonians
from sdeid.report import predictions, style
from sdeid.report.view import View
from sdeid.sde.base import SDE
from sdeid.sde.boxes import grid

MAX_PANELS = 4  # states or variables shown side by side


@dataclass(frozen=True)
class Comparison:
    true: SDE
    models: dict[str, SDE]
    view: View
    seed: int

    def figures(self) -> Iterator[tuple[str, Figure]]:
        if self._hamiltonian_models:
            yield "hamiltonians", self._hamiltonians()
            yield "gradients", self._gradients()
        if len(self._hamiltonian_models) < len(self.models):
            yield "coefficients", self._coefficients()
        yield "paths", predictions.paths_figure(self.true, self.models, self.view, self.seed)
        if self.view.cloud:
            yield (
                "densities",
                predictions.cloud_figure(self.true, self.models, self.view, self.seed),
            )

    @property
    def _hamiltonian_models(self) -> dict[str, SDE]:
        return {name: sde for name, sde in self.models.items() if sde.structure.hamiltonian}

    def _hamiltonians(self) -> Figure:
        """On the plane of the first momentum and position, through the region's centre."""
        plane = [0, self.true.structure.dimension // 2]
        mesh = grid(self.view.region[:, plane], 41)
        points = self.view.region.mean(0)[:, None, None].repeat(1, *mesh.shape[1:])
        points[plane] = mesh
        columns: list[tuple[str, Tensor, str]] = []
        for name, model in self._hamiltonian_models.items():
            truth, learnt = aligned_hamiltonians(self.true, model, self.view.region, points)
            columns = columns or [("true", truth, "viridis")]
            if len(self.models) == 1:
                columns.append(("learnt", learnt, "viridis"))
            columns.append((f"|error|, {name}", (learnt - truth).abs(), "magma"))
        figure, axes = style.panels(len(truth), len(columns))
        names = [self.true.structure.states[j] for j in plane]
        for column, (title, values, colours) in zip(axes.T, columns, strict=True):
            for k, panel in enumerate(column):
                scale = truth[k] if colours == "viridis" else values[k]
                levels = MaxNLocator(12).tick_values(float(scale.min()), float(scale.max()))
                shown = values[k].clamp(levels[0], levels[-1])
                shading = panel.contourf(*mesh, shown, levels=levels, cmap=colours)
                figure.colorbar(shading, ax=panel, format="%.2g")
                panel.set(title=f"H{k}: {title}", xlabel=names[0], ylabel=names[1])
        return figure

    def _cuts(self, variables: int) -> Tensor:
        """Lines across the domain along each variable, through the start: (variables, cut, n)."""
        low, high = self.true.box
        count = min(variables, MAX_PANELS)
        points = self.view.start.clamp(low, high)[:, None, None].repeat(1, count, 101)
        for j in range(count):
            points[j, j] = torch.linspace(low[j], high[j], 101)
        return points

    def _gradients(self) -> Figure:
        points = self._cuts(self.true.structure.dimension)
        along = points.diagonal().T
        curves = {}
        for name, model in self._hamiltonian_models.items():
            values = aligned_hamiltonians(self.true, model, self.view.region, points)
            curves["true"], curves[name] = (value.diff() / along.diff() for value in values)
        states = self.true.structure.states
        labels = [[f"∂H{k}/∂{x}" for x in states] for k in range(1 + self.true.structure.noises)]
        return self._curves((along[:, 1:] + along[:, :-1]) / 2, curves, labels)

    def _coefficients(self) -> Figure:
        structure = self.true.structure
        points = self._cuts(len(structure.variables))
        states = structure.states[:MAX_PANELS]
        curves = {}
        for name, sde in {"true": self.true, **self.models}.items():
            f, g = sde.coefficients(points)
            curves[name] = torch.cat([f[:MAX_PANELS], g.norm(dim=1)[:MAX_PANELS]])
        titles = [f"drift of {x}" for x in states]
        titles += [f"noise of {x}, √G" for x in states] if structure.noises else []
        labels = [[title] * points.shape[1] for title in titles]
        return self._curves(points.diagonal().T, curves, labels)

    def _curves(self, along: Tensor, curves: dict[str, Tensor], labels: list[list[str]]) -> Figure:
        """One panel for each quantity and cut; a curve holds (quantities, cuts, n)."""
        figure, axes = style.panels(len(labels), len(along))
        truth = curves["true"]
        sizes = truth.nan_to_num().abs().amax((1, 2))
        for k, row in enumerate(axes):
            size = float(sizes[k] or sizes.max() / 20)
            for j, panel in enumerate(row):
                for values, look in zip(curves.values(), style.looks(curves), strict=True):
                    panel.plot(along[j], values[k, j], **look)
                low, high = panel.get_ylim()  # a flat curve should look flat
                margin = max(0, size / 5 - (high - low)) / 2
                name = self.true.structure.variables[j]
                panel.set(xlabel=name, ylabel=labels[k][j], ylim=(low - margin, high + margin))
        style.legend(figure)
        return figure
