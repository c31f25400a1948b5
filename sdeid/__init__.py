"""Identify stochastic differential equations, Hamiltonian ones included, from trajectories."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sdeid.errors import SdeidError

if TYPE_CHECKING:
    from os import PathLike

    from sdeid.sde.base import SDE

__all__ = ["SdeidError", "load", "system"]


def load(run: str | PathLike[str]) -> SDE:
    """Open the model in a run's folder, or a model file. Nothing in the file is executed."""
    from sdeid.models.storage import load_model  # late, so that `--help` need not wait for torch

    return load_model(run)


def system(source: str | PathLike[str]) -> SDE:
    """A built-in system by its name, or the system in a YAML file."""
    from sdeid.runner.systems import open_system

    return open_system(source)
