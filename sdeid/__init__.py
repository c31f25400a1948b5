"""Identify stochastic differential equations, Hamiltonian ones included, from trajectories."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sdeid.errors import SdeidError

if TYPE_CHECKING:
    from os import PathLike

    from sdeid.models.fitted import FittedSDE
    from sdeid.sde.base import SDE

__all__ = ["SdeidError", "fit", "load", "save", "system"]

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
    learner: str = "transition",
    model: str | None = None,
    order: int | None = None,
    exposure: float | None = None,
    measurement_noise: float | list[float] | None = None,
    angles: list[str] | str | None = None,
    hamiltonian: bool | str = False,
    noises: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    **model_keys: Any,
) -> FittedSDE:
    """Fit an SDE to a path, a glob, an array, a list of arrays, or a pandas or xarray object.

    The arguments are the command line's keys; docs/data.md describes them. Any others go to the
    model, such as `diffusion="s*x**b"` or `terms=["tanh(x)"]`. Print the result for its equations;
    its `summary` holds the verdict, and what was found out about the instrument.
    """
    from sdeid.runner import api
    from sdeid.runner.measurements import Source

    reading = sep, decimal, skiprows, timezone, metres
    source = Source(data, dt, columns or {}, layout, angles, hamiltonian, noises, *reading)  # type: ignore[arg-type]
    settings = {"learner": learner, "model": model, "seed": seed, "device": device}
    instrument = {"order": order, "exposure": exposure, "measurement_noise": measurement_noise}
    return api.fit(source, settings | instrument, model_keys)


def load(run: str | PathLike[str]) -> FittedSDE:
    """Open the model in a run's folder, or a model file. Nothing in the file is executed."""
    from sdeid.models.storage import load_model

    return load_model(run)


def save(model: FittedSDE, path: str | PathLike[str]) -> None:
    """Write a fitted model to a file that `load` opens."""
    from pathlib import Path

    from sdeid.models.storage import save_model

    save_model(model, Path(path).parent, Path(path).name)


def system(source: str | PathLike[str]) -> SDE:
    """A built-in system by its name, or the system in a YAML file."""
    from sdeid.runner.options import open_system

    return open_system(source)
