"""Does a diffusion describe these tracks? Each check needs both significance and a size that
matters: with enough rows, some trifle is always significant."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis.changes import Periods, compare_periods
from sdeid.analysis.predictive import simulate_like
from sdeid.analysis.residuals import Lag, ResidualDiagnostics
from sdeid.chance import chi_squared_tail, critical_gain
from sdeid.models.formula import Formula
from sdeid.statespace.discretisation import FASTEST
from sdeid.statespace.filter import OUTLIER
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.observation import FieldOfView, MotionBlur, VaryingNoise
from sdeid.statespace.score_tests import Residuals

ALARM = 0.003  # the chance of a false one, for each check
LAGS = 10
STRIDES = (1, 2, 4, 8)
FEW = 150  # rows
FAR = 4.0  # deviations; a normal variable passes it once in 16,000 times
NORMAL_FAR = math.erfc(FAR / math.sqrt(2))
COARSE = 0.25  # the closure's error beyond which the moment closure is only rough
FITS = "The model fits: its residuals look like steady white noise."
UNSETTLED = "The fit did not settle, so this is only the best model found."


@dataclass(frozen=True)
class Verdict:
    text: str
    problems: tuple[str, ...]
    autocorrelation: tuple[tuple[float, ...], ...]  # of each state's residuals, from lag 1
    kurtosis: tuple[float, ...]
    tail_share: float
    lags: tuple[tuple[int, float, float], ...]  # a stride, and the factors on the drift and on G
    noise_by_period: tuple[float, ...]

    def metrics(self) -> dict[str, Any]:
        keys = "stride", "drift", "covariance"
        return {
            "verdict": self.text,
            "problems": self.problems,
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
    problems: dict[str, str]
    noisy: bool  # whether any state's residuals are more than rounding error

    @classmethod
    def of(cls, diagnostics: ResidualDiagnostics, converged: bool, seed: int) -> Checks:
        innovations = diagnostics.innovations
        whitened, noisy = _whitened(innovations), innovations.noisy()
        pairs = (innovations.autocorrelation(k + 1) for k in range(LAGS))
        correlations, scores = (torch.stack(values, dim=1) for values in zip(*pairs, strict=True))
        lags, periods, problems = _lags(diagnostics), compare_periods(diagnostics), {}
        if noisy.any():
            problems = {
                "form": _form(diagnostics),
                "jumps": _jumps(diagnostics, whitened, seed),
                "memory": _memory(correlations[noisy], scores[noisy]),
                "lag": _unstable(lags),
                "changing": _changing(periods),
                "coarse": _coarse(diagnostics),
                "unsettled": None if converged else UNSETTLED,
            }
        found = {name: text for name, text in problems.items() if text}
        return cls(whitened, correlations, lags, periods.levels, found, bool(noisy.any()))

    def verdict(self) -> Verdict:
        squares, (far, values) = self.whitened.square(), _far(self.whitened)
        return Verdict(
            self._text(),
            tuple(self.problems),
            tuple(map(tuple, self.autocorrelation.tolist())),
            tuple((squares.square().nanmean(1) / squares.nanmean(1).square()).tolist()),
            far / values,
            tuple((lag.stride, float(lag.ratios[0]), float(lag.ratios[1])) for lag in self.lags),
            tuple(self.periods[1].tolist()),
        )

    def _text(self) -> str:
        if not self.noisy:
            return "The model fits, and the data are all but free of noise."
        if not self.problems:
            few = self.whitened.shape[1] < FEW
            return f"{FITS} With so few rows, the checks can tell little." if few else FITS
        sentences = ["The model does not fit in full.", *self.problems.values()]
        if "form" in self.problems and {"memory", "lag", "changing"} & set(self.problems):
            sentences.append("A wrong form can cause the other signs, so mend it first.")
        return " ".join(sentences)


def _whitened(innovations: Innovations) -> Tensor:
    return innovations.whitened.where(innovations.present > 0, math.nan)[:, innovations.counted]


def _memory(sizes: Tensor, scores: Tensor) -> str | None:
    """Box and Pierce's test, with standard errors that allow for heavy tails."""
    if (
        not len(sizes)
        or chi_squared_tail(scores.square().sum(1), LAGS) > ALARM
        or sizes.abs().max() < 0.025
    ):
        return None
    place = int(sizes.abs().argmax())
    return (
        f"There is memory: residuals {place % LAGS + 1} row(s) apart correlate by "
        f"{sizes.flatten()[place]:+.2f}. A state may be unrecorded, the signal filtered, "
        "or an imposed column not named in columns.inputs."
    )


def _far(whitened: Tensor) -> tuple[int, int]:
    return int((whitened.abs() > FAR).sum()), int(whitened.isfinite().sum())


