"""Identify stochastic differential equations, Hamiltonian ones included, from trajectories."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sdeid.errors import FitWarning, SdeidError

if TYPE_CHECKING:
    from os import PathLike

    from pandas import DataFrame
    from torch.nn import Module

    from sdeid.learners.base import Method
    from sdeid.result.result import Result
    from sdeid.sde.base import SDE

__all__ = ["FitWarning", "SdeidError", "compare", "fit", "load", "save", "system"]

# The imports below are late, so that `--help` need not wait for torch.


def fit(
    data: Any,
    dt: float | str | None = None,
    *,
    columns: dict[str, Any] | None = None,
    layout: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    skiprows: int = 0,
    timezone: str | None = None,
    metres: bool = False,
    learner: str | Method | None = None,
    model: str | Module | None = None,
    order: int | list[int] | None = None,
    exposure: float | None = None,
    measurement_noise: float | list[float] | None = None,
    resolution: float | list[float] | bool | str | None = None,
    clipping: bool | str | None = None,
    period: float | str | list[float | str] | None = None,
    trend: bool | str | None = None,
    hidden: int | bool | str | None = None,
    regimes: int | bool | str | None = None,
    jumps: bool | str | None = None,
    outliers: bool | str | None = None,
    volatility: bool | str | None = None,
    vary: list[str] | str | None = None,
    interacting: bool = False,
    walls: Any = None,
    periodic: dict[str, float] | bool | str | None = None,
    filled: bool | str | None = None,
    shared_motion: bool | str | None = None,
    conserved: bool | str | None = None,
    angles: list[str] | str | None = None,
    hamiltonian: Any = False,
    forces: Any = False,
    potential: Any = False,
    noises: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    **model_keys: Any,
) -> Result:
    """Fit an SDE to a path, a glob, an array, a list of arrays, or a pandas or xarray object.

    The arguments are the command line's keys; docs/data.md describes them. Any others go to the
    model, such as `diffusion="s*x**b"` or `terms=["tanh(x)"]`, or a torch module, as in
    `drift=MyNet()`. Print the result for its equations and its verdict; its `summary` holds all the
    figures. A failed verdict is also a `FitWarning`.
    """
    keys = dict(locals())
    from sdeid.runner import api

    return api.fit(keys.pop("model_keys"), keys | {"columns": columns or {}})


def compare(
    *fits: Result | str | PathLike[str], **named: Result | str | PathLike[str]
) -> DataFrame:
    """Rank fits of the same data, by the selector's criterion and by their held-out scores.

    Each is a result, a run's folder or a sweep's; a keyword gives it a name. docs/comparing.md
    describes the columns.
    """
    from sdeid.runner import compare

    return compare.compare(fits, named)


def load(run: str | PathLike[str], **modules: Any) -> Result:
    """Open the model in a run's folder, or a model file. Nothing in the file is executed.

    So a model of your own torch modules needs them again, or their classes: `drift=MyNet`.
    """
    from sdeid.models.modules import by_role
    from sdeid.result.storage import load_model

    return load_model(run, by_role(modules))


def save(model: Result, path: str | PathLike[str]) -> None:
    """Write a fitted model to a file that `load` opens."""
    from pathlib import Path

    from sdeid.result.storage import save_model

    save_model(model, Path(path).parent, Path(path).name)


def system(source: str | PathLike[str]) -> SDE:
    """A built-in system by its name, or the system in a YAML file."""
    from sdeid.runner.options import open_system

    return open_system(source)
