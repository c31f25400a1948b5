"""The start of a user's formulas for hidden states, whose coordinates are the user's own."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.models.build import assemble, bounding_box
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula, Formulas
from sdeid.sde.structure import Structure
from sdeid.statespace.model import StateSpaceModel

ATTEMPTS = 12
POINTS = 200
CLOSE = 0.02  # the relative miss at which no further start is tried
NOISE_WEIGHT = 0.1  # of G's relative misses, beside the drift's
TETHER = 1e-4  # the weight that keeps a constant near its start where nothing else fixes it


def matched(
    pilot: FittedSDE, family: Formulas, points: Tensor, generator: torch.Generator
) -> FittedSDE:
    """The formulas, with the constants that bring them nearest to the pilot fit at these points.

    Their hidden state is taken to be c h + b + k x, for the pilot's h and the state x that it
    drives. The numbers c, b and k are fitted with the constants, by least squares from some starts.
    """
    from scipy.optimize import least_squares  # late: few fits come here

    structure, box = _named(pilot.structure, family), pilot.box.to(points)
    drift, noise = family.functions(structure, box)
    kept = [replace(f, variables=structure.variables) for f in pilot.noise_functions]  # type: ignore[call-arg]
    model = assemble(structure, box, drift or pilot.drift_functions, noise or tuple(kept))
    whole, free = StateSpaceModel(model), structure.unknown
    own = torch.cat([torch.full(f.theta.shape, isinstance(f, Formula)) for f in model.functions()])
    directions, others = (
        whole.directions(own.to(points.device)),
        model.theta() * ~own.to(box.device),
    )
    given = model.theta() @ directions / directions.sum(0)
    points = points[:, :: 1 + points.shape[1] // POINTS]
    hidden = [structure.states.index(name) for name in structure.hidden]
    driven = [structure.states.index(name) for name in structure.hidden.values()]
    widths, rows = box.diff(dim=0)[0], pilot.reported_rows[len(free) :]
    velocity, variances = pilot.ito_drift(points), pilot.kramers_moyal(points)[rows]
    sizes = (v.square().mean(1, keepdim=True).sqrt() for v in (velocity, variances))
    speeds, spreads = (size.where(size > 0, torch.inf) for size in sizes)

    def parts(z: np.ndarray) -> tuple[FittedSDE, Tensor, Tensor]:
        """The model, and the matrix and the shift that give its variables from the pilot's."""
        constants, gauge = points.new_tensor(z).tensor_split([len(given)])
        matrix, shift = torch.eye(len(points)).to(points), torch.zeros_like(points[:, :1])
        if drift:
            scale, origin, shear = gauge.view(3, -1)
            matrix[hidden, hidden] = scale
            matrix[hidden, driven] = scale * shear * widths[hidden] / widths[driven]
            shift[hidden, 0] = scale * origin * widths[hidden]
        return model.with_theta(others + directions @ constants), matrix, shift

    def misses(z: np.ndarray, start: np.ndarray) -> np.ndarray:
        trial, matrix, shift = parts(z)
        moved, d = matrix @ points + shift, structure.dimension
        found = [
            (torch.linalg.solve_ex(matrix[:d, :d], trial.ito_drift(moved))[0] - velocity) / speeds
        ]
        if noise:
            scaled = trial.kramers_moyal(moved)[rows] / matrix.diagonal()[free, None].square()
            found.append(NOISE_WEIGHT * (scaled - variances) / spreads)
        values = torch.cat(found).flatten().nan_to_num(1e3, 1e3, -1e3) / points.shape[1] ** 0.5
        return np.concatenate([values.cpu().numpy(), TETHER * (z - start) / (abs(start) + 1)])

    found = []
    for attempt in range(ATTEMPTS):
        draws = torch.randn(len(given) + len(hidden), generator=generator).mul(attempt // 2 / 2)
        signs = points.new_tensor([(-1) ** (attempt >> k) for k in range(len(hidden))])
        # Every other start gives a hidden state the size of the state that it drives.
        scales = signs * (widths[driven] / widths[hidden]) ** (attempt % 4 < 2)
        first = torch.cat([given, scales]) * draws.exp().to(points)
        start = np.concatenate([first.cpu().numpy(), np.zeros(2 * len(hidden))])
        fit = least_squares(misses, start, x_scale="jac", max_nfev=60, args=(start,))
        found.append((fit.cost, attempt, fit.x))
        if fit.cost < CLOSE**2:
            break
    model, matrix, shift = parts(min(found)[2])
    if not noise:
        scales = matrix.diagonal()[free]
        factors = (scales[:, None] * scales)[*torch.tril_indices(len(free), len(free))]
        scaled = [replace(f, theta=f.theta * c) for f, c in zip(kept, factors, strict=True)]
        model = model.with_functions(list(scaled), "noise")
    corners = torch.cartesian_prod(*box.T).T
    return replace(model, box=bounding_box(matrix @ corners + shift).cpu())


def _named(structure: Structure, family: Formulas) -> Structure:
    """With the names that a mapping in model.drift gives to the hidden states."""
    shown = structure.states[: -len(structure.hidden)]
    given = family.drift if isinstance(family.drift, dict) else {}
    names = [str(name) for name in given if name not in shown]
    if len(names) == len(structure.hidden):
        hidden = dict(zip(names, structure.hidden.values(), strict=True))
        return replace(structure, states=(*shown, *names), hidden=hidden)
    if family.has_drift and (unused := set(structure.hidden) - set(family.words())):
        raise SdeidError(
            f"model.drift does not use the hidden state {min(unused)}. Write it in "
            f"{', '.join(structure.states)}, or give it as a mapping from each state's name."
        )
    return structure
