"""Turn a configuration into the objects of a run, refusing what cannot work before work starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from sdeid.analysis.density import Density
from sdeid.analysis.escape import Escape
from sdeid.analysis.survey import Survey
from sdeid.data.design import Design
from sdeid.data.observe import require_room
from sdeid.errors import SdeidError, is_number, require_count, require_positive
from sdeid.optim.adam import Adam
from sdeid.report.view import Cloud, View
from sdeid.runner.claim import CONFIG_FILE
from sdeid.runner.design_options import check_options, suited_sampler, with_options
from sdeid.runner.fitting import Fitting
from sdeid.runner.schema import (
    Config,
    Evaluation,
    SystemFile,
    component,
    given,
    merged,
)
from sdeid.sampling.base import Sampler
from sdeid.sde.base import SDE
from sdeid.sde.black_box import BlackBox, system_of
from sdeid.sde.definition import read_box
from sdeid.sde.noise_rank import noise_rank
from sdeid.sde.simulation import Simulator
from sdeid.sde.system import System
from sdeid.sde.time_scale import pace
from sdeid.validation import typed


@dataclass(frozen=True)
class Subject:
    """The true system, and where a model of it is judged."""

    system: SDE
    design: Design  # its usual one
    view: View
    survey: Survey
    natural: bool = False  # whether that design's horizon is only the system's time scale
    held_out: int = 0  # the starts on which a simulator's model is scored

    @property
    def has_truth(self) -> bool:
        return not isinstance(self.system, BlackBox)

    @classmethod
    def around(cls, model: SDE, design: Design) -> "Subject":
        """For a model with no system behind it."""
        view = View(model.box, model.box.mean(0), design.horizon, None)
        return cls(model, design, view, Survey())

    @classmethod
    def of(cls, file: dict[str, Any], overrides: dict[str, Any]) -> "Subject":
        definition = typed(SystemFile, file, "system")
        system = system_of(definition)
        structure = system.structure
        # A simulator is not called here. `with_horizon` asks it, if a run needs to.
        usual = {"horizon": _natural_horizon(system)} if isinstance(system, System) else {}
        design = typed(Design, usual | definition.design, "system.design")
        evaluation = typed(Evaluation, merged(definition.evaluation, overrides), "evaluation")
        ranges = evaluation.region or {}
        if not isinstance(ranges, dict):
            raise SdeidError("Give evaluation.region as {name: [low, high]}.")
        region = read_box(
            definition.domain | ranges, structure.variables, "evaluation.region", structure.timed
        )
        start = evaluation.start or region[0].lerp(region[1], 0.75)[: structure.dimension].tolist()
        cloud = typed(Cloud, evaluation.cloud, "evaluation.cloud") if evaluation.cloud else None
        lists = {"start": start}
        lists |= {"cloud.mean": cloud.mean, "cloud.deviation": cloud.deviation} if cloud else {}
        for key, values in lists.items():
            if len(values) != structure.dimension or not all(map(is_number, values)):
                names = ", ".join(structure.states)
                raise SdeidError(f"Give evaluation.{key} one number each for {names}.")
        duration = 10 * design.horizon
        if structure.timed:  # a model knows nothing of the times after its data
            duration = min(duration, float(system.box[:, -1].diff()) + design.horizon)
        duration = duration if evaluation.duration is None else evaluation.duration
        require_positive("evaluation.duration", duration)
        survey = Survey(
            typed(Escape, evaluation.escape, "evaluation.escape") if evaluation.escape else None,
            typed(Density, evaluation.density, "evaluation.density")
            if evaluation.density
            else None,
            evaluation.time,
        )
        survey.check(structure)
        point = system.points([start], t=system.box[0, -1] if structure.timed else None)[:, 0]
        if evaluation.long_time:
            require_positive("evaluation.long_time", evaluation.long_time)
        if evaluation.held_out:
            require_count("evaluation.held_out", evaluation.held_out, least=2)
        if isinstance(system, BlackBox) and (survey.escape or survey.density or cloud):
            raise SdeidError(
                "evaluation.escape, density and cloud compare with a system's formulas, and a "
                "simulator has none. Leave them out, and use sdeid.analysis on the saved model."
            )
        period = system.period if isinstance(system, System) else None
        view = View(region, point, duration, cloud, evaluation.long_time, period)
        natural = "horizon" not in definition.design
        return cls(system, design, view, survey, natural, evaluation.held_out)

    def with_horizon(self, given: float | None, model: SDE | None = None) -> "Subject":
        """A simulator's horizon: the user's, else the time scale of its model, else its own."""
        system = self.system
        if not isinstance(system, BlackBox):
            return self
        if given is None and self.natural:
            given = _natural_horizon(model) if model else system.natural_horizon()
        design = _overridden(self.design, {} if given is None else {"horizon": given})
        return replace(self, design=design, natural=False)


@dataclass(frozen=True)
class Plan(Fitting):
    """For data that are to be simulated."""

    subject: Subject
    sampler: Sampler
    design: Design
    simulator: Simulator

    @classmethod
    def simulating(
        cls, config: Config, subject: Subject | None = None, model: SDE | None = None
    ) -> "Plan":
        """A `model` is simulated in the system's place."""
        subject = subject or Subject.of(config.system, config.evaluation)
        fitting = Fitting.of(config, subject.system.structure)
        learner, training, device = fitting.learner, fitting.training, fitting.device
        sampler: Sampler = component(config.sampler, "sampler")
        structure = learner.assumed(subject.system.structure)
        if sampler.residual == "truth" and not subject.has_truth:
            raise SdeidError("A simulator has no true residual. Use sampler.residual=data.")
        subject = subject.with_horizon(config.design.get("horizon"), model)

        chosen = given(config.design | {"starts": sampler.budget})
        shared = chosen.pop("shared", False)
        if "steps" in chosen:
            chosen["fractions"] = Design().evenly(chosen.pop("steps")).fractions
        usual = replace(subject.design, paths=subject.design.paths if structure.noises else 1)
        usual = _overridden(usual, chosen)
        design = _overridden(usual if shared else learner.design(usual, structure), chosen)
        if config.mode == "train":
            learner.check(design, structure)
            if not shared:
                natural = subject.natural and "horizon" not in chosen
                design = with_options(design, chosen, subject.system, natural, fitting, sampler)
        else:
            design = replace(design, reduced=False)
        check_options(design, subject.system, fitting, sampler, config.mode)
        sampler = suited_sampler(sampler, design, subject.system)
        if sampler.needs_posterior and isinstance(training.optimizer, Adam):
            raise SdeidError("This sampler needs a posterior. Use optimizer=lm, or sampler=rmas.")
        require_room(design, structure.dimension, device)
        simulator = typed(Simulator, config.simulation, "simulation")
        if config.mode == "simulate" or not subject.has_truth:
            simulator = (model or subject.system).integrator(simulator.method, simulator.step)
        elif not simulator.method and subject.system.default_method == "rk4" and structure.noises:
            method = learner.integrator
            if design.reduced and noise_rank(subject.system) < structure.dimension:
                method = "rk4_levy"  # large clouds show the ∫ W dt in the directions without noise
            simulator = replace(simulator, method=method)
        return cls(learner, training, device, subject, sampler, design, simulator)


def saved_config(run: Path) -> dict[str, Any]:
    """Read as plain data: nothing in a saved run is imported or called."""
    path = (run if run.is_dir() else run.parent) / CONFIG_FILE
    try:
        config = yaml.safe_load(path.read_text(encoding="utf-8"))
        if not isinstance(config["system"], dict):
            raise TypeError
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        raise SdeidError(
            f"{path} is missing or damaged, so the run's system is unknown. Restore it, or open "
            "the model alone with sdeid.load."
        ) from None
    return config


def _overridden(design: Design, chosen: dict[str, Any]) -> Design:
    return typed(Design, vars(design) | chosen, "design")


def _natural_horizon(system: SDE) -> float:
    """About the system's own time scale, so that no unit of time is assumed."""
    rate = pace(system, system.box.mean(0)[:, None])
    return float(f"{1 / rate:.0e}") if rate > 1e-50 else 1.0
