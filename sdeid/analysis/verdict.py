"""Does the model describe these tracks? The checks' findings, put in order and in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis import causes, simulation_checks
from sdeid.analysis import residual_checks as checks
from sdeid.analysis.causes import Cause, Finding
from sdeid.analysis.changes import compare_periods
from sdeid.analysis.residuals import Lag, ResidualDiagnostics

FEW = 150  # rows
FITS = "The model fits: its residuals look like steady white noise."
STRONG = 0.15  # a correlation of the residuals that makes their other faults mere symptoms
UNSETTLED = Finding(
    "The fit did not settle, so this is only the best model found.",
    Cause("a fit that stopped short", "model=sparse, or a formula in model.drift"),
)


@dataclass(frozen=True)
class Verdict:
    text: str
    problems: tuple[str, ...]
    autocorrelation: tuple[tuple[float, ...], ...]  # of each state's residuals, from lag 1
    kurtosis: tuple[float, ...]
    tail_share: float
    lags: tuple[tuple[int, float, float], ...]  # a stride, and the factors on the drift and on G
    noise_by_period: tuple[float, ...]
    cause: str | None = None  # the likeliest, if there are problems,
    remedy: str | None = None  # and what to try next

    def metrics(self) -> dict[str, Any]:
        keys = "stride", "drift", "covariance"
        return {
            "verdict": self.text,
            "problems": self.problems,
            "cause": self.cause,
            "remedy": self.remedy,
            "residual_autocorrelation": self.autocorrelation,
            "residual_kurtosis": self.kurtosis,
            "residual_tail_share": self.tail_share,
            "lag_stability": [dict(zip(keys, lag, strict=True)) for lag in self.lags],
            "noise_by_period": self.noise_by_period,
        }


@dataclass(frozen=True)
class Checks:
    whitened: Tensor  # (recorded, counted rows); NaN where missing
    autocorrelation: Tensor  # (recorded, lags from 1)
    lags: list[Lag]
    periods: Tensor  # (3, periods): the time, the residuals' mean square, and its error
    problems: dict[str, Finding]
    noisy: bool  # whether any state's residuals are more than rounding error
    imposed: bool  # whether the user gave the model's form

    @classmethod
    def of(cls, diagnostics: ResidualDiagnostics, converged: bool, seed: int) -> Checks:
        innovations = diagnostics.innovations
        whitened, noisy = checks.whitened(innovations), innovations.noisy()
        pairs = (innovations.autocorrelation(k + 1) for k in range(checks.LAGS))
        correlations, scores = (torch.stack(values, dim=1) for values in zip(*pairs, strict=True))
        lags, periods, problems = checks.refits(diagnostics), compare_periods(diagnostics), {}
        if noisy.any():
            problems = {
                "form": checks.form(diagnostics),
                "jumps": checks.jumps(diagnostics, whitened, seed),
                "memory": checks.memory(diagnostics, correlations[noisy], scores[noisy]),
                "lag": checks.unstable(diagnostics, lags),
                "changing": checks.changing(diagnostics, periods),
                "coarse": checks.coarse(diagnostics),
                "unsettled": None if converged or checks.is_too_fast(diagnostics) else UNSETTLED,
            }
            if not any(problems.values()):
                problems = simulation_checks.findings(diagnostics, seed)
        found = {name: finding for name, finding in problems.items() if finding}
        own = causes.form_is_imposed(diagnostics)
        return cls(whitened, correlations, lags, periods.levels, found, bool(noisy.any()), own)

    def verdict(self) -> Verdict:
        squares, (far, values) = self.whitened.square(), checks.far_out(self.whitened)
        return Verdict(
            self._text(),
            tuple(self.problems),
            tuple(map(tuple, self.autocorrelation.tolist())),
            tuple((squares.square().nanmean(1) / squares.nanmean(1).square()).tolist()),
            far / values,
            tuple((lag.stride, float(lag.ratios[0]), float(lag.ratios[1])) for lag in self.lags),
            tuple(self.periods[1].tolist()),
            *(self._leading().cause if self.problems else ()),
        )

    def _leading(self) -> Finding:
        """The finding that most likely causes the others. A form that was selected from the data is
        seldom to blame, but one that was imposed comes first."""
        order = ["jumps", "memory", "changing", "lag", "form", *self.problems]
        if self.autocorrelation.abs().max() > STRONG:
            order.insert(0, "memory")
        if self.imposed:
            order.insert(0, "form")
        return next(self.problems[name] for name in order if name in self.problems)

    def _text(self) -> str:
        if not self.noisy:
            return "The model fits, and the data are all but free of noise."
        if not self.problems:
            few = self.whitened.shape[1] < FEW
            return f"{FITS} With so few rows, the checks can tell little." if few else FITS
        first = self._leading()
        cause, remedy = first.cause
        lead = f"The model does not fit. The likeliest cause is {cause}. Try {remedy}."
        others = (finding.evidence for finding in self.problems.values() if finding is not first)
        return " ".join([lead, first.evidence, *others])
