"""Snapshots' equations for nearly Gaussian clouds, by which a fit finds its way."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.data.snapshots import Snapshots
from sdeid.learners.carried_snapshots import inputs_of, pace_of
from sdeid.learners.penalised import damping_scales
from sdeid.models.fitted import FittedSDE
from sdeid.optim.levenberg_marquardt import Objective, Quadratic, factorise
from sdeid.resources import require_memory
from sdeid.sde.matrices import diagonal, lower_triangle, symmetric
from sdeid.statespace.propagation import Propagator, entries_among

STEP = 0.4  # of the integration, in the model's own time scale
MOST_STEPS = 40  # in the longest interval
DIFFERENCE = 1e-5  # for derivatives, in the clouds' usual deviations
FLOOR = 1e-3  # the least sampling error, in the same units; identical samples have none


def _propagator(model: FittedSDE, data: Snapshots) -> Propagator:
    d, longest = model.structure.dimension, float(data.times.diff()[data.beginnings].max())
    step = max(STEP / pace_of(model, data), longest / MOST_STEPS)
    entries = entries_among(range(d if model.noise_functions else 0))
    settings = step, True, (), model.structure.timed
    return Propagator(model.kramers_moyal_of_all, data.box, entries, *settings)


class GaussianSnapshots(Objective):
    """Carry each snapshot's mean and covariance, yₖ, to the next time by SPINODE's sigma points:

        rₖ = yₖ₊₁ − Φ(yₖ; θ),    Cov[rₖ] = Sₖ₊₁ + Aₖ Sₖ Aₖᵀ,    Cov[rₖ₊₁, rₖ] = −Aₖ₊₁ Sₖ₊₁.

    Sₖ is the sampling covariance of yₖ, and Aₖ = ∂Φ / ∂yₖ. It is biased for a cloud with two humps
    or a long tail, but converges from afar, and an iteration carries only intervals × parameters
    clouds. The weights and the step are those of one model. θ is `ties` times the unknowns.
    """

    def __init__(self, data: Snapshots, model: FittedSDE, ties: Tensor, rough: bool) -> None:
        self._data, self._model, self._ties = data, model, ties
        self._propagator, self._k = _propagator(model, data), data.beginnings
        d, q, count = model.structure.dimension, len(data.moments), len(self._k)
        size = 32 * ((q * len(data.times)) ** 2 + count * (len(ties) + q) * 20 * q * d)
        require_memory(size, torch.device("cpu"), "These snapshots", "Use fewer states or times.")
        usual = diagonal(symmetric(data.moments[d:], d)).mean(1).sqrt()
        usual = usual.maximum(FLOOR * data.box.diff(dim=0)[0])
        self._units = torch.cat([usual, lower_triangle(usual[:, None] * usual)])

        shifts = DIFFERENCE * torch.cat([self._units.diag(), usual.new_zeros(q, 1)], dim=1)
        ends = self._carried(self._propagator, shifts)
        slopes = (ends[..., :-1] - ends[..., -1:]) / shifts.diagonal()
        links, every = usual.new_zeros(count, q, len(data.times), q), torch.arange(count)
        links[every, :, self._k] = -slopes.transpose(0, 1).nan_to_num(0, 0, 0)
        links[every, :, self._k + 1] = torch.eye(q).to(links)
        errors = data.errors + (FLOOR * self._units).square().diag()
        if rough:
            variances = diagonal(symmetric(data.moments[d:], d))
            errors[:, d:, d:] += torch.diag_embed(lower_triangle(variances[:, None] * variances).T)
        links = links.view(count * q, -1)
        self._factor = factorise(links @ torch.block_diag(*errors) @ links.T)

    def model_at(self, theta: Tensor) -> FittedSDE:
        return self._model.with_theta(self._ties @ theta)

    def loss(self, theta: Tensor) -> float:
        propagator = replace(
            self._propagator, kramers_moyal=self.model_at(theta).kramers_moyal_of_all
        )
        ends = self._carried(propagator, self._units.new_zeros(len(self._units), 1))
        return float(self._misses(ends).square().sum()) / 2

    def linearise(self, theta: Tensor) -> Quadratic:
        """By forward differences, all in one batch: a column for each interval and parameter, in
        which f and G are changed to first order. The last column of an interval is unchanged."""
        model, d, count = self.model_at(theta), self._model.structure.dimension, len(theta)
        responses = functools.partial(self._responses, model)
        centres = torch.cat([self._data.moments[:d], inputs_of(model, self._data)])
        sizes = responses(centres) / self._units[: len(model.kramers_moyal(centres)), None]
        sizes = sizes.abs().amax((0, 1)) * self._data.times.diff()[self._k].mean()
        steps = torch.nn.functional.pad(DIFFERENCE / sizes.where(sizes > 0, 1), (0, 1))

        def changed(points: Tensor) -> Tensor:
            labels = points[d, 0].long()
            points = torch.cat([points[:d], points[d + 1 :]])
            parameters = labels % (count + 1)
            _, owners, numbers = (labels // (count + 1)).unique_consecutive(True, True)
            shared = responses(points[..., numbers.cumsum(0) - 1].flatten(1))
            shared = shared.unflatten(0, (points.shape[1], -1))
            change = shared[:, owners, :, parameters.clamp_max(count - 1)].permute(2, 1, 0)
            return model.kramers_moyal_of_all(points) + change * steps[parameters]

        propagator = replace(self._propagator, kramers_moyal=changed)
        ends = self._carried(
            propagator, theta.new_zeros(len(self._units), count + 1), labelled=True
        )
        misses = self._misses(ends[..., -1:])[:, 0]
        jacobian = self._whitened((ends[..., :-1] - ends[..., -1:]) / steps[:-1])
        return Quadratic(float(misses @ misses) / 2, misses @ jacobian, jacobian.T @ jacobian)

    def metric(self, curvature: Tensor) -> Tensor:
        if len(self._ties) != len(curvature):
            return super().metric(curvature)
        return damping_scales(self._model.functions(), curvature).diag()

    def _responses(self, model: FittedSDE, points: Tensor) -> Tensor:
        """Of f and G to the unknowns, (n, rows, unknowns)."""
        blocks = model.jacobian(points[..., None], points.new_ones(1), "both")
        rows = len(self._units) if model.noise_functions else model.structure.dimension
        pad = torch.nn.functional.pad
        parts = [pad(values, (0, 0, span.start, rows - span.stop)) for span, values in blocks]
        return torch.cat(parts, dim=2) @ self._ties

    def _carried(self, propagator: Propagator, shifts: Tensor, labelled: bool = False) -> Tensor:
        """Φ of each interval's beginning plus each column of `shifts`: (q, intervals, columns).
        If `labelled`, the first input numbers the clouds."""
        data, d, columns = self._data, self._model.structure.dimension, shifts.shape[1]
        k = self._k.repeat_interleave(columns)
        y, inputs = (
            data.moments[:, k] + shifts.repeat(1, len(self._k)),
            inputs_of(self._model, data)[:, k],
        )
        if labelled:
            inputs = torch.cat([torch.arange(len(k)).to(y)[None], inputs])
        durations = data.times.diff()[k]
        end = propagator.carry(y[:d], symmetric(y[d:], d), inputs, durations, data.thirds[:, k])
        return torch.cat([end.mean, lower_triangle(end.covariance)]).unflatten(1, (-1, columns))

    def _misses(self, ends: Tensor) -> Tensor:
        return self._whitened(ends - self._data.moments[:, self._k + 1, None])

    def _whitened(self, values: Tensor) -> Tensor:
        columns = values.transpose(0, 1).flatten(0, 1)
        return torch.linalg.solve_triangular(self._factor, columns, upper=False)
