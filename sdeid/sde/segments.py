"""A few long paths, solved in all their segments at once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sdeid.sde.dynamics import Dynamics

SEGMENTS = 25
MOST_VALUES, LEAST_STEPS = 100, 2000
MOST_DRAWS = 10_000_000  # which are all held at once
TOLERANCE = 1e-10  # of the gap between two segments, as a share of the state's range
CONTRACTION = 0.01  # of the typical gap in one sweep, without which the sweeps would not pay


def suits_segments(sde: Dynamics, x: Tensor, times: Sequence[float], step: float) -> bool:
    """Whether the time would go on calls and not on arithmetic, in intervals that are all alike."""
    return (
        x.numel() <= MOST_VALUES
        and x.dtype == torch.float64
        and len(times) > SEGMENTS
        and LEAST_STEPS < (times[-1] - times[0]) / step < MOST_DRAWS / max(1, x.numel())
        and np.allclose(np.diff(times), times[1] - times[0], rtol=1e-11, atol=0)
        and not (sde.latent or sde.structure.timed or sde.structure.walls)
    )


def in_segments(
    walk: Callable[[Tensor, Tensor], Tensor], x: Tensor, noise: Tensor
) -> Tensor | None:
    """The states at the end of each interval, by multiple shooting. None if it converges slowly.

    A step costs hardly more for 500 paths than for 20. So every segment is walked at once, from
    where the one before it ended in the last sweep. Under the same noise, the paths of a
    dissipative SDE forget their starts, and a few sweeps close the gaps. `SEGMENTS` always do.

    `noise` is (intervals, draws, noises, ..., paths). `walk` takes states, (d, ..., paths), and
    such a noise, and returns (intervals, d, ..., paths).
    """
    count, paths = len(noise), x.shape[-1]
    padding = noise.new_zeros(-count % SEGMENTS, *noise.shape[1:])
    noise = torch.cat(torch.cat([noise, padding]).chunk(SEGMENTS), dim=-1)
    starts, typical = x.tile(SEGMENTS), []
    for sweep in range(SEGMENTS):
        states = walk(starts, noise)
        ends = torch.cat([x, states[-1, ..., :-paths]], dim=-1)
        gaps = (ends - starts).abs().flatten(1)
        low, high = ends.flatten(1).nanquantile(ends.new_tensor([0.1, 0.9]), dim=1)[..., None]
        closed = (gaps <= TOLERANCE * (high - low)) | (ends.isnan() & starts.isnan()).flatten(1)
        if closed.all():
            break
        typical.append(gaps.nanmedian(1).values)
        if sweep == 1 and not (typical[1] <= CONTRACTION * typical[0]).all():
            return None
        starts = ends
    return torch.cat(states.chunk(SEGMENTS, dim=-1))[:count]
