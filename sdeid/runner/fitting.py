"""What a fit needs whatever the data, for the command line and for `sdeid.fit` alike."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from sdeid.data.measurements import Measurements
from sdeid.errors import SdeidError, require_count
from sdeid.learners.base import Method, Training
from sdeid.learners.equations import Progress
from sdeid.models.formula import Formulas
from sdeid.models.modules import Modules
from sdeid.runner.modules import TorchModel
from sdeid.runner.schema import Config, component
from sdeid.runner.units import is_for_units
from sdeid.sde.structure import Structure


@dataclass(frozen=True)
class Fitting:
    learner: Method
    training: Training
    device: torch.device

    @classmethod
    def of(cls, config: Config, structure: Structure) -> "Fitting":
        return cls.checked(*cls.parts(config), config.device, structure)

    @staticmethod
    def parts(config: Config) -> tuple[Method, Training]:
        learner: Method = component(config.learner, "learner")
        models: dict[str, Any] = {"": config.model} if "_target_" in config.model else config.model
        families = tuple(component(values, f"model.{k}".strip(".")) for k, values in models.items())
        require_count("seed", config.seed, least=0, most=2**62)
        families = tuple(
            f.family(config.seed) if isinstance(f, TorchModel) else f for f in families
        )
        return learner, Training(families, component(config.optimizer, "optimizer"), config.seed)

    @staticmethod
    def checked(
        learner: Method, training: Training, device: str, structure: Structure
    ) -> "Fitting":
        """Refuse a pairing that cannot work."""
        training = learner.suited(training)
        for family in training.families:
            # The user's own drift takes the place of the form that a system declares.
            has_drift = isinstance(family, Formulas | Modules) and family.has_drift
            if has_drift and (structure.gradient or isinstance(family, Modules)):
                learner = replace(learner, hamiltonian=False)
            family.check(learner.assumed(structure).hamiltonian)
            if isinstance(family, Modules):
                family.check_roles(learner.assumed(structure))
        return Fitting(learner, training, _device(device))


def fit_measurements(fitting: Fitting, data: Measurements, final: bool = True) -> Progress:
    tracks = data.tracks.to(fitting.device)
    if is_for_units(fitting.learner, fitting.training, data):
        from sdeid.learners.units import network, particles  # late: few runs need them

        method = particles.fit_particles if data.structure.interacting else network.fit_network
        family = fitting.learner.suited(fitting.training).families[0]
        return method(tracks, data.structure, family, fitting.training.report)
    training = replace(fitting.training, undeclared=data.undeclared)
    fit = fitting.learner.fit(tracks, data.structure, training, final=final)
    return fit._replace(model=fit.model.to("cpu"))


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise SdeidError(f"Unknown device '{name}'. Use cpu, cuda or cuda:<number>.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise SdeidError(f"PyTorch finds no device '{name}'. Use device=cpu, or a CUDA build.")
    return torch.device(name)
