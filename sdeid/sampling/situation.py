"""What a sampler may know after a fit: the candidate starts, and the model's error at each."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.sampling.surface import Surface
from sdeid.sde.base import SDE
from sdeid.sde.boxes import grid, place, unit_box
from sdeid.sde.views import comparable

CANDIDATES = 1600


def sobol_points(variables: int, count: int, generator: torch.Generator) -> Tensor:
    seed = int(torch.randint(2**31, (), generator=generator))
    engine = torch.quasirandom.SobolEngine(variables, scramble=True, seed=seed)
    return engine.draw(count, dtype=torch.float64).T


def candidate_set(
    variables: int, budget: int, generator: torch.Generator, least: int = CANDIDATES
) -> Tensor:
    """The paper's 40 × 40 grid in two variables. In more, as many Sobol points, stretched so that
    some lie on the faces, where a model is least certain."""
    count = max(least, 2 * budget)
    if variables <= 2:
        return grid(unit_box(variables), round(count ** (1 / variables))).flatten(1)
    return (1.2 * sobol_points(variables, count, generator) - 0.1).clamp(0, 1).unique(dim=1)


@dataclass(frozen=True)
class Situation:
    box: Tensor  # the domain, of which the unit cube is a picture
    design: Design
    starts: Tensor  # so far, in the unit cube
    candidates: Tensor
    fit: Progress
    generator: torch.Generator
    truth: SDE | None = None  # only under sampler.residual=truth
    known: Tensor | None = None  # the candidates at which the truth may be consulted

    @property
    def room(self) -> int:
        return self.design.starts - self.starts.shape[1]

    @functools.cached_property
    def model(self) -> FittedSDE:
        return self.fit.model.to("cpu")

    @functools.cached_property
    def points(self) -> Tensor:
        return place(self.box, self.candidates)

    @functools.cached_property
    def taken(self) -> Tensor:
        return torch.cdist(self.candidates.T, self.starts.T, p=1).amin(1) < 1e-9

    @functools.cached_property
    def variances(self) -> Tensor:
        """The model's Gⱼⱼ at the candidates, for the states being learnt."""
        return self.model.coefficients(self.points)[1][self.model.structure.unknown].square().sum(1)

    @functools.cached_property
    def deviations(self) -> Tensor:
        return self.model.deviations(self.points)

    @functools.cached_property
    def units(self) -> Tensor:
        """What the errors of each fⱼ and √Gⱼⱼ are relative to, (2, states, 1): the RMS of the whole
        drift or noise, with each state measured by its range. A drift counts as at least the rate
        at which the noise crosses the domain."""
        f, g = self.model.coefficients(self.points)
        width = self.box.diff(dim=0).T[: len(f)]
        drift = (f / width).square().sum(0).mean().sqrt()
        noise = (g / width[:, None]).square().sum((0, 1)).mean()
        return torch.stack([drift.hypot(noise) * width, noise.sqrt() * width]).clamp_min(1e-150)

    def relative_errors(self, errors: Tensor) -> Tensor:
        """Turn errors of f and of Gⱼⱼ into relative errors of f and of √Gⱼⱼ."""
        drift, noise = errors[: len(self.variances)], errors[len(self.variances) :]
        if len(noise):
            noise = (self.variances + noise).sqrt() - self.variances.sqrt()
        units = self.units[:, self.model.structure.unknown].flatten(0, 1)
        return torch.cat([drift, noise]) / units[: len(errors)]

    @functools.cached_property
    def residual(self) -> Tensor:
        """‖Δf‖ + ‖Δ√G‖ at each candidate (Eq. 13), in `units`. Withheld values come from the
        polynomial."""
        if self.known is None:
            return self._measured
        return torch.where(self.known, self._measured, self.surface(self.candidates).clamp_min(0))

    @functools.cached_property
    def surface(self) -> Surface:
        known = slice(None) if self.known is None else self.known
        return Surface(self.candidates[:, known], self._measured[known])

    @functools.cached_property
    def _measured(self) -> Tensor:
        if self.truth is not None:
            (true_f, true_g), (f, g) = (
                sde.coefficients(self.points) for sde in comparable(self.truth, self.model)
            )
            errors = torch.stack([f - true_f, g.norm(dim=1) - true_g.norm(dim=1)])
            return (errors / self.units).norm(dim=1).sum(0)
        # From the data, the error is the posterior deviation, together with whatever the nearest
        # start's equations miss beyond their noise. Raw residuals would mostly map the noise.
        assert self.fit.residuals is not None
        starts, misses, noise = (values.cpu() for values in self.fit.residuals)
        unit = ((starts - self.box[0, :, None]) / self.box.diff(dim=0).T)[: len(self.candidates)]
        nearest = torch.cdist(self.candidates.T, unit.T).argmin(1)
        errors = misses.abs()[:, nearest]
        if self.model.posterior is not None:
            errors = (errors - 3 * noise[:, nearest]).clamp_min(0).hypot(self.deviations)
        parts = self.relative_errors(errors).split(len(self.variances))
        return torch.stack([part.norm(dim=0) for part in parts]).sum(0)
