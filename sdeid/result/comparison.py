"""Rank fits of the same data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sdeid.analysis.row_scores import RowScores
from sdeid.errors import SdeidError
from sdeid.models import printing
from sdeid.result.result import Result
from sdeid.statespace.observation import Clipping, Rounding

if TYPE_CHECKING:
    from pandas import DataFrame


def ranking(results: Mapping[str, Result]) -> DataFrame:
    """A row for each fit, by name, with the best first. A difference is how far a fit is behind the
    first. docs/comparing.md describes the columns."""
    import pandas as pd  # late: a simulation need not import it

    if len(results) < 2:
        raise SdeidError("A comparison needs at least two fits. Give another.")
    scores = {name: _scores(name, result) for name, result in results.items()}
    _require_same_data(results)
    table = pd.DataFrame([_figures(result) for result in results.values()], list(results))
    table = table.astype({"criterion": float, "held_out_score": float})
    table = table.sort_values(
        ["criterion", "held_out_score"], ascending=[True, False], kind="stable"
    )
    best, reading = scores[table.index[0]], next(iter(results.values())).reading
    assert reading
    assert reading.observations

    differences = [scores[name].losses - best.losses for name in table.index]
    # The sample's error is scaled to all the rows, of which the criterion is a sum.
    errors = [_mean(rows, best.batches)[1] for rows in differences]
    shares = [reading.observations * float(rows.isfinite().sum()) for rows in differences]
    table.insert(1, "criterion_difference", table["criterion"] - table["criterion"].iloc[0])
    table.insert(2, "criterion_error", [e * s**0.5 for e, s in zip(errors, shares, strict=True)])
    held = [_mean(rows.where(best.held_out, math.nan), best.batches) for rows in differences]
    table.insert(4, "held_out_difference", [mean for mean, _ in held])
    table.insert(5, "held_out_error", [error for _, error in held])
    table.insert(0, "rank", range(1, len(table) + 1))
    table.insert(
        7, "held_out_rank", table["held_out_difference"].rank(method="min").astype("Int64")
    )
    return table.rename_axis("model")


def _figures(result: Result) -> dict[str, Any]:
    assert result.assessment
    verdict = result.assessment.verdict
    lines = (line for regime in result.model.regimes for line in printing.formula_lines(regime))
    return {
        "criterion": result.estimate and result.estimate.criterion,
        "held_out_score": result.assessment.held_out_score,
        "problems": ", ".join(verdict.problems) if verdict else "",
        "equations": "; ".join(lines),
    }


def _scores(name: str, result: Result) -> RowScores:
    if not isinstance(result, Result):
        raise SdeidError(f"{name} is not a fit. Give what sdeid.fit returns, or a run's folder.")
    if result.model.diagonal:
        raise SdeidError(
            f"{name} is a fit of many units, which has no scores. Compare the verdicts."
        )
    if not (result.assessment and result.assessment.rows and result.reading):
        raise SdeidError(
            f"{name} has no scores to compare. They come from a finished fit, by this version of "
            "sdeid, of a model with noise to at least 60 rows of tracks. Fit it again with data=."
        )
    return result.assessment.rows


def _require_same_data(results: Mapping[str, Result]) -> None:
    (first, one), *others = results.items()
    for name, other in others:
        assert one.reading
        assert other.reading
        if one.reading.digest != other.reading.digest:
            raise SdeidError(
                f"{first} and {name} were not fitted to the same values, so their likelihoods "
                "cannot be compared. Fit both to one file, read with the same keys."
            )
        sensors = [r.state_space.observation for r in (one, other)]
        if any(sensors[0].get(kind) != sensors[1].get(kind) for kind in (Rounding, Clipping)):
            raise SdeidError(
                f"{first} and {name} differ in the rounding or clipping that they assume, so they "
                "score different events. Give both the same resolution and clipping."
            )


def _mean(differences: Tensor, batches: Tensor) -> tuple[float, float]:
    """Over the rows that both models count, with its standard error from batches of them."""
    rows = torch.arange(len(differences))
    places, mean = (
        torch.bucketize(rows, batches.contiguous(), right=True) - 1,
        differences.nanmean(),
    )
    counts = torch.bincount(places, differences.isfinite().double())
    sums, used = torch.bincount(places, (differences - mean).nan_to_num()), (counts > 0).sum()
    return float(mean), float((sums.square().sum() * used / (used - 1)).sqrt() / counts.sum())
