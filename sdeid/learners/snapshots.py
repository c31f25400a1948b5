"""`spinode` on snapshots, whose samples are not linked from one time to the next."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.snapshots import Snapshots
from sdeid.errors import SdeidError
from sdeid.learners.base import Method, Training
from sdeid.learners.equations import Progress
from sdeid.learners.penalised import damping_scales, joint_prior
from sdeid.learners.transition.warm_start import WarmStart
from sdeid.models.build import assemble, bounding_box
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.models.sparse import Sparse
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import (
    LevenbergMarquardt,
    Objective,
    Quadratic,
    factorise,
    inverse,
)
from sdeid.resources import require_memory
from sdeid.sde.matrices import diagonal, lower_triangle, symmetric
from sdeid.sde.structure import Structure
from sdeid.sde.time_scale import pace
from sdeid.statespace.cells import Cells
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.propagation import Propagator, entries_among

ROUNDS = 4  # of new weights
STEP = 0.4  # of the integration, in the model's own time scale
MOST_STEPS = 40  # in the longest interval
DIFFERENCE = 1e-5  # for derivatives, in the clouds' usual deviations
FLOOR = 1e-3  # the least sampling error, in the same units; identical samples have none


@dataclass(frozen=True, kw_only=True)
class SnapshotSpinode(Method):
    """Carry each snapshot's mean and covariance, yₖ, to the next time by SPINODE's sigma points:

        rₖ = yₖ₊₁ − Φ(yₖ; θ),    Cov[rₖ] = Sₖ₊₁ + Aₖ Sₖ Aₖᵀ,    Cov[rₖ₊₁, rₖ] = −Aₖ₊₁ Sₖ₊₁,

    and minimise rᵀ Cov[r]⁻¹ r. Sₖ is the sampling covariance of yₖ, and Aₖ = ∂Φ / ∂yₖ. Unlike paths
    from one start, the samples are new at each time, so both ends' errors count in full.

    It assumes independent samples, clouds with one hump, and no measurement noise. An iteration
    carries intervals × parameters clouds, however many samples there are.
    """

    def design(self, design: Design, structure: Structure) -> Design:
        return design

    def suited(self, training: Training) -> Training:
        families = [family for family in training.families if not isinstance(family, Sparse)]
        if not families or not isinstance(training.optimizer, LevenbergMarquardt):
            raise SdeidError(
                "Snapshots are fitted by optimizer=lm, with model=formula, smooth, mlp or torch."
            )
        if isinstance(first := families[0], Formulas) and not (
            first.has_drift or first.hamiltonian
        ):
            raise SdeidError("Snapshots cannot select a drift's terms. Give model.drift too.")
        return replace(training, families=(first,))

    def fit(
        self,
        data: Snapshots,
        structure: Structure,
        training: Training,
        previous: FittedSDE | None = None,
        final: bool = True,
    ) -> Progress:
        training = self.suited(training)
        assert isinstance(training.optimizer, LevenbergMarquardt)
        model = _start(data, self.assumed(structure), training)
        symbolic = all(function.symbolic for function in model.functions())
        ties = StateSpaceModel(model).directions(torch.ones_like(model.theta(), dtype=torch.bool))
        theta = model.theta() @ ties / ties.sum(0)
        for number in range(ROUNDS):
            # The start's G is a guess, so at first the covariances count only roughly.
            equations = _Equations(data, model, ties, rough=not number)
            prior = joint_prior(model.functions())
            precision = torch.zeros_like(theta) if symbolic else prior.precision
            theta, local = training.optimizer.minimise(equations, theta, precision)
            model, spent = equations.model_at(theta), float(len(theta))
            if not symbolic:
                prior, posterior = evidence.tune(
                    prior, local, theta, 3 if number < ROUNDS - 1 else 0
                )
                sizes = [len(function.settings) for function in model.functions()]
                pairs = zip(model.functions(), prior.settings.split(sizes), strict=True)
                model = model.with_functions([replace(f, settings=s) for f, s in pairs])
                spent = float(posterior.determined.sum())
            count = len(data.beginnings) * len(data.moments)
            if symbolic and spent >= count:
                raise SdeidError(
                    f"The snapshots give {count} equations for {len(theta)} constants. "
                    "Add times or populations, or fix some constants."
                )
            misfit = 2 * local.loss / max(1, count - spent)
            training.report(Progress("refine" if number else "start", misfit, model, misfit))
        covariance = inverse(local.curvature / max(1, misfit) + precision.diag())
        return Progress(
            "final", misfit, replace(model, posterior=ties @ covariance @ ties.T), misfit
        )


def misfit_of(model: FittedSDE, data: Snapshots) -> float:
    """χ² for each equation, of a model that is not refitted."""
    equations = _Equations(data, model, torch.eye(len(model.theta())).double(), rough=False)
    return 2 * equations.loss(model.theta()) / (len(data.beginnings) * len(data.moments))


class Course(NamedTuple):
    times: Tensor
    means: Tensor  # (d, times)
    deviations: Tensor


def course(model: FittedSDE, data: Snapshots, first: int, end: float, count: int = 80) -> Course:
    """The model's moments, carried on from one snapshot alone."""
    d, origin = model.structure.dimension, float(data.times[first])
    propagator, step = _propagator(model, data), data.times.new_tensor([(end - origin) / count])
    inputs, y = _inputs(model, data)[:, first, None], data.moments[:, first, None]
    clouds, third = [(y[:d], symmetric(y[d:], d))], data.thirds[:, first, None]
    for k in range(count):
        carried = propagator.carry(*clouds[-1], propagator.later(inputs, k * step), step, third)
        clouds, third = [*clouds, carried[:2]], carried.cumulants[:d]
    means, covariances = (torch.cat(parts, dim=-1) for parts in zip(*clouds, strict=True))
    return Course(origin + step * torch.arange(count + 1), means, diagonal(covariances).sqrt())


