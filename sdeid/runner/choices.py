"""The learners and models that `sdeid.fit` knows by name, as conf/ does for the command line."""

import functools
from dataclasses import fields
from typing import Any

from torch import nn

from sdeid.errors import SdeidError, unknown
from sdeid.learners.base import Method
from sdeid.learners.kramers_moyal import KramersMoyal
from sdeid.learners.likelihood import Likelihood
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.shnn import SHNN
from sdeid.learners.spinode import Spinode
from sdeid.learners.transition.learner import Transition
from sdeid.models.formula import Formulas
from sdeid.models.mlp import MLP
from sdeid.models.modules import Modules, as_module, by_role
from sdeid.models.smooth import Smooth
from sdeid.models.sparse import Sparse
from sdeid.runner.modules import seeded
from sdeid.validation import typed

LEARNERS: dict[str, Method] = {
    "transition": Transition(),
    "gauss3": Quadrature(),
    "gauss2": Quadrature(rule="gauss2"),
    "simpson": Quadrature(rule="simpson"),
    "kramers_moyal": KramersMoyal(),
    "likelihood": Likelihood(),
    "shnn": SHNN(),
    "spinode": Spinode(),
}
MODELS: dict[str, tuple[type, ...]] = {
    "auto": (Sparse, Smooth, MLP),
    "sparse": (Sparse,),
    "formula": (Formulas,),
    "smooth": (Smooth,),
    "mlp": (MLP,),
}


def field_names(*kinds: type) -> set[str]:
    return {entry.name for kind in kinds for entry in fields(kind)}


MODEL_KEYS = field_names(*(kind for kinds in MODELS.values() for kind in kinds))
TRANSITION_KEYS = field_names(Transition) - field_names(Method)


def build_learner(choice: Any, keys: dict[str, Any]) -> Method:
    """`choice` is a name or a learner. `keys` are those of the default learner that were given."""
    if not isinstance(choice, Method) and str(choice) not in LEARNERS:
        raise unknown("learner", choice, LEARNERS)
    learner = choice if isinstance(choice, Method) else LEARNERS[choice]
    if strays := set(keys) - field_names(type(learner)):
        raise SdeidError(f"{min(strays)} applies only to learner='transition'.")
    return typed(type(learner), vars(learner) | keys, "learner") if keys else learner


def is_module(value: Any) -> bool:
    """Whether it is a torch module, its class, or a list of those."""
    if isinstance(value, list | tuple):
        return any(map(is_module, value))
    return isinstance(value, nn.Module | type | functools.partial)


def build_families(
    name: Any, keys: dict[str, Any], hamiltonian: bool = False, seed: int = 0
) -> tuple[Any, ...]:
    """Each key goes to the family that has it. With no name, the keys imply the model."""
    if isinstance(name, nn.Module):
        name, keys = "torch", {"hamiltonian" if hamiltonian else "drift": name} | keys
    if name == "torch" or (name is None and any(map(is_module, keys.values()))):
        with seeded(seed):
            return (Modules({role: as_module(m, role, {}) for role, m in by_role(keys).items()}),)
    if name is None:
        formula = {"drift", "diffusion", "hamiltonian", "potential"} & set(keys)
        name = "formula" if formula else "sparse" if keys else "auto"
    if str(name) not in MODELS:
        raise unknown("model", name, [*MODELS, "torch"])
    known = field_names(*MODELS[name])
    if strays := set(keys) - known:
        raise unknown("key", f"model.{min(strays)}", [f"model.{key}" for key in known])
    return tuple(
        typed(kind, {key: keys[key] for key in field_names(kind) & set(keys)}, "model")
        for kind in MODELS[name]
    )
