"""Drive the sampling loop against a simulated system, and save each round."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sdeid.analysis.errors import field_errors
from sdeid.data.observe import Data, observe, share_diverged
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.models.modules import Modules
from sdeid.report.view import Trace
from sdeid.runner.black_box import Judge, observe_once
from sdeid.runner.plan import Plan
from sdeid.runner.record import Record
from sdeid.runner.rounds import Rounds
from sdeid.runner.schema import Config
from sdeid.sampling.loop import Round, sample_and_fit
from sdeid.sde.base import SDE
from sdeid.sde.boxes import free_variables
from sdeid.sde.simulation import require_survivors


def train(config: Config, plan: Plan, record: Record) -> tuple[Round, Trace | None]:
    """Return the last round and, if there were several, their course."""
    system, sampler = plan.subject.system, plan.sampler
    several = (
        sampler.first_count(free_variables(system.box), plan.design.starts) < plan.design.starts
    )
    training = replace(plan.training, report=record.note, domain=system.box if several else None)

    def simulate(starts: Tensor, number: int) -> Data:
        with record.stage("simulate"):
            starts, seed = starts.to(plan.device), (config.seed, number)
            if plan.subject.has_truth:
                return observe(system, starts, plan.design, plan.simulator, seed)
            return observe_once(system, starts, plan.design, seed, record.folder, f"{number:03}")

    def fit(data: Data, previous: FittedSDE | None, final: bool) -> Progress:
        require_survivors(share_diverged(data))
        with record.stage("fit"):
            return plan.learner.fit(
                data, system.structure, training, previous, final or not several
            )

    truth = system if sampler.residual == "truth" else None
    errors: Callable[[SDE], dict[str, float]] = functools.partial(field_errors, system)
    if not plan.subject.has_truth:
        with record.stage("simulate"):
            errors = Judge(config, plan.subject, record.folder).errors
    rounds = Rounds(record, system, errors)
    family = training.families[0]
    resume = rounds.resume(plan.device, family.modules if isinstance(family, Modules) else {})
    loop = sample_and_fit(
        sampler, system.box, plan.design, simulate, fit, config.seed, truth, resume
    )
    while True:
        with record.stage("sample"):
            done = next(loop)
            record.model = done.situation.model
            record.save()
            if not several:
                return done, None
            rounds.add(done)
            if done.last:  # no checkpoint: the metrics need more of this fit than its model
                return done, rounds.trace(done)
        rounds.checkpoint(done.position)
