"""Does a diffusion describe these tracks? Each check needs both significance and a size that
matters: with enough rows, some trifle is always significant."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis.appraisal import Appraisal, Lag
from sdeid.analysis.periods import Periods, compare_periods
from sdeid.analysis.replica import replicate
from sdeid.chance import chi_squared_tail
from sdeid.errors import SdeidError
from sdeid.learners.transition.cells import lack_of_fit
from sdeid.learners.transition.innovations import Innovations
from sdeid.learners.transition.resolution import FASTEST
from sdeid.models.formula import Formula

ALARM = 0.003  # the chance of a false one, for each check
LAGS = 10
STRIDES = (1, 2, 4, 8)
FEW = 150  # rows
FAR = 4.0  # deviations; a normal variable passes it once in 16,000 times
NORMAL_FAR = math.erfc(FAR / math.sqrt(2))
COARSE = 0.25  # `Resolution.doubt` beyond which the moment closure is only rough
FITS = "The model fits: its residuals look like steady white noise."


@dataclass(frozen=True)
class Diagnostics:
    whitened: Tensor  # (recorded, counted rows); NaN where missing
    autocorrelation: Tensor  # (recorded, lags from 1)
    lags: list[Lag]
    periods: Tensor  # (3, periods): the time, the residuals' mean square, and its error
    problems: dict[str, str]
    verdict: str

    @classmethod
    def of(cls, appraisal: Appraisal, seed: int) -> Diagnostics:
        innovations = appraisal.innovations
        whitened = _whitened(innovations)
        sizes, scores = zip(*(innovations.autocorrelation(k + 1) for k in range(LAGS)), strict=True)
        correlations, lags = torch.stack(sizes, dim=1), _lags(appraisal)
        periods = compare_periods(appraisal)
        # A state with next to no noise of its own leaves only rounding, which says nothing.
        telling = (whitened.square().nanmean(1) > 0.05) & appraisal.likelihood.noisy(
            appraisal.resolution
        )
        problems = {
            "coarse": _coarse(appraisal),
            "unsettled": "The fit did not settle, so this is only the best model found."
            * (not appraisal.model.summary.get("converged", True)),
        }
        fine = FITS + " With so few rows, the checks can tell little." * (whitened.shape[1] < FEW)
        if telling.any():
            problems = {
                "form": _form(appraisal),
                "jumps": _jumps(appraisal, whitened, seed),
                "memory": _memory(correlations[telling], torch.stack(scores, dim=1)[telling]),
                "lag": _unstable(lags),
                "changing": _changing(periods),
            } | problems
        else:
            problems, fine = {}, "The model fits, and the data are all but free of noise."
        problems = {name: text for name, text in problems.items() if text}
        verdict = " ".join(["The model does not fit in full.", *problems.values()])
        if "form" in problems and {"memory", "lag", "changing"} & set(problems):
            verdict += " A wrong form can cause the other signs, so mend it first."
        return cls(
            whitened, correlations, lags, periods.levels, problems, verdict if problems else fine
        )

    def metrics(self) -> dict[str, Any]:
        squares = self.whitened.square()
        return {
            "verdict": self.verdict,
            "problems": list(self.problems),
            "residual_autocorrelation": self.autocorrelation.tolist(),
            "residual_kurtosis": (
                squares.square().nanmean(1) / squares.nanmean(1).square()
            ).tolist(),
            "residual_tail_share": _far(self.whitened)[0] / _far(self.whitened)[1],
            "lag_stability": [
                {
                    "stride": lag.stride,
                    "drift": float(lag.ratios[0]),
                    "covariance": float(lag.ratios[1]),
                }
                for lag in self.lags
            ],
            "noise_by_period": self.periods[1].tolist(),
        }


def _whitened(innovations: Innovations) -> Tensor:
    return innovations.whitened.where(innovations.present > 0, math.nan)[:, innovations.counted]


def _memory(sizes: Tensor, scores: Tensor) -> str:
    """Box and Pierce's test, with standard errors that allow for heavy tails."""
    if (
        not len(sizes)
        or chi_squared_tail(scores.square().sum(1), LAGS) > ALARM
        or sizes.abs().max() < 0.025
    ):
        return ""
    place = int(sizes.abs().argmax())
    return (
        f"There is memory: residuals {place % LAGS + 1} row(s) apart correlate by "
        f"{sizes.flatten()[place]:+.2f}. A state may be unrecorded, the signal filtered, "
        "or an imposed column not named in columns.inputs."
    )


