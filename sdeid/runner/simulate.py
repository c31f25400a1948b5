"""`mode=simulate`: write the trajectories of a system, or of a saved model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.observe import Data, observe, scheduled_inputs, share_diverged
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.result.result import Result
from sdeid.runner.plan import Plan, Subject
from sdeid.runner.record import Record, log
from sdeid.runner.schema import Config
from sdeid.sampling.base import FixedSampler
from sdeid.sde.base import SDE
from sdeid.sde.boxes import free_variables, place
from sdeid.sde.simulation import divergence_warning, require_survivors
from sdeid.sde.views import comparable

MAX_ROWS = 20_000_000
TRACKS, STEPS = 20, 1000  # by default, for a model that was fitted to a file


def prepare_simulation(
    config: Config, model: Result | None, record: Record
) -> Callable[[], dict[str, Any]]:
    if model and not config.system:
        if not model.reading:
            raise SdeidError("That fit did not finish. Fit again, and simulate the new run.")
        usual = Design(TRACKS, 1, STEPS * model.reading.step).evenly(STEPS)
        config.design = config.design | {"shared": True}
        plan = Plan.simulating(config, Subject.around(model, usual))
    else:
        plan = Plan.simulating(config, model=model)
    design, system, sampler = plan.design, plan.subject.system, plan.sampler
    forcing = scheduled_inputs(system)
    if model and model.structure.timed and not system.structure.timed:
        system = comparable(system, model)[0]  # the starts need a time
    if config.starts:
        starts = _given_starts(config.starts, system)
    elif isinstance(sampler, FixedSampler):
        generator = torch.Generator().manual_seed(config.seed)
        box = system.box.clone()
        if system.structure.timed and not config.system:
            box[1, -1] = box[0, -1]  # a later start would leave the times that were recorded
        starts = place(box, sampler.points(free_variables(box), design.starts, generator))
    else:
        raise SdeidError("An adaptive sampler needs a fit. Use sampler=uniform, sobol or grid.")
    if starts.shape[1] * design.paths * len(design.times) > MAX_ROWS:
        raise SdeidError(
            f"The file would pass {MAX_ROWS:,} rows. Lower sampler.budget or design.paths."
        )

    def simulate() -> dict[str, Any]:
        from sdeid.data.files import write_csv  # late: other modes need not import pandas

        with record.stage("simulate"):
            seed: tuple[int, ...] = (config.seed, 1)
            if config.starts:  # or each round of a campaign would repeat the last one's noise
                seed += tuple(starts.contiguous().view(torch.int64).sum().abs().view(1).tolist())
            sde, points = model or system, starts.to(plan.device)
            data = observe(sde, points, design, plan.simulator, seed, forcing)
        assert isinstance(data, Tracks)
        metrics = divergence_metrics(data)
        with record.stage("write"):
            rows = write_csv(data, system.structure, record.folder / "trajectories.csv")
        count = starts.shape[1]
        return {"n_starts": count, "n_observations": rows - count * design.paths} | metrics

    return simulate


def divergence_metrics(data: Data) -> dict[str, float]:
    share = share_diverged(data)
    require_survivors(share)
    if share:
        log.warning("%s", divergence_warning(share))
    return {"diverged": share}


def _given_starts(path: str, system: SDE) -> Tensor:
    from sdeid.data.files import read_starts

    starts = read_starts(path, system.structure)
    if any(wall.behind(starts).any() for wall in system.structure.walls):
        raise SdeidError(f"A start in {path} is behind a wall. Move it to the allowed side.")
    return starts
