"""From a fit to measurements to its whole result, for the command line and `sdeid.fit` alike."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.verdict import Checks
from sdeid.data.measurements import Measurements
from sdeid.learners.equations import Progress
from sdeid.result.result import Reading, Result
from sdeid.result.units import UnitsResult, result_class


class Assessed(NamedTuple):
    result: Result
    checked: tuple[ResidualDiagnostics, Checks | None] | None  # what the figures show


def result_of(fit: Progress, data: Measurements) -> Result:
    return result_class(fit.model)(fit.model, fit.estimate, reading_of(data))


def reading_of(data: Measurements) -> Reading:
    tracks = data.tracks
    counts = tracks.starts, len(distinct_starts(data)), tracks.observations
    return Reading(
        tuple(data.notes), tracks.usual_step, *counts, data.shared_motion, tracks.digest()
    )


def distinct_starts(data: Measurements) -> torch.Tensor:
    """(starts, variables)."""
    return torch.from_numpy(np.unique(data.tracks.beginnings().T.nan_to_num().numpy(), axis=0))


def assessed(result: Result, data: Measurements, seed: int, unseen: bool = False) -> Assessed:
    """The data are `unseen` if the model was not fitted to them."""
    converged = not result.estimate or result.estimate.converged
    if isinstance(result, UnitsResult):
        from sdeid.analysis import units  # late: few runs need it

        own = units.assessment(result.model, data.tracks, converged)
        return Assessed(replace(result, assessment=own, measurements=data), None)
    diagnostics, checks = ResidualDiagnostics.of(result.state_space, data.tracks), None
    if result.model.noise_functions:
        checks = Checks.of(diagnostics, converged, seed)
    assessment = Assessment.of(diagnostics, checks, result.parameter_uncertainty, unseen, seed)
    return Assessed(
        replace(result, assessment=assessment, measurements=data), (diagnostics, checks)
    )
