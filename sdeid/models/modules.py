"""`model=torch`: the user's own modules, each for one part of the SDE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from sdeid.errors import SdeidError, described, unknown
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.models.module import ModuleFunction
from sdeid.models.smooth import Smooth
from sdeid.sde.structure import Structure

KEYS = ("drift", "diffusion", "potential", "hamiltonian", "noise_hamiltonians", "forces")


def by_role(keys: Mapping[str, Any]) -> dict[str, Any]:
    """With one entry for each of the noise Hamiltonians, and none for what is left out."""
    if strays := set(keys) - set(KEYS):
        raise unknown("part of the model", min(strays), KEYS)
    roles = {key: value for key, value in keys.items() if value is not None}
    noises = roles.pop("noise_hamiltonians", [])
    noises = noises if isinstance(noises, list | tuple | nn.ModuleList) else [noises]
    return roles | {f"noise_hamiltonians[{k}]": value for k, value in enumerate(noises)}


def as_module(value: Any, role: str, arguments: Mapping[str, Any]) -> nn.Module:
    """A module as it is, or one that a class builds from the arguments."""
    if callable(value) and not isinstance(value, nn.Module):
        try:
            value = value(**arguments)
        except Exception as error:
            raise SdeidError(
                f"Building the module for {role} raised {described(error)}. Give it its arguments."
            ) from error
    if not isinstance(value, nn.Module):
        raise SdeidError(f"{role} is a {type(value).__name__}. Give a torch.nn.Module.")
    return value


@dataclass(frozen=True)
class Modules:
    """A part that has no module is a smooth series."""

    modules: dict[str, nn.Module]  # by role
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # that built each

    def __post_init__(self) -> None:
        if not self.modules:
            raise SdeidError(
                f"model=torch needs a module for one of {', '.join(KEYS)}, as in "
                "model.drift._target_=my_package.MyNet."
            )

    @property
    def has_drift(self) -> bool:
        return "drift" in self.modules

    def check(self, hamiltonian: bool) -> None:
        """See `check_roles`, which is given the whole structure."""

    def check_roles(self, structure: Structure) -> None:
        roles = ["potential" if structure.gradient else "drift"]
        if structure.hamiltonian:
            roles = ["hamiltonian", *(f"noise_hamiltonians[{k}]" for k in range(structure.noises))]
        if structure.forces:
            roles.append("forces")
        if structure.noises and not structure.hamiltonian:
            roles.append("diffusion")
        if strays := set(self.modules) - set(roles):
            raise SdeidError(
                f"This fit has no {min(strays)}, only {', '.join(roles)}. Give modules for those; "
                "or change learner.hamiltonian, or for a file hamiltonian=, forces= or potential=."
            )

    def build(
        self, states: int, box: Tensor, scale: Tensor, generator: torch.Generator, role: str = ""
    ) -> tuple[Function, ...]:
        if role not in self.modules:
            return Smooth().build(states, box, scale, generator)
        arguments = self.arguments.get(role, {})
        return (ModuleFunction.of(self.modules[role], role, arguments, states, box, len(scale)),)


def with_modules(model: FittedSDE, given: Mapping[str, Any]) -> FittedSDE:
    """A loaded model, with the caller's modules or classes, by role, in their places."""
    own = {f.role: f for f in model.functions() if isinstance(f, ModuleFunction)}
    if strays := set(given) - set(own):
        raise SdeidError(f"The saved model has no module for {min(strays)}. Leave that out.")
    for role, function in own.items():
        if role not in given:
            key = role.partition("[")[0]
            raise MissingModule(
                f"The model's {role} is a {function.name}, and a saved run holds no code. Supply "
                f"it, as in sdeid.load(run, {key}={function.name}), or on the command line "
                f"model.{key}._target_=my_package.{function.name}."
            )
    functions = [
        f.attached(as_module(given[f.role], f.role, f.arguments))
        if isinstance(f, ModuleFunction)
        else f
        for f in model.functions()
    ]
    return replace(model.with_functions(functions), posterior=model.posterior)


class MissingModule(SdeidError):
    """A saved model needs a module that the caller did not supply."""