def _jumps(diagnostics: ResidualDiagnostics, whitened: Tensor, seed: int) -> str | None:
    """Too many large residuals, or any huge one. A diffusion's own steps have heavy tails too where
    G varies fast, so a simulation of the model has the last word."""
    (count, values), largest = _far(whitened), float(whitened.nan_to_num(0).abs().max())

    def too_many(share: float) -> bool:
        expected = torch.tensor([count, 2 * share * values], dtype=torch.float64)
        return count > 0 and float(torch.special.gammainc(*expected)) < ALARM  # Poisson's tail

    if not too_many(NORMAL_FAR) and largest < OUTLIER:
        return None
    model = diagnostics.state_space
    sharp = replace(model, observation=model.observation.without(MotionBlur))
    simulated = diagnostics.likelihood.on(simulate_like(diagnostics, seed, rows=100).tracks)
    own = _whitened(Innovations.of(simulated, sharp, diagnostics.discretisation))
    share = max(NORMAL_FAR, (_far(own)[0] + 1) / _far(own)[1])
    if not too_many(share) and largest < 2 * float(own.nan_to_num(0).abs().max()):
        return None
    return (
        f"There are jumps, outliers or bursts: {count / values:.2%} of the residuals pass "
        f"{FAR:g} deviations, where the model gives {share:.3%}, and the largest is {largest:.0f}. "
        "G includes all but the wildest."
    )


def _lags(diagnostics: ResidualDiagnostics) -> list[Lag]:
    lags, tracks, flow = [], diagnostics.tracks, diagnostics.discretisation
    # Thinning would lose inputs, or hide that the rows between stayed in view.
    steady = not (tracks.inputs_vary or diagnostics.state_space.observation.get(FieldOfView))
    # Over much more than the flow's own time the closure fails, unless the model is linear.
    reach = 3 if flow.closure_error < 1e-4 else 1
    fastest = min(diagnostics.model.structure.forcing, default=math.inf) / tracks.usual_step
    for stride in STRIDES if steady else STRIDES[:1]:
        if stride > 1 and not (stride * flow.rate < reach and stride < fastest / 8):
            break
        if not (lag := diagnostics.lag(stride)):
            break
        lags.append(lag)
    return lags


def _unstable(lags: list[Lag]) -> str | None:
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
    return None


def _changing(periods: Periods) -> str | None:
    low, high = periods.levels[1].aminmax()
    if periods.noise_chance < ALARM / 2 and high > 1.15 * low:
        return f"The process changes with time: its noise varies {high / low:.1f}-fold."
    if periods.drift_chance < ALARM / 3:
        return "The process changes with time: its drift is not the same throughout."
    return None


def _coarse(diagnostics: ResidualDiagnostics) -> str | None:
    flow, innovations = diagnostics.discretisation, diagnostics.innovations
    if flow.rate > FASTEST / 2.4:
        moves = innovations.variances.sum(1) / innovations.counted.sum()
        if (moves > diagnostics.visited[diagnostics.model.structure.unknown].var(1) / 2).all():
            return "Successive rows are all but independent, so no rate can be found."
        return "The fastest motion dies out within a step, so its rate is only rough."
    if flow.closure_error > COARSE:
        return (
            "The steps are so long that a transition is far from one hump, and G may be off by a "
            "tenth or more. Record more often."
        )
    return None


def _damped(residuals: Residuals) -> bool:
    """The score test for friction. Too little of it for the general test still decides whether
    the energy grows without end."""
    structure, points = residuals.structure, residuals.points
    if not structure.hamiltonian or structure.forces:
        return False
    momenta, constant = range(structure.dimension // 2), torch.ones_like(points[:1])
    gain = max(float(residuals.gains(points[j, None], constant, j)) for j in momenta)
    return gain > critical_gain(ALARM / 6 / len(momenta))


def _noise_varies(diagnostics: ResidualDiagnostics) -> bool:
    model = diagnostics.model
    rows = model.reported_rows[len(model.structure.unknown) :]
    variances = model.kramers_moyal(diagnostics.visited)[rows]
    return not torch.allclose(variances, variances[:, :1], atol=0)


def _form(diagnostics: ResidualDiagnostics) -> str | None:
    model = diagnostics.model
    residuals = Residuals.of(diagnostics.innovations, model.structure)
    if _damped(residuals):
        return "The momenta are damped or driven, which no Hamiltonian gives. Add forces=true."
    if diagnostics.state_space.observation.get(VaryingNoise) and _noise_varies(diagnostics):
        return (
            "Both G and the measurement noise vary with the state. The fit cannot tell the two "
            "apart, so its terms may be false. Give each row's error in columns.error, or fit "
            "the logarithm if the errors are relative."
        )
    names = zip(("the drift", "G"), residuals.lack_of_fit(), strict=True)
    if not (parts := " and of ".join(name for name, test in names if test.chance < ALARM / 6)):
        return None
    variables = "state or the time" if model.structure.timed else "state"
    text = f"The residuals depend on the {variables}, so the form of {parts} is not right."
    own = any(isinstance(function, Formula) for function in model.functions())
    return f"{text} Try another formula, or model=smooth." if own else text
