"""In how many directions the noise acts."""

import torch

from sdeid.sde.base import SDE
from sdeid.sde.boxes import volume_points

FAINT = 0.03  # a direction counts if its amplitude is at least this share of the strongest
PROBES = 256


def noise_rank(sde: SDE) -> int:
    """The rank of G at most points of the box, with each state in units of its range."""
    g = sde.coefficients(volume_points(sde.box, PROBES))[1].nan_to_num(0, 0, 0)
    if not g.numel():
        return 0
    amplitudes = torch.linalg.svdvals(g.permute(2, 0, 1) / sde.box.diff(dim=0).T[: len(g)])
    return int(((amplitudes > FAINT * amplitudes[:, :1]).double().mean(0) > 0.5).sum())


def noises_are_confounded(sde: SDE) -> bool:
    """Whether G leaves the noise Hamiltonians open, beyond a constant rotation.

    G is the metric Σ dHₖ² that the map H = (H1, H2, ...) pulls back. If the gradients are
    independent, H fills a region, and only a rigid motion keeps its lengths. If not, H traces a
    curve or a surface, which can be bent: the rotation may then vary from point to point.
    """
    several = sde.structure.hamiltonian and sde.structure.noises > 1
    return several and noise_rank(sde) < sde.structure.noises
