"""The keys that a configuration may hold, and the check that turns it into typed objects."""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

from sdeid.errors import SdeidError
from sdeid.sde.definition import Definition
from sdeid.validation import typed

PRESETS = ("default", "paper", "smoke")


@dataclass
class Evaluation:
    region: Any = None
    start: list[float] | None = None
    duration: float | None = None
    cloud: Any = None
    escape: Any = None
    density: Any = None
    time: float | None = None
    long_time: float | None = None
    held_out: int = 20


@dataclass
class SystemFile(Definition):
    design: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    seed: int
    device: str
    learner: dict[str, Any]
    model: dict[str, Any]
    optimizer: dict[str, Any]
    mode: str
    run: Any  # a folder, or a list of them
    plots: bool
    sweep_plots: bool
    plot_formats: Any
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
    forces: bool
    potential: bool
    noises: int | None
    order: Any
    exposure: float | None
    measurement_noise: Any
    resolution: Any
    clipping: Any
    period: Any
    trend: Any
    hidden: Any
    regimes: Any
    jumps: Any
    outliers: Any
    volatility: Any
    vary: Any
    interacting: bool
    walls: Any
    periodic: Any
    filled: Any
    shared_motion: Any
    conserved: Any
    horizon: Any
    paths: int
    domain: dict[str, Any] | None
    starts: str | None
    quantities: Any
    source: str | None
    target: str | None
    before: Any
    at: dict[str, Any] | None
    system: dict[str, Any]
    sampler: dict[str, Any]
    design: dict[str, Any]
    simulation: dict[str, Any]
    evaluation: dict[str, Any]


def component(values: dict[str, Any], where: str) -> Any:
    """The dataclass that `_target_` names, built from the other keys."""
    try:
        kind = pkgutil.resolve_name(values["_target_"])
    except (AttributeError, ImportError, KeyError, TypeError, ValueError):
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
