"""`spinode` on snapshots, whose samples are not linked from one time to the next."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.snapshots import Snapshots
from sdeid.errors import Diverged, SdeidError
from sdeid.learners.base import Method, Training
from sdeid.learners.carried_snapshots import (
    CarriedSnapshots,
    Paths,
    feature_count,
    inputs_of,
    is_symbolic,
)
from sdeid.learners.equations import Progress
from sdeid.learners.gaussian_snapshots import FLOOR, GaussianSnapshots
from sdeid.learners.penalised import joint_prior
from sdeid.learners.transition.warm_start import WarmStart
from sdeid.models.build import assemble, bounding_box
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula, Formulas
from sdeid.models.sparse import Sparse
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, factorise, inverse
from sdeid.sde.matrices import diagonal, lower_triangle, symmetric
from sdeid.sde.structure import Structure
from sdeid.statespace.cells import Cells
from sdeid.statespace.model import StateSpaceModel

GAUSSIAN_ROUNDS = 3  # of new weights
CARRIED_ROUNDS = 4
CARRIED_ITERATIONS = 5  # in a round
MOST_DIRECTIONS = 16  # in which the carried samples move a model that is not a formula
# Another start is tried if the residuals are beyond both chance and a share of the clouds' spread.
POOR_START, NEAR = 5.0, 0.5
SPEEDS = (0.5, 0.25, 2.0)  # difference quotients misjudge a rate that is fast for the intervals


@dataclass(frozen=True, kw_only=True)
class SnapshotSpinode(Method):
    """Carry each snapshot to the next time, and minimise rᵀ Cov[r]⁻¹ r of the moments' residuals:
    first as if the clouds were Gaussian, and then by carrying the samples themselves. Unlike paths
    from one start, the samples are new at each time, so both ends' errors count in full.

    It assumes independent samples and no measurement noise. `GaussianSnapshots` and
    `CarriedSnapshots` give the equations and their costs.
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
        starts = _starts(data, self.assumed(structure), training)
        family = training.families[0]
        is_told = isinstance(family, Formulas) and bool(family.start)
        enough = POOR_START + NEAR**2 * float(data.counts.median())

        def badness(fit: _Rough) -> float:
            """An alias fits as well as the truth, so the slowest is meant unless the user says."""
            return fit.misfit + (0 if is_told or not is_aliased(fit.model, data) else 2 * enough)

        best = _fit_gaussian(data, next(starts), training.optimizer)
        training.report(Progress("start", best.misfit, best.model, best.misfit))
        for start in starts:
            if badness(best) < enough:
                break
            with contextlib.suppress(Diverged):
                found = _fit_gaussian(data, start, training.optimizer)
                best = found if badness(found) < badness(best) / 2 else best
        return _fit_carried(data, best, training.optimizer)


class _Rough(NamedTuple):
    model: FittedSDE
    misfit: float  # of the carried samples, since a wild model can make its Gaussian weights vanish
    ties: Tensor  # θ is this times the unknowns, which the rest are of
    unknowns: Tensor
    curvature: Tensor
    precision: Tensor  # of the prior


def is_aliased(model: FittedSDE, data: Snapshots) -> bool:
    """Whether the flow at the clouds' centres makes over half a turn between evenly spaced
    snapshots, so that a slower rotation would look the same."""
    d, intervals = model.structure.dimension, data.times.diff()[data.beginnings]
    centres = torch.cat([data.moments[:d], inputs_of(model, data)])
    steps = 1e-6 * data.box.diff(dim=0)[0].clamp_min(1e-100)
    shifts = torch.eye(len(centres), d).to(steps) * steps
    ahead, behind = (model.ito_drift(centres[:, None] + s * shifts[..., None]) for s in (1, -1))
    jacobians = ((ahead - behind).permute(2, 0, 1) / (2 * steps)).nan_to_num(0, 0, 0)
    rate = torch.linalg.eigvals(jacobians).imag.amax(1).median()
    return bool(intervals.max() < 1.01 * intervals.min() and rate * intervals.min() > torch.pi)


def _fit_gaussian(data: Snapshots, model: FittedSDE, optimizer: LevenbergMarquardt) -> _Rough:
    symbolic, count = is_symbolic(model), len(data.beginnings) * len(data.moments)
    ties = StateSpaceModel(model).directions(torch.ones_like(model.theta(), dtype=torch.bool))
    theta = model.theta() @ ties / ties.sum(0)
    if symbolic and len(theta) >= count:
        raise SdeidError(
            f"The snapshots give {count} equations for {len(theta)} constants. "
            "Add times or populations, or fix some constants."
        )
    for number in range(GAUSSIAN_ROUNDS):
        # The start's G is a guess, so at first the covariances count only roughly.
        equations = GaussianSnapshots(data, model, ties, rough=not number)
        prior = joint_prior(model.functions())
        precision = torch.zeros_like(theta) if symbolic else prior.precision
        theta, local = optimizer.minimise(equations, theta, precision)
        model = equations.model_at(theta)
        if not symbolic:
            prior, _ = evidence.tune(prior, local, theta, 3)
            sizes = [len(function.settings) for function in model.functions()]
            pairs = zip(model.functions(), prior.settings.split(sizes), strict=True)
            model = model.with_functions([replace(f, settings=s) for f, s in pairs])
            precision = prior.precision
    return _Rough(model, misfit_of(model, data), ties, theta, local.curvature, precision)


