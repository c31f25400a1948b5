"""How far a fitted SDE is from the true one."""

import math

import torch
from torch import Tensor

from sdeid.sde.base import SDE
from sdeid.sde.boxes import grid, volume_points
from sdeid.sde.matrices import outer
from sdeid.sde.views import comparable, completed

GRID_SIDE = 40


def noise_rotation(fitted: Tensor, true: Tensor) -> Tensor:
    """The orthogonal R that brings Rᵀ·fitted nearest to true, both (..., noises, n).

    Data fix the noises only up to such a rotation; for one noise it is a sign.
    """
    left, _, right = torch.linalg.svd(fitted @ true.mT, full_matrices=False)
    return left @ right


def aligned_hamiltonians(
    true: SDE, fitted: SDE, region: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """True and fitted H0, H1, ... at the points, after removing what data cannot fix: a constant
    in each, and a rotation of the noises. Both are chosen over the region."""
    inside = volume_points(region)
    d = true.structure.dimension

    def centred(sde: SDE, at: Tensor) -> Tensor:
        # The constant may depend on the inputs and the time, so the mean is over the states alone.
        if len(at) == d:
            return sde.energies(at) - sde.energies(inside).mean(1, keepdim=True)
        states = inside[:d, None, :64].expand(-1, at.shape[1], -1)
        inputs = at[d:, :, None].expand(-1, -1, 64)
        return sde.energies(at) - sde.energies(torch.cat([states, inputs])).mean(2)

    rotation = noise_rotation(centred(fitted, inside)[1:], centred(true, inside)[1:])
    flat = points.flatten(1)
    truth, learnt = centred(true, flat), centred(fitted, flat)
    learnt = torch.cat([learnt[:1], rotation.T @ learnt[1:]])
    offset = (true.energies(flat) - truth).view(-1, *points.shape[1:])
    return truth.view_as(offset) + offset, learnt.view_as(offset) + offset


def hamiltonian_errors(true: SDE, fitted: SDE, region: Tensor) -> dict[str, float]:
    """ε = ⟨|ΔH − ⟨ΔH⟩|⟩ over the region, for each Hamiltonian (Cheng, Wang and Cao, Eq. 25)."""
    true, fitted = comparable(true, fitted)
    region = completed(region, true.box)
    truth, learnt = aligned_hamiltonians(true, fitted, region, volume_points(region))
    return {f"eps_h{k}": error for k, error in enumerate((learnt - truth).abs().mean(1).tolist())}


def structure_errors(true: SDE, fitted: SDE, region: Tensor) -> dict[str, float]:
    """Of the Hamiltonians, the forces and the potential, where both SDEs have them. Those of the
    last two are relative RMS errors over the region, and a potential's constant is left out."""
    both = true.structure, fitted.structure
    errors = hamiltonian_errors(true, fitted, region) if all(s.hamiltonian for s in both) else {}
    true, fitted = comparable(true, fitted)
    points, d = volume_points(completed(region, true.box)), true.structure.dimension
    if all(structure.forces for structure in both):
        width = true.box.diff(dim=0).T[: d // 2]
        truth, learnt = (sde.force_field(points) / width for sde in (true, fitted))
        errors["force_error"] = float((learnt - truth).norm() / truth.norm())
    if all(structure.gradient for structure in both):
        # The constant may depend on the inputs and the time, so it is taken out at each of those.
        rest = points[d:, :16, None].expand(-1, -1, 256)
        points = torch.cat([points[:d].unflatten(1, (16, 256)), rest])
        truth, learnt = (sde.potential_field(points) for sde in (true, fitted))
        errors["potential_error"] = float(
            ((learnt - truth).var(1).sum() / truth.var(1).sum()).sqrt()
        )
    return errors


def field_errors(true: SDE, fitted: SDE) -> dict[str, float]:
    """Errors of the Itô drift f and the noise amplitudes hⱼ = √Gⱼⱼ over the system's domain.

    They are taken on the 40 × 40 grid of the few-shot paper, whose Eqs. 14, 15 and 22 give `rmse`,
    `rrmse` and `m_h`. Beyond two variables a Sobol set replaces the grid. If the domain has no
    range of times, they are taken over the times that the data covered.
    The relative errors measure each state by its range in the domain, so they are free of units.
    """
    true, fitted = comparable(true, fitted)
    points = (
        grid(true.box, GRID_SIDE).flatten(1) if true.box.shape[1] <= 2 else volume_points(true.box)
    )
    (f, g), (fitted_f, fitted_g) = true.coefficients(points), fitted.coefficients(points)
    h = g.norm(dim=1)
    drift, noise = fitted_f - f, fitted_g.norm(dim=1) - h

    width = true.box.diff(dim=0).T[: len(f)]

    def relative(error: Tensor, truth: Tensor, unit: Tensor = width) -> float:
        return float((error / unit).norm() / (truth / unit).norm())

    errors = {
        "rmse": float((drift.square() + noise.square()).mean().sqrt()),
        "rrmse": relative(drift, f),
        "drift_rmse": float(drift.square().mean().sqrt()),
        "drift_error": relative(drift, f),
    }
    if true.structure.noises:
        errors["rrmse"] = math.hypot(relative(drift, f), relative(noise, h)) / math.sqrt(2)
        errors["diffusion_rmse"] = float(noise.square().mean().sqrt())
        change = outer(fitted_g) - outer(g)
        errors["covariance_error"] = relative(change, outer(g), width[:, None] * width)
        errors["m_h"] = float(noise.norm(dim=0).max())
    return errors
