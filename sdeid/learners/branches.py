"""Other branches of a noise Hamiltonian. Where ∇H vanishes along a curve, G is the same if ∇H
changes its sign on one side. Only one branch is smooth, such as q² among q² and q |q|."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sdeid.learners.noise_search import fresh_noise
from sdeid.models import chebyshev
from sdeid.models.build import bounding_box
from sdeid.models.fitted import FittedSDE
from sdeid.models.smooth import Series

DEGREES = (2, 3, 4, 6, 8)
MOST_TERMS, MOST_POINTS = 100, 400
CUTS, SWEEPS = 200, 15
FINEST = 4.0  # the wave number of the narrowest stripes, in deviations of the points
SAME = 0.02  # two patterns of signs that differ on less than this share of G are one branch


def smoother_branches(
    model: FittedSDE, points: Tensor, generator: torch.Generator
) -> Iterator[FittedSDE]:
    """Copies of the model in which one noise has another sign in a part of the points' region.

    For each degree, the signs sᵢ = ±1 and a polynomial P minimise Σᵢ ‖∇P(xᵢ) − sᵢ ∇H(xᵢ)‖². They
    are found by alternating projections, as in phase retrieval, from random cuts of the region.
    If the signs at least halve that sum, P is a start for H. It costs no pass over the data.
    """
    points = points[:, :: -(-points.shape[1] // MOST_POINTS)]
    d, box = model.structure.dimension, bounding_box(points)
    width, one = box.diff(dim=0).T[:d], points.new_ones(1)
    gradients = torch.stack(model.evaluate(points, noise=(1,))) * width
    # A constant rotation of the noises hides the zeros of each. It shows where G loses its rank.
    axes, amplitudes, _ = torch.linalg.svd(gradients.permute(2, 0, 1))
    gradients = torch.einsum("km,kjn->mnj", axes[amplitudes[:, -1].argmin()], gradients)

    bases = []
    for degree in DEGREES:
        exponents = chebyshev.up_to_degree(len(points), degree)
        if len(exponents) > min(MOST_TERMS, gradients[0].numel() / 2):
            break
        series = Series(d, box, one, one.expand(len(exponents)), one, exponents, MOST_TERMS)
        slopes = series.sensitivity(points[..., None], (1,), one) * width
        vectors, values, _ = torch.linalg.svd(slopes.flatten(0, 1), full_matrices=False)
        bases.append(vectors[:, values > 1e-8 * values[0]].unflatten(0, slopes.shape[:2]))

    cuts = _cuts(points, generator)
    for k, gradient in enumerate(gradients):
        shares = gradient.square().sum(1) / gradient.square().sum()
        seen = [torch.ones_like(shares)]
        for basis in bases:
            overlaps = torch.einsum("njt,nj->nt", basis, gradient)
            signs = torch.cat([torch.stack(seen, dim=1), cuts], dim=1)
            for _ in range(SWEEPS):
                signs = (overlaps @ (overlaps.T @ signs)).sign()
            misses = gradient.square().sum() - (overlaps.T @ signs).square().sum(0)
            as_it_is = gradient.square().sum() - overlaps.sum(0).square().sum()
            best = signs[:, misses.argmin()]
            new = all(abs(shares @ (best * other)) < 1 - 2 * SAME for other in seen)
            if new and misses.min() < as_it_is / 2:
                seen.append(best)
                targets = gradients.clone()
                targets[k] = basis @ (overlaps.T @ best)
                yield _imitating(model, points, targets / width.T, generator)


def _cuts(points: Tensor, generator: torch.Generator) -> Tensor:
    """Signs in stripes of random widths, between parallel planes or concentric spheres,
    (points, CUTS)."""
    unit = (points - points.mean(1, keepdim=True)) / (points.std(1, keepdim=True) + 1e-300)
    features = torch.cat([unit, unit.square().mean(0, keepdim=True)])
    normals = torch.randn(len(features), CUTS, generator=generator).to(points)
    normals[-1, ::2] = 0
    heights = features.T @ normals
    through = torch.randint(len(heights), (1, CUTS), generator=generator).to(points.device)
    heights = (heights - heights.gather(0, through)) / (heights.std(0) + 1e-300)
    return (heights * torch.linspace(0.1, FINEST, CUTS).to(points)).sin().sign()


def _imitating(
    model: FittedSDE, points: Tensor, gradients: Tensor, generator: torch.Generator
) -> FittedSDE:
    """With fresh priors, since the old ones may have shrunk away the other branch's terms."""
    pairs = zip(fresh_noise(model, generator), gradients, strict=True)
    return model.with_functions([f.imitating(points, (1,), g) for f, g in pairs], "noise")
