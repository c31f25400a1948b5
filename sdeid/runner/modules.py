"""Build the torch modules that a command names."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sdeid.errors import SdeidError, described
from sdeid.importing import imported
from sdeid.models.modules import Modules, as_module, by_role
from sdeid.runner.schema import component

TARGET = "_target_"


@dataclass(frozen=True)
class TorchModel:
    """Each part is a class's name, or a mapping with `_target_` and the class's arguments."""

    drift: Any = None
    diffusion: Any = None
    potential: Any = None
    hamiltonian: Any = None
    noise_hamiltonians: Any = None
    forces: Any = None

    @classmethod
    def named_in(cls, model: dict[str, Any]) -> "TorchModel":
        """Those of a configuration's `model`; none unless it is model=torch."""
        is_own = model.get(TARGET) == f"{__name__}.{cls.__name__}"
        return component(model, "model") if is_own else cls()

    @property
    def specifications(self) -> dict[str, dict[str, Any]]:
        roles = by_role(vars(self)).items()
        return {role: own if isinstance(own, dict) else {TARGET: own} for role, own in roles}

    def family(self, seed: int) -> Modules:
        specifications = self.specifications
        with seeded(seed):
            modules = {
                role: as_module(_built(own, role), role, {}) for role, own in specifications.items()
            }
        return Modules(modules, {role: _plain(own) for role, own in specifications.items()})

    def for_loading(self) -> dict[str, Any]:
        """A class that is named without arguments gets those that it was trained with."""
        return {
            role: _built(own, role) if len(own) > 1 else _class(own.get(TARGET), role)
            for role, own in self.specifications.items()
        }


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules draw their first weights from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def targets(value: Any) -> Iterator[str]:
    """Every name that building a specification would import."""
    if isinstance(value, dict) and TARGET in value:
        yield str(value[TARGET])
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from targets(inner)


def _class(name: Any, role: str) -> Any:
    return imported(name, f"model.{role}.{TARGET}")


def _built(specification: dict[str, Any], role: str) -> Any:
    import hydra  # late: the Python API does without it

    for name in (specification.get(TARGET), *targets(specification)):
        _class(name, role)
    try:
        return hydra.utils.instantiate(specification, _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise SdeidError(
            f"Building model.{role} raised {described(error.__cause__ or error)}. "
            f"Give its arguments as keys, such as model.{role}.width=32."
        ) from error


def _plain(specification: dict[str, Any]) -> dict[str, Any]:
    """The arguments, unless building them needs more code."""
    arguments = {key: value for key, value in specification.items() if key != TARGET}
    return {} if any(targets(arguments)) or "_args_" in arguments else arguments
