"""The smoother: the states at each row, given the rows after it as well as those before."""

import torch
from torch import Tensor

from sdeid.resources import parallel_map
from sdeid.sde.matrices import diagonal, product
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.windows import Windows


def smooth(
    likelihood: Likelihood, model: StateSpaceModel, discretisation: Discretisation
) -> tuple[Tensor, Tensor]:
    """The mean and the variance of every state at every row, each as (states, rows).

    This is the Rauch–Tung–Striebel smoother in the modified Bryson–Frazier form, which inverts no
    state covariance. With the filter's m and P, its gain K and the flow's Jacobian Φ, it runs

        λ ← Φᵀ (Hᵀ S⁻¹ v + (I − K H)ᵀ λ),    Λ ← Φᵀ (Hᵀ S⁻¹ H + (I − K H)ᵀ Λ (I − K H)) Φ

    backwards, and gives m + P λ and P − P Λ P. It is exact for a linear model, and costs about two
    passes of the filter.
    """
    tracks, filter = likelihood.tracks, likelihood.filter(model, discretisation)
    d = model.sde.structure.dimension
    if not filter.recursive:
        return tracks.states, torch.zeros_like(tracks.states)
    means, covariances = filter.first(torch.arange(len(tracks.times), device=tracks.times.device))
    variances = diagonal(covariances).clone()
    steps_of = filter.steps
    if model.mixing_parts:
        steps_of = likelihood.mixture(model, discretisation).likeliest_steps
    heads = tracks.first.nonzero()[:, 0]
    ends = torch.cat([heads[1:], heads.new_tensor([len(tracks.first)])])

    def fill(windows: Windows) -> None:
        # Each window looks as far ahead as it looks back, within its track.
        limits = ends[torch.searchsorted(heads, windows.begin, right=True) - 1]
        longer = windows.extended((windows.end + likelihood.lead).minimum(limits))
        score, information = means.new_zeros(d, len(limits)), means.new_zeros(d, d, len(limits))

        def keep(rows: Tensor, wanted: Tensor, mean: Tensor, covariance: Tensor) -> None:
            gained = (product(covariance, information) * covariance).sum(1)
            means[:, rows[wanted]] = (mean + product(covariance, score))[:, wanted]
            variances[:, rows[wanted]] = (diagonal(covariance) - gained).clamp_min(0)[:, wanted]

        steps = zip(steps_of(longer), longer.rows()[2][1:], strict=True)
        for step, counted in reversed(list(steps)):
            keep(step.rows, counted & (step.rows < windows.end), *step.updated())
            seen, kept = (product(matrix, step.transfer(0)) for matrix in step.update_maps())
            weighed, back = product(seen.transpose(0, 1), step.precision), kept.transpose(0, 1)
            score = product(weighed, step.innovation) + product(back, score)
            information = product(weighed, seen) + product(back, product(information, kept))
        opening = tracks.first[windows.first_counted - 1]
        keep(windows.begin, opening, step.mean, step.covariance)

    parallel_map(fill, likelihood.chunks(20 * d**2 * likelihood.lead), tracks.times.device)
    return means, variances
