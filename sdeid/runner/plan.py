"""Turn a configuration into the objects of a run, refusing what cannot work before work starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from sdeid.analysis.density import Density
from sdeid.analysis.escape import Escape
from sdeid.analysis.survey import Survey
from sdeid.data.design import Design
from sdeid.data.observe import require_room
from sdeid.errors import SdeidError, is_number, require_count, require_positive
from sdeid.learners.base import Learner, Training
from sdeid.optim.adam import Adam
from sdeid.report.view import Cloud, View
from sdeid.runner.record import CONFIG_FILE
from sdeid.runner.schema import Config, Evaluation, SystemFile, component, given, merged, typed
from sdeid.sampling.base import Sampler
from sdeid.sde.definition import read_box
from sdeid.sde.simulation import Simulator
from sdeid.sde.system import System
from sdeid.sde.time_scale import pace


@dataclass(frozen=True)
class Subject:
    """The true system, and where a model of it is judged."""

    system: System
    design: Design  # its usual one
    view: View
    survey: Survey

    @classmethod
    def of(cls, file: dict[str, Any], overrides: dict[str, Any]) -> "Subject":
        definition = typed(SystemFile, file, "system")
        system = System(definition)
        structure = system.structure
        design = typed(
            Design, {"horizon": _natural_horizon(system)} | definition.design, "system.design"
        )
        evaluation = typed(Evaluation, merged(definition.evaluation, overrides), "evaluation")
        ranges = evaluation.region or {}
        if not isinstance(ranges, dict):
            raise SdeidError("Give evaluation.region as {name: [low, high]}.")
        region = read_box(definition.domain | ranges, structure.variables, "evaluation.region")
        start = evaluation.start or region[0].lerp(region[1], 0.75)[: structure.dimension].tolist()
        cloud = typed(Cloud, evaluation.cloud, "evaluation.cloud") if evaluation.cloud else None
        lists = {"start": start}
        lists |= {"cloud.mean": cloud.mean, "cloud.deviation": cloud.deviation} if cloud else {}
        for key, values in lists.items():
            if len(values) != structure.dimension or not all(map(is_number, values)):
                names = ", ".join(structure.states)
                raise SdeidError(f"Give evaluation.{key} one number each for {names}.")
        duration = 10 * design.horizon if evaluation.duration is None else evaluation.duration
        require_positive("evaluation.duration", duration)
        survey = Survey(
            typed(Escape, evaluation.escape, "evaluation.escape") if evaluation.escape else None,
            typed(Density, evaluation.density, "evaluation.density")
            if evaluation.density
            else None,
        )
        survey.check(structure)
        point = region.new_tensor([*start, *structure.inputs.values()])
        return cls(system, design, View(region, point, duration, cloud), survey)


@dataclass(frozen=True)
class Plan:
    subject: Subject
    learner: Learner
    training: Training
    sampler: Sampler
    design: Design
    simulator: Simulator
    device: torch.device

    @classmethod
    def of(cls, config: Config) -> "Plan":
        require_count("seed", config.seed, least=0, most=2**62)
        subject, device = Subject.of(config.system, config.evaluation), _device(config.device)
        learner: Learner = component(config.learner, "learner")
        sampler: Sampler = component(config.sampler, "sampler")
        structure = learner.assumed(subject.system.structure)
        models = {"": config.model} if "_target_" in config.model else config.model
        families = tuple(component(values, f"model.{k}".strip(".")) for k, values in models.items())
        for family in families:
            family.check(structure.hamiltonian)
        training = Training(families, component(config.optimizer, "optimizer"), config.seed)

        chosen = given(config.design | {"starts": sampler.budget})
        shared = chosen.pop("shared", False)
        usual = replace(subject.design, paths=subject.design.paths if structure.noises else 1)
        usual = typed(Design, vars(usual) | chosen, "design")
        design = usual if shared else learner.design(usual, structure)
        design = typed(Design, vars(design) | chosen, "design")
        if config.mode == "train":
            learner.check(design, structure)
        else:
            design = replace(design, reduced=False)
        if sampler.needs_posterior and isinstance(training.optimizer, Adam):
            raise SdeidError("This sampler needs a posterior. Use optimizer=lm, or sampler=rmas.")
        require_room(design, structure.dimension, device)
        simulator = typed(Simulator, config.simulation, "simulation")
        return cls(subject, learner, training, sampler, design, simulator, device)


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


def _natural_horizon(system: System) -> float:
    """About the system's own time scale, so that no unit of time is assumed."""
    rate = pace(system, system.box.mean(0)[:, None])
    return float(f"{1 / rate:.0e}") if rate > 1e-50 else 1.0


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise SdeidError(f"Unknown device '{name}'. Use cpu, cuda or cuda:<number>.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise SdeidError(f"PyTorch finds no device '{name}'. Use device=cpu, or a CUDA build.")
    return torch.device(name)