def _far(whitened: Tensor) -> tuple[int, int]:
    return int((whitened.abs() > FAR).sum()), int(whitened.isfinite().sum())


def _jumps(appraisal: Appraisal, whitened: Tensor, seed: int) -> str:
    """A diffusion's own steps have heavy tails too where G varies fast, so a simulation of the
    model has the last word."""
    count, values = _far(whitened)

    def surprising(share: float) -> bool:
        expected = torch.tensor([count, 2 * share * values], dtype=torch.float64)
        return count > 0 and float(torch.special.gammainc(*expected)) < ALARM  # Poisson's tail

    if not surprising(NORMAL_FAR):
        return ""
    sharp = replace(
        appraisal.estimate, instrument=replace(appraisal.estimate.instrument, exposure=0.0)
    )
    simulated = appraisal.likelihood.on(replicate(appraisal, seed, rows=100).tracks)
    own, total = _far(_whitened(Innovations.of(simulated, sharp, appraisal.resolution)))
    share = max(NORMAL_FAR, (own + 1) / total)
    return surprising(share) * (
        f"There are jumps, outliers or bursts: {count / values:.2%} of the residuals pass "
        f"{FAR:g} deviations, where the model gives {share:.3%}. G includes all but the wildest."
    )


def _lags(appraisal: Appraisal) -> list[Lag]:
    lags, tracks = [], appraisal.tracks
    steady = not tracks.inputs.diff()[:, ~tracks.first[1:]].any()  # or thinning loses inputs
    for stride in STRIDES if steady else STRIDES[:1]:
        # Over much more than the flow's own time the closure fails, whatever the data.
        if stride == 1 or stride * appraisal.resolution.rate < 1 + 2 * (
            appraisal.resolution.doubt < 1e-4
        ):
            try:
                lags.append(appraisal.lag(stride))
            except SdeidError:  # the tracks are too short for it, or the model too large
                break
    return lags


def _unstable(lags: list[Lag]) -> str:
    for lag in reversed(lags):
        ratios, errors = lag.ratios / lags[0].ratios, lag.errors.hypot(lags[0].errors)
        changes = (lag.ratios - lags[0].ratios).abs()
        for name, ratio, change, error in zip(("drift", "G"), ratios, changes, errors, strict=True):
            if change > max(0.1, 3.5 * error):
                # The refit is one linear step, so it can overshoot zero.
                size = f"{ratio:.2f} times as large" if ratio > 0.05 else "far smaller"
                return (
                    f"The fit depends on the lag: with one row in {lag.stride}, the {name} is "
                    f"{size}. It is no diffusion at the shortest steps."
                )
    return ""


def _changing(periods: Periods) -> str:
    low, high = periods.levels[1].aminmax()
    if periods.noise_chance < ALARM / 2 and high > 1.15 * low:
        return f"The process changes with time: its noise varies {high / low:.1f}-fold."
    drift = "The process changes with time: its drift is not the same throughout."
    return drift * (periods.drift_chance < ALARM / 3)


def _coarse(appraisal: Appraisal) -> str:
    resolution = appraisal.resolution
    if resolution.rate > FASTEST / 2.4:
        spread = appraisal.visited[: len(resolution.usual)].var(1)
        if (resolution.usual > spread / 2).all():
            return "Successive rows are all but independent, so no rate can be found."
        return "The fastest motion dies out within a step, so its rate is only rough."
    return (resolution.doubt > COARSE) * (
        "The steps are so long that a transition is far from one hump, and G may be off by a "
        "tenth or more. Record more often."
    )


def _form(appraisal: Appraisal) -> str:
    chances = lack_of_fit(appraisal.innovations, appraisal.model.structure)[:2]
    parts = [name for name, p in zip(("the drift", "G"), chances, strict=True) if p < ALARM / 6]
    own = any(isinstance(function, Formula) for function in appraisal.model.functions())
    return bool(parts) * (
        f"The residuals depend on the state, so the form of {' and of '.join(parts)} is not right."
        + " Try another formula, or model=smooth." * own
    )
