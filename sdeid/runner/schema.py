"""The keys that a configuration may hold, and the check that turns it into typed objects."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hydra.utils import get_class
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sdeid.errors import SdeidError, unknown
from sdeid.sde.definition import Definition

T = TypeVar("T")

PRESETS = ("default", "paper", "smoke")


@dataclass
class Evaluation:
    region: Any = None
    start: list[float] | None = None
    duration: float | None = None
    cloud: Any = None
    escape: Any = None
    density: Any = None


@dataclass
class SystemFile(Definition):
    design: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)


@dataclass
class Choices:
    """What a fit needs, whatever the data."""

    seed: int
    device: str
    learner: dict[str, Any]
    model: dict[str, Any]
    optimizer: dict[str, Any]


@dataclass
class Config(Choices):
    mode: str
    run: str | None
    plots: bool
    sweep_plots: bool
    score: str | None
    preset: str
    data: str | None
    dt: Any
    columns: dict[str, Any]
    layout: str | None
    sep: str | None
    decimal: str | None
    skiprows: int
    timezone: str | None
    metres: bool
    angles: Any
    hamiltonian: bool
    noises: int | None
    order: int | None
    exposure: float | None
    measurement_noise: Any
    domain: dict[str, Any] | None
    starts: str | None
    system: dict[str, Any]
    sampler: dict[str, Any]
    design: dict[str, Any]
    simulation: dict[str, Any]
    evaluation: dict[str, Any]


def typed(kind: type[T], values: Any, where: str) -> T:
    """An instance of a dataclass. Hydra lets `+typo=1` through, so every key is checked again."""
    names = [entry.name for entry in dataclasses.fields(kind)]  # type: ignore[arg-type]
    prefix = f"{where}." if where else ""
    if not isinstance(values, dict):
        raise SdeidError(f"{where} is {values!r}. Give it keys from: {', '.join(names)}.")
    for key in values:
        if key not in names:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in names])
    schema, checked = OmegaConf.structured(kind), {}
    OmegaConf.set_readonly(schema, False)
    for key, value in values.items():
        try:
            schema[key] = value
            checked[key] = OmegaConf.to_container(OmegaConf.masked_copy(schema, key))[key]  # type: ignore[index]
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise SdeidError(f"{prefix}{key} cannot be {value!r}: {cause}. Correct it.") from None
    if missing := OmegaConf.missing_keys(schema):
        raise SdeidError(f"{prefix}{min(missing)} is missing. Give it a value.")
    return kind(**checked)


def component(values: dict[str, Any], where: str) -> Any:
    """The dataclass that `_target_` names, built from the other keys."""
    try:
        kind = get_class(values["_target_"])
    except (ImportError, KeyError, ValueError):
        raise SdeidError(
            f"{where}._target_ is {values.get('_target_')!r}. Name a class that can be imported."
        ) from None
    return typed(kind, {k: v for k, v in values.items() if k not in ("_target_", *PRESETS)}, where)


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Overrides that are not null win. One that is a mapping changes only the keys it has."""
    return base | {
        key: base[key] | value
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in given(overrides).items()
    }
