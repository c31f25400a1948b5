"""Drive the sampling loop against a simulated system, and save each round."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis.errors import field_errors
from sdeid.data.observe import Data, observe
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.models.storage import save_model
from sdeid.report.view import Trace
from sdeid.runner.plan import Plan
from sdeid.runner.record import Record
from sdeid.runner.schema import Config
from sdeid.sampling.loop import Round, sample_and_fit
from sdeid.sde.boxes import place

ROUNDS_FILE = "rounds.csv"


def train(config: Config, plan: Plan, record: Record) -> tuple[Round, Trace | None]:
    """Return the last round and, if there were several, their course."""
    system, sampler = plan.subject.system, plan.sampler
    variables = system.structure.variables
    several = sampler.first_count(len(variables), plan.design.starts) < plan.design.starts
    training = replace(plan.training, report=record.note, domain=system.box if several else None)

    def simulate(starts: Tensor, number: int) -> Data:
        with record.stage("simulate"):
            seed = (config.seed, number)
            return observe(system, starts.to(plan.device), plan.design, plan.simulator, seed)

    def fit(data: Data, previous: FittedSDE | None, final: bool) -> Progress:
        with record.stage("fit"):
            return plan.learner.fit(
                data, system.structure, training, previous, final or not several
            )

    truth = system if sampler.residual == "truth" else None
    rounds: list[dict[str, Any]] = []
    starts: list[dict[str, Any]] = []
    cumulative = torch.zeros(())
    with record.stage("sample"):
        for done in sample_and_fit(
            sampler, system.box, plan.design, simulate, fit, config.seed, truth
        ):
            situation = done.situation
            record.model = situation.model
            record.save()
            if not several:
                return done, None
            cumulative = cumulative + situation.residual
            residual = float(situation.residual.square().mean().sqrt())
            row = {"round": done.number, "n_starts": done.data.starts, "residual": residual}
            rounds.append(row | field_errors(system, situation.model))
            starts += [
                {"round": done.number, **dict(zip(variables, start, strict=True))}
                for start in done.added.T.tolist()
            ]
            (record.folder / "rounds").mkdir(exist_ok=True)
            save_model(situation.model, record.folder / "rounds", f"{done.number:03}.safetensors")
            record.write_rows(ROUNDS_FILE, rounds)
            record.write_rows("starts.csv", starts)
    return done, Trace(rounds, place(system.box, situation.starts), situation.points, cumulative)
