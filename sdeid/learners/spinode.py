"""`spinode`: O'Leary, Paulson and Mesbah (2022), as Eqs. 5–12 of the few-shot paper give it."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.moments import Moments
from sdeid.errors import SdeidError, require_count
from sdeid.learners.base import Learner
from sdeid.learners.equations import Equations, Mismatch, PublishedLoss, require_clear
from sdeid.learners.unscented import Cloud, SigmaPoints
from sdeid.models.fitted import FittedSDE, Part
from sdeid.resources import chunks, parallel_map
from sdeid.sde.matrices import clipped_cholesky, lower_triangle, outer, symmetric
from sdeid.sde.structure import Structure, advanced
from sdeid.statespace.propagation import Propagator, entries_among

PATHS = 10_000
SAMPLED_GROUPS = 1000  # from which the sampling error is measured


@dataclass(frozen=True)
class Spinode(Learner):
    """Match the ensemble's mean m and covariance P from each time to the next.

    Sigma points zᵢ of (m, P) are carried through the learnt flow. Their mean predicts the next m,
    which fits the drift (Eq. 11). Their covariance plus Σ wᵢ G(zᵢ) Δt predicts the next P, which
    fits the diffusion (Eq. 12). It needs no path identities, only snapshots, and clouds that stay
    narrow. A pass costs starts × steps × (2d + 1) evaluations, however many paths there are.
    """

    steps: int = 25
    sigma_lambda: float | None = None  # λ of Eq. 7; by default 3 − d, exact for Gaussian kurtosis
    centre_weight: float = 0.0  # 1 − α² + β of Eq. 8
    skewed: bool = True  # let the sigma points match each state's third moment too

    def __post_init__(self) -> None:
        require_count("learner.steps", self.steps, most=10_000)

    def design(self, design: Design, structure: Structure) -> Design:
        design = replace(design, paths=PATHS if structure.noises else 1, reduced=True)
        return design.evenly(self.steps)

    def check(self, design: Design, structure: Structure) -> None:
        require_count("design.paths", design.paths, least=2 if structure.noises else 1)
        if self.sigma_lambda is not None and not self.sigma_lambda > -structure.dimension:
            raise SdeidError(f"Set learner.sigma_lambda above {-structure.dimension}.")

    def usable(self, data: Ensemble | Moments) -> Moments:
        return data.reduced() if isinstance(data, Ensemble) else data

    def equations(self, data: Moments, structure: Structure) -> Equations:
        d = structure.dimension
        width = 3 if self.sigma_lambda is None else d + self.sigma_lambda
        return _Equations(data, structure, SigmaPoints(width, self.centre_weight, self.skewed))


class _Equations(Equations):
    """A group is one interval of one start. Those in which a path hit a wall or had diverged
    are left out."""

    def __init__(self, data: Moments, structure: Structure, sigma: SigmaPoints) -> None:
        self.structure, self._sigma, self._paths = structure, sigma, data.paths
        owners, step = (~data.gaps).nonzero().T
        require_clear(len(step))
        self.owners = owners
        self._m, after_m = (data.means[:, owners, step + k] for k in (0, 1))
        self._p, after_p = (data.covariances[:, :, owners, step + k] for k in (0, 1))
        self._change_m, self._change_p = after_m - self._m, after_p - self._p
        self._thirds = [data.thirds[:, owners, step + k] for k in (0, 1)]
        times = self._m.new_tensor(data.times)
        self._inputs = advanced(data.inputs[:, owners], times[step], structure.timed)
        self._dt = times.diff()[step]

        # The cheap rule uses an interval's beginning, which is independent of the interval's noise.
        d = structure.dimension
        arms = SigmaPoints(d).of(self._p, self._thirds[0]).offsets[..., 1:]
        self.points = self._points(self._m, arms, slice(None))[:, :, None]
        self.weights = self._dt.mean()[None]
        self.items, self.points_an_item = len(step), 2 * d + 1
        self._half = None
        if data.half:  # only the sum over the groups is wanted of it, so some starts will do
            some = owners.unique()[:: max(1, self.items // SAMPLED_GROUPS)]
            gaps = torch.ones_like(data.gaps).index_copy(0, some, data.gaps[some])
            self._half = _Equations(replace(data.half, gaps=gaps), structure, sigma)
            self._sampled = torch.isin(owners, some)

    def sizes(self) -> tuple[Tensor, Tensor]:
        return self._change_m.square().mean(1).sqrt(), self._change_p.diagonal().abs().mean(
            0
        ).sqrt()

    def mismatch(self, model: FittedSDE) -> Mismatch:
        device = self.points.device
        parts = chunks(self.items, model.chunk_points() // self.points_an_item, device)
        pieces = parallel_map(lambda part: self._predict(model, part), parts, device)
        mean, covariance, noise = (torch.cat(piece, dim=-1) for piece in zip(*pieces, strict=True))
        to_usual = self.weights / self._dt  # uneven intervals are stated as if of the usual length
        if not self.structure.noises:
            spread = (1e-5 * self.sizes()[0]).square().diag()[..., None].expand_as(self._p)
            return Mismatch((self._change_m - mean) * to_usual, spread, 1)

        residuals = torch.cat([self._change_m - mean, lower_triangle(self._change_p - covariance)])
        if noise.any():
            spread = outer(clipped_cholesky(noise))
            spread = spread + 2e-3 * spread.mean(2).diagonal().diag()[..., None]
        else:
            spread = self.sizes()[1].square().diag()[..., None].expand_as(noise)
        # ΔP also fluctuates through the chance correlation of this step's noise with the cloud.
        partner = spread + 2 * self._p
        residuals, error = residuals * to_usual, None
        if self._half and noise.any():
            # The weights assume Gaussian clouds, and the moments of a curved one scatter more.
            # Those of half its paths differ from them by as much as they scatter.
            change = self._half.mismatch(model).residuals - residuals[:, self._sampled]
            error = torch.zeros_like(residuals)
            error[:, self._sampled] = change * (self.items / self._half.items) ** 0.5
        spread = spread * to_usual**2
        return Mismatch(residuals, spread, self._paths, sampling_error=error, partner=partner)

    def _predict(self, model: FittedSDE, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Δm, ΔP, and about the noise's share of ΔP.

        Each end's moments are carried to the middle of the interval, which halves the time over
        which a poor model's error can grow.
        """
        m, p, dt = self._m[:, part], self._p[..., part], self._dt[part]
        d, noisy = len(m), bool(model.noise_functions)
        box, inputs = model.box[:, :d].to(m), self._inputs[:, part]
        propagator = Propagator(
            model.kramers_moyal,
            box,
            entries_among(range(d if noisy else 0)),
            cumulant_closure=self._sigma.skewed,
            timed=self.structure.timed,
        )
        after = m + self._change_m[:, part], p + self._change_p[..., part]
        ahead = propagator.carry(m, p, inputs, dt / 2, self._thirds[0][:, part])
        later = advanced(inputs, dt, self.structure.timed)
        back = propagator.carry(*after, later, -dt / 2, self._thirds[1][:, part])
        noise = torch.zeros_like(p)
        if noisy:
            noise = (
                symmetric(model.kramers_moyal(self.points[:, part, 0], "noise").mean(-1), d) * dt
            )
        return (
            ahead.mean - m + after[0] - back.mean,
            ahead.covariance - p + after[1] - back.covariance,
            noise,
        )

    def schedule(self) -> list[tuple[Part, PublishedLoss]]:
        stages: list[tuple[Part, PublishedLoss]] = [("drift", self.published_loss)]
        return [*stages, ("noise", self._covariance_loss)] if self.structure.noises else stages

    def published_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """Eq. 11, with Euler's step for the flow, per unit time."""
        points, cloud = self._single(items)
        observed = (self._change_m[:, items] / self._dt[items]).float()
        return (cloud.mean(model.kramers_moyal(points, "drift")) - observed).square().sum()

    def _covariance_loss(self, model: FittedSDE, items: slice | Tensor) -> Tensor:
        """Eq. 12 likewise, with the noise term that Eq. 10 lacks."""
        (points, cloud), dt = self._single(items), self._dt[items].float()
        f, g = model.coefficients(points)
        observed = (self._change_p[..., items].float() - cloud.change(f * dt[:, None])[1]) / dt
        return (cloud.mean(outer(g)) - observed).square().sum()

    def _points(self, m: Tensor, offsets: Tensor, part: slice | Tensor) -> Tensor:
        inputs = self._inputs[:, part, None].expand(-1, -1, offsets.shape[-1])
        return torch.cat([m[..., None] + offsets, inputs])

    def _single(self, items: slice | Tensor) -> tuple[Tensor, Cloud]:
        offsets, weights = self._clouds.offsets[:, items], self._clouds.weights[items]
        points = self._points(self._m[:, items], offsets, items).float()
        return points, Cloud(offsets.float(), weights.float(), self._sigma.centre_weight)

    @functools.cached_property
    def _clouds(self) -> Cloud:
        return self._sigma.of(self._p, self._thirds[0])