def _fit_carried(data: Snapshots, rough: _Rough, optimizer: LevenbergMarquardt) -> Progress:
    """In coordinates z whose standard errors are about 1, and whose prior is diagonal. A flexible
    model moves only in those that the data inform most."""
    if is_symbolic(rough.model):
        sizes = rough.curvature.diagonal()
        axes, precision, free = (
            sizes.where(sizes > 0, 1).rsqrt().diag(),
            rough.precision,
            len(sizes),
        )
    else:
        root = torch.linalg.inv(factorise(rough.curvature + rough.precision.diag()))
        precision, turn = torch.linalg.eigh(root * rough.precision @ root.T)
        axes, precision, free = root.T @ turn, precision.clamp_min(0), MOST_DIRECTIONS
    z, precision = torch.linalg.solve(axes, rough.unknowns)[:free], precision[:free]
    moving, fixed = (rough.ties @ axes).tensor_split([free], dim=1)
    origin = rough.model.theta() - moving @ z

    def model_at(z: Tensor) -> FittedSDE:
        return rough.model.with_theta(origin + moving @ z)

    optimizer = replace(optimizer, iterations=min(optimizer.iterations, CARRIED_ITERATIONS))
    for _ in range(CARRIED_ROUNDS):
        equations, before = CarriedSnapshots(data, model_at(z), model_at), z
        z, local = optimizer.minimise(equations, z, precision, enough=optimizer.tolerance / 10)
        scatter = max(1, 2 * local.loss / equation_count(data))
        # The weights hardly change within a few standard errors.
        if (z - before) @ local.curvature @ (z - before) < 4 * len(z) * scatter:
            break
    spent = float((inverse(local.curvature + precision.diag()) * local.curvature).sum())
    misfit = 2 * local.loss / max(1, equation_count(data) - spent)
    covariance = inverse(local.curvature / max(1, misfit) + precision.diag())
    posterior = moving @ covariance @ moving.T + fixed @ fixed.T
    return Progress("final", misfit, replace(model_at(z), posterior=posterior), misfit)


def equation_count(data: Snapshots) -> int:
    return len(data.beginnings) * feature_count(data)


def misfit_of(model: FittedSDE, data: Snapshots) -> float:
    """χ² for each equation, of a model that is not refitted."""
    equations = CarriedSnapshots(data, model, model.with_theta)
    return 2 * equations.loss(model.theta()) / equation_count(data)


class Course(NamedTuple):
    times: Tensor
    means: Tensor  # (d, times)
    deviations: Tensor


def course(model: FittedSDE, data: Snapshots, first: int, end: float, count: int = 80) -> Course:
    """The moments of the model's paths from one snapshot's samples, at `count` times or more."""
    origin = data.times[first, None]
    paths = Paths.of(data, model, torch.tensor([first]), end - origin)
    paths = replace(paths, steps=max(count, paths.steps))
    clouds = itertools.chain([data.samples[first]], (x.flatten(1) for x in paths.walk(model)))
    deviations, means = zip(*(torch.std_mean(cloud, 1) for cloud in clouds), strict=True)
    times = origin + (end - origin) * torch.linspace(0, 1, paths.steps + 1)
    return Course(times, torch.stack(means, 1), torch.stack(deviations, 1))


def _starts(data: Snapshots, structure: Structure, training: Training) -> Iterator[FittedSDE]:
    """The user's own constants first, and then the regression's, at several speeds."""
    regressed, family = _regressed(data, structure, training), training.families[0]
    if not isinstance(family, Formulas):
        yield regressed
        return
    if family.start:
        yield _with_constants(regressed, family.start)
    yield regressed
    yield _with_constants(regressed, dict.fromkeys(family.words(), 1.0) | (family.start or {}))
    for speed in SPEEDS:
        yield regressed.with_theta(speed * regressed.theta("drift"), "drift")


def _with_constants(model: FittedSDE, values: dict[str, float]) -> FittedSDE:
    functions = list(model.functions())
    for k, function in enumerate(functions):
        if isinstance(function, Formula):
            theta = list(map(values.get, function.constants, function.theta.tolist()))
            functions[k] = replace(function, theta=function.theta.new_tensor(theta))
    return model.with_functions(functions)


def _regressed(data: Snapshots, structure: Structure, training: Training) -> FittedSDE:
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
