"""Keep a scoring step safe: G above zero, the instrument within bounds, the loss from leaping."""

from dataclasses import replace

import torch
from torch import Tensor

from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.likelihood import Point
from sdeid.learners.transition.passes import Passes
from sdeid.learners.transition.proposal import Proposal
from sdeid.learners.transition.resolution import Resolution
from sdeid.models.fitted import FittedSDE
from sdeid.models.positive import PositiveModel

HALVINGS = 6
LOG_STEP = 1.5
NEGLIGIBLE = 0.02  # a share of the usual G


def guarded(
    passes: Passes,
    point: Point,
    target: Estimate,
    growth: Tensor,
    resolution: Resolution,
    share: float,
    changes: int,
) -> tuple[Point, float]:
    """Go a share of the way, or less, and enlarge by `growth`. Return where, and the share taken.

    The score is not quite the loss's gradient, so the loss has some slack.
    """
    theta = point.estimate.theta()
    slack = 0.003 * point.count + 10 * (changes + 2) * min(float(point.dispersions.max()), 10)
    for _ in range(HALVINGS):
        new = theta.lerp(target.theta(), share)
        for k, bounds in enumerate(target.instrument.bounds(), len(target.model.theta())):
            new[k].clamp_(*bounds)
        grown = enlarged(moved := target.with_theta(new), growth)
        after = passes.at(grown, resolution, afresh=grown is not moved)
        shrunk = (after.resolution.usual / resolution.usual).prod() < 0.5
        lower = after.local.loss < point.local.loss + slack
        if after.finite and after.lost < point.lost + 0.02 and (lower or shrunk):
            return after, share
        share /= 2 if share > 0.2 else 4
    return point, 0.0


def with_safe_noise(point: Point, proposal: Proposal) -> tuple[Proposal, bool]:
    """Shorten the noise's step so that no variance among the data turns negative, or changes its
    logarithm by much. Also return whether one would have turned negative."""
    start, target, (points, times) = point.estimate, proposal.estimate, point.probes
    if not start.model.noise_functions:
        return proposal, False
    now, then = (_variances(estimate.model, points) for estimate in (start, target))
    usual = now.mean(1) if start.model.structure.known else point.resolution.usual / times.mean()
    crossing = (then < -NEGLIGIBLE * usual[:, None]) & (then < now)
    if crossed := bool(crossing.any()):
        share = max(0.05, 0.8 * float((now / (now - then))[crossing].min()))
    elif isinstance(start.model, PositiveModel):
        before, after = (torch.cat(e.model.evaluate(points, noise=(0,))) for e in (start, target))
        share = LOG_STEP / float((after - before).abs().max().clamp_min(LOG_STEP))
    else:
        return proposal, False
    shares = torch.full_like(start.theta(), share)
    shares[: len(start.model.theta("drift"))] = 1
    target = target.with_theta(start.theta().lerp(target.theta(), shares))
    return replace(proposal, estimate=target), crossed


def enlarged(estimate: Estimate, determined: Tensor) -> Estimate:
    """With more terms in each smooth function that could use them; itself if none could."""
    old = estimate.model.functions()
    new = [f.enlarged(determined[span]) for f, span in zip(old, estimate.spans(), strict=True)]
    same = new == list(old)
    return estimate if same else replace(estimate, model=estimate.model.with_functions(new))


def _variances(model: FittedSDE, points: Tensor) -> Tensor:
    return model.kramers_moyal(points)[model.reported_rows[len(model.structure.unknown) :]]
