"""Figures that set one or several fitted models beside the true system."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from sdeid.analysis.errors import aligned_hamiltonians
from sdeid.analysis.long_time import LongTime
from sdeid.figures import layout, style
from sdeid.report import long_time, predictions
from sdeid.report.view import View
from sdeid.sde.base import SDE
from sdeid.sde.boxes import grid
from sdeid.sde.views import comparable, completed


@dataclass(frozen=True)
class Comparison:
    true: SDE
    models: dict[str, SDE]
    view: View
    seed: int

    def figures(self) -> Iterator[tuple[str, Figure]]:
        true, *models = comparable(self.true, *self.models.values())
        start = torch.cat([self.view.start, true.box[0, len(self.view.start) :]])
        view = replace(self.view, region=completed(self.view.region, true.box), start=start)
        return Comparison(
            true, dict(zip(self.models, models, strict=True)), view, self.seed
        )._figures()

    def _figures(self) -> Iterator[tuple[str, Figure]]:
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
        if (view := self.view).long_time != 0:
            sdes = [self.true, *self.models.values()]
            experiments = LongTime(sdes, view.start, view.long_time, view.period, self.seed)
            yield from long_time.figures(experiments, ["true", *self.models])

    @property
    def _hamiltonian_models(self) -> dict[str, SDE]:
        return {name: sde for name, sde in self.models.items() if sde.structure.hamiltonian}

    def _hamiltonians(self) -> Figure:
        """Each on the plane of a momentum and its position, through the region's centre."""
        region, half = self.view.region, self.true.structure.dimension // 2
        planes = [[j, half + j] for j in range(half)]
        points = region.mean(0)[:, None, None, None].repeat(1, half, 41, 41)
        for j, plane in enumerate(planes):
            points[plane, j] = grid(region[:, plane], 41)
        learnt = {}
        for name, model in self._hamiltonian_models.items():
            truth, learnt[name] = aligned_hamiltonians(self.true, model, region, points)
        fields = {"true": truth} | ({"learnt": learnt[name]} if len(self.models) == 1 else {})
        errors = {f"|error|, {name}": (values - truth).abs() for name, values in learnt.items()}
        figure, axes = style.panels(len(truth), len(fields) + len(errors))
        for k, row in enumerate(axes):
            j = int(truth[k].flatten(1).std(1).argmax())  # on another plane it may be flat
            x, y = (self.true.structure.states[i] for i in planes[j])
            # One scale for all the models, so that their colours compare.
            worst = max(float(values[k, j].nan_to_num(0, 0).max()) for values in errors.values())
            low, high = (float(end) for end in truth[k, j].aminmax())
            for panel, (title, values) in zip(row, (fields | errors).items(), strict=True):
                ends = (low, max(high, low + worst)) if title in fields else (0, worst)
                levels = MaxNLocator(12).tick_values(*ends)
                shading = panel.contourf(
                    *points[planes[j], j],
                    values[k, j].clamp(levels[0], levels[-1]),
                    levels=levels,
                    cmap="viridis" if title in fields else "magma",
                )
                figure.colorbar(shading, ax=panel, format="%.4g")
                panel.locator_params(nbins=4)
                panel.set(title=f"H{k}: {title}", xlabel=x, ylabel=y)
        if self.true.structure.timed:
            figure.supxlabel(f"At t = {float(region[:, -1].mean()):.10g}")
        return figure

    @property
    def _crossing(self) -> Tensor:
        """The point through which the cuts pass."""
        return self.view.start.clamp(*self.true.box)

    def _cuts(self, variables: int) -> Tensor:
        """Lines across the domain along each variable, through the start: (variables, cut, n)."""
        low, high = self.true.box
        count = min(variables, style.MAX_STATES)
        points = self._crossing[:, None, None].repeat(1, count, 101)
        for j in range(count):
            points[j, j] = torch.linspace(low[j], high[j], 101, dtype=points.dtype)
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
        states = structure.states[: style.MAX_STATES]
        curves = {}
        for name, sde in {"true": self.true, **self.models}.items():
            f, g = sde.coefficients(points)
            curves[name] = torch.cat([f[: style.MAX_STATES], g.norm(dim=1)[: style.MAX_STATES]])
        titles = [f"drift of {x}" for x in states]
        titles += [f"noise of {x}, √G" for x in states] if structure.noises else []
        labels = [[title] * points.shape[1] for title in titles]
        return self._curves(points.diagonal().T, curves, labels)

    def _curves(self, along: Tensor, curves: dict[str, Tensor], labels: list[list[str]]) -> Figure:
        """One panel for each quantity and cut; a curve holds (quantities, cuts, n)."""
        figure, axes = layout.panels(
            len(labels), len(along), 0.8 if len(along) > 3 else 1, 0.7 if len(labels) > 2 else 1
        )
        sizes = curves["true"].nan_to_num().abs().amax((1, 2))
        for k, row in enumerate(axes):
            size = float(sizes[k] or sizes.max() / 20)
            for j, panel in enumerate(row):
                for values, look in zip(curves.values(), style.looks(curves), strict=True):
                    panel.plot(along[j], values[k, j], **look)
                low, high = panel.get_ylim()  # a flat curve should look flat
                margin = max(0, size / 5 - (high - low)) / 2
                name = self.true.structure.variables[j]
                panel.set(xlabel=name, ylabel=labels[k][j], ylim=(low - margin, high + margin))
        if len(names := self.true.structure.variables) > 1:
            start = self._crossing.tolist()
            place = ", ".join(f"{name} = {x:.3g}" for name, x in zip(names, start, strict=True))
            figure.supxlabel(style.wrapped(f"Cuts through {place}", 2 * style.LINE))
        style.legend(figure)
        return figure
