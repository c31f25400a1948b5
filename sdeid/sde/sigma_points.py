"""Sigma points: a few points that stand in for a distribution."""

import torch
from torch import Tensor


def sigma_points(mean: Tensor, root: Tensor, nodes: Tensor, centre: bool = False) -> Tensor:
    """The points m + ξₖ Lⱼ, for each node ξₖ and each column Lⱼ of a root of the covariance.

    The mean is (d, ...) and the root (d, columns, ...). The nodes are (k,), or (k, columns, ...) if
    they differ between columns. The result is (d, k · columns, ...), node by node, after the mean
    itself if `centre` is set. The nodes ±√columns with equal weights give the cubature rule.
    """
    (d, columns, *rest), first, count = root.shape, int(centre), nodes.shape[0]
    points = mean.new_empty(d, first + count * columns, *rest)
    points[:, :first] = middle = mean[:, None]
    nodes = nodes if nodes.ndim > 1 else nodes.view(count, 1, *[1] * len(rest))
    arms = points[:, first:].view(d, count, columns, *rest)
    torch.addcmul(middle[:, None], root[:, None], nodes, out=arms)
    return points


def cubature_points(mean: Tensor, root: Tensor) -> Tensor:
    """Equally weighted points, (d, 2 · columns, ...), with this mean and the covariance L Lᵀ."""
    return sigma_points(mean, root, mean.new_tensor([1.0, -1.0]) * root.shape[1] ** 0.5)
