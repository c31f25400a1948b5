"""Trajectories as files."""

from pathlib import Path

import numpy as np
import pandas as pd

from sdeid.data.ensemble import Ensemble
from sdeid.saving import write_table
from sdeid.sde.structure import Structure


def write_csv(ensemble: Ensemble, structure: Structure, path: Path) -> None:
    """Write one row an observation: track, time, states, inputs."""
    points = ensemble.with_inputs(ensemble.states.permute(1, 2, 3, 0)).flatten(1).cpu().numpy()
    tracks = ensemble.starts * ensemble.paths
    table = pd.DataFrame(points.T, columns=structure.variables)
    for name, column in (
        ("t", np.tile(ensemble.times, tracks)),
        ("track", np.arange(tracks).repeat(len(ensemble.times))),
    ):
        table.insert(0, name + "_" if name in table else name, column)
    write_table(table, path)
