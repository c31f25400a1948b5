"""Summaries of clouds of paths: a few points that stand in for each, and its neighbours."""

import scipy
import torch
from torch import Tensor

from sdeid.sde.sigma_points import cubature_points


def principal_points(mean: Tensor, covariance: Tensor, axes: int) -> Tensor:
    """Equally weighted points, (d, ..., 2·axes), with the cloud's mean and its covariance along
    its widest axes. With all d axes, they are the unscented transform's sigma points."""
    matrices = covariance.movedim((0, 1), (-2, -1))
    # Correlations, so that which axes are widest does not depend on units.
    unit = matrices.diagonal(dim1=-2, dim2=-1).sqrt()[..., None].clamp_min(1e-150)
    values, vectors = torch.linalg.eigh((matrices / unit / unit.mT).cpu())
    root = (vectors * values.clamp_min(0).sqrt()[..., None, :])[..., -axes:]
    root = (root.to(unit) * unit).movedim((-2, -1), (0, 1))
    return cubature_points(mean, root).movedim(1, -1).contiguous()


def neighbours(centres: Tensor, count: int) -> Tensor:
    """For each of the centres, (variables, n), the indices of its nearest others: (n, count)."""
    scaled = ((centres - centres[:, :1]) / (centres.std(1, keepdim=True) + 1e-300)).T.cpu().numpy()
    ranks = list(range(2, min(count + 1, len(scaled)) + 1))
    nearest = scipy.spatial.KDTree(scaled).query(scaled, ranks)[1]
    return torch.as_tensor(nearest, device=centres.device)