def _inputs(model: FittedSDE, data: Snapshots) -> Tensor:
    return torch.cat([data.inputs, data.times[None]]) if model.structure.timed else data.inputs


def _propagator(model: FittedSDE, data: Snapshots) -> Propagator:
    d, longest = model.structure.dimension, float(data.times.diff()[data.beginnings].max())
    centres = torch.cat([data.moments[:d], _inputs(model, data)])
    step = max(STEP / pace(model, centres), longest / MOST_STEPS)
    entries = entries_among(range(d if model.noise_functions else 0))
    settings = step, True, (), model.structure.timed
    return Propagator(model.kramers_moyal_of_all, data.box, entries, *settings)


def _start(data: Snapshots, structure: Structure, training: Training) -> FittedSDE:
    """By regression on the means' difference quotients, and on the G that would build up the
    later snapshot's variances since the population's first."""
    d, k = structure.dimension, data.beginnings
    rest = torch.cat([data.inputs, data.times[None]]) if structure.timed else data.inputs
    points = torch.cat([data.moments[:d], rest])
    box = torch.cat([data.box, bounding_box(rest)], dim=1) if len(rest) else data.box
    rates = points[:d].diff()[:, k] / data.times.diff()[k]
    ages = data.times - data.times[data.first][data.first.cumsum(0) - 1]
    variances = (diagonal(symmetric(data.moments[d:], d)) / ages)[:, k + 1]
    variances = variances + 1e-12 * data.box.diff(dim=0).T.square() / ages.max()
    noise = lower_triangle(torch.diag_embed(variances.T).permute(1, 2, 0))
    doubts = 0.1 * rates.square().mean(1, keepdim=True).sqrt().expand_as(rates)
    doubts = torch.cat([doubts, lower_triangle((variances[:, None] * variances).sqrt())])

    # Where no formula gives the noise, each state has its own, with Gⱼⱼ = a + b xⱼ².
    plain, constant = structure.plain, Sparse(degree=0, noise_degree=0)
    levels = noise.mean(1)
    entries = [f.pruned() for f in constant.noise(plain, box)]
    for j, name in enumerate(structure.states if entries else ()):
        row = j * (j + 3) // 2
        theta = levels[row] * levels.new_tensor([1, FLOOR / float(data.box[:, j].square().max())])
        entries[row] = replace(entries[row], library=("1", f"{name}**2"), theta=theta)
    source = assemble(plain, box, constant.drift(plain, box), tuple(entries))
    misses = torch.cat([rates, noise - levels[:, None]])
    cells = Cells((points[:, k] + points[:, k + 1]) / 2, misses, doubts, box)
    family, generator = training.families[0], torch.Generator().manual_seed(training.seed)
    return WarmStart(source, cells, structure, None, generator).by(family, "both", False)


class _Equations(Objective):
    """With the weights and the integration step of one model. θ is `ties` times the unknowns."""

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
        centres = torch.cat([self._data.moments[:d], _inputs(model, self._data)])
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
            _inputs(self._model, data)[:, k],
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
