"""Does a diffusion describe these tracks? Each check needs both significance and a size that
matters: with enough rows, some trifle is always significant."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis import causes
from sdeid.analysis.causes import Cause, Finding
from sdeid.analysis.changes import Periods, compare_periods
from sdeid.analysis.predictive import simulate_like
from sdeid.analysis.replicates import Difference, Replicates
from sdeid.analysis.residuals import Lag, ResidualDiagnostics
from sdeid.chance import chi_squared_tail, critical_gain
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
STRONG = 0.15  # a correlation of the residuals that makes their other faults mere symptoms
DENSITY, CORRELATION = 0.05, 0.1  # the differences from a simulation that matter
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
        whitened, noisy = _whitened(innovations), innovations.noisy()
        pairs = (innovations.autocorrelation(k + 1) for k in range(LAGS))
        correlations, scores = (torch.stack(values, dim=1) for values in zip(*pairs, strict=True))
        lags, periods, problems = _lags(diagnostics), compare_periods(diagnostics), {}
        if noisy.any():
            problems = {
                "form": _form(diagnostics),
                "jumps": _jumps(diagnostics, whitened, seed),
                "memory": _memory(diagnostics, correlations[noisy], scores[noisy]),
                "lag": _unstable(diagnostics, lags),
                "changing": _changing(diagnostics, periods),
                "coarse": _coarse(diagnostics),
                "unsettled": None if converged else UNSETTLED,
            }
            if not any(problems.values()):
                problems = _by_simulation(diagnostics, seed)
        found = {name: finding for name, finding in problems.items() if finding}
        own = causes.form_is_imposed(diagnostics)
        return cls(whitened, correlations, lags, periods.levels, found, bool(noisy.any()), own)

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


def _whitened(innovations: Innovations) -> Tensor:
    return innovations.whitened.where(innovations.present > 0, math.nan)[:, innovations.counted]


def _memory(diagnostics: ResidualDiagnostics, sizes: Tensor, scores: Tensor) -> Finding | None:
    """Box and Pierce's test, with standard errors that allow for heavy tails."""
    if (
        not len(sizes)
        or chi_squared_tail(scores.square().sum(1), LAGS) > ALARM
        or sizes.abs().max() < 0.025
    ):
        return None
    place = int(sizes.abs().argmax())
    return Finding(
        f"There is memory: residuals {place % LAGS + 1} row(s) apart correlate by "
        f"{sizes.flatten()[place]:+.2f}. A state may be unrecorded, the signal filtered, "
        "or an imposed column not named in columns.inputs.",
        causes.of_memory(diagnostics, sizes),
    )


def _far(whitened: Tensor) -> tuple[int, int]:
    return int((whitened.abs() > FAR).sum()), int(whitened.isfinite().sum())


def _jumps(diagnostics: ResidualDiagnostics, whitened: Tensor, seed: int) -> Finding | None:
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
    simulated = diagnostics.likelihood.on(simulate_like(diagnostics, seed, rows=30).tracks)
    own = _whitened(Innovations.of(simulated, sharp, diagnostics.discretisation))
    share = max(NORMAL_FAR, (_far(own)[0] + 1) / _far(own)[1])
    if not too_many(share) and largest < 2 * float(own.nan_to_num(0).abs().max()):
        return None
    return Finding(
        f"There are jumps, outliers or bursts: {count / values:.2%} of the residuals pass "
        f"{FAR:g} deviations, where the model gives {share:.3%}, and the largest is {largest:.0f}. "
        "G includes all but the wildest.",
        causes.of_tails(diagnostics, FAR),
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


def _unstable(diagnostics: ResidualDiagnostics, lags: list[Lag]) -> Finding | None:
    for lag in reversed(lags):
        ratios, errors = lag.ratios / lags[0].ratios, lag.errors.hypot(lags[0].errors)
        changes = (lag.ratios - lags[0].ratios).abs()
        for name, ratio, change, error in zip(("drift", "G"), ratios, changes, errors, strict=True):
            if change > max(0.1, 3.5 * error):
                # The refit is one linear step, so it can overshoot zero.
                size = f"{ratio:.2f} times as large" if ratio > 0.05 else "far smaller"
                return Finding(
                    f"The fit depends on the lag: with one row in {lag.stride}, the {name} is "
                    f"{size}. It is no diffusion at the shortest steps.",
                    causes.hidden_state(diagnostics),
                )
    return None


def _changing(diagnostics: ResidualDiagnostics, periods: Periods) -> Finding | None:
    low, high = periods.levels[1].aminmax()
    if periods.noise_chance < ALARM / 2 and high > 1.15 * low:
        return Finding(
            f"The process changes with time: its noise varies {high / low:.1f}-fold.",
            causes.of_changing_noise(diagnostics),
        )
    if periods.drift_chance < ALARM / 3:
        return Finding(
            "The process changes with time: its drift is not the same throughout.",
            causes.another_regime(diagnostics),
        )
    return None


def _coarse(diagnostics: ResidualDiagnostics) -> Finding | None:
    flow, innovations = diagnostics.discretisation, diagnostics.innovations
    cause = Cause("a step that is too long", "recording more often")
    if flow.rate > FASTEST / 2.4:
        moves = innovations.variances.sum(1) / innovations.counted.sum()
        if (moves > diagnostics.visited[diagnostics.model.structure.unknown].var(1) / 2).all():
            return Finding(
                "Successive rows are all but independent, so no rate can be found.", cause
            )
        return Finding(
            "The fastest motion dies out within a step, so its rate is only rough.", cause
        )
    if flow.closure_error > COARSE:
        return Finding(
            "The steps are so long that a transition is far from one hump, and G may be off by a "
            "tenth or more.",
            cause,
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


def _idle_states(diagnostics: ResidualDiagnostics) -> list[str]:
    """The hidden states that have no noise, and that no other variable drives."""
    model, points = diagnostics.model, diagnostics.visited[:, :500]
    f, g = model.coefficients(points)
    idle = []
    for name in model.structure.hidden:
        j, shuffled = model.structure.states.index(name), points.flip(1)
        shuffled[j] = points[j]
        if not (g[j].abs() > 1e-100).any() and model.ito_drift(shuffled)[j].allclose(f[j], atol=0):
            idle.append(name)
    return idle


def _form(diagnostics: ResidualDiagnostics) -> Finding | None:
    model = diagnostics.model
    residuals = Residuals.of(diagnostics.innovations, model.structure)
    if _damped(residuals):
        evidence = "The momenta are damped or driven, which no Hamiltonian gives."
        return Finding(evidence, Cause("a friction or a drive", "forces=true"))
    if diagnostics.state_space.observation.get(VaryingNoise) and _noise_varies(diagnostics):
        return Finding(
            "Both G and the measurement noise vary with the state. The fit cannot tell the two "
            "apart, so its terms may be false.",
            Cause(
                "errors that vary with the state",
                "each row's error in columns.error, or the logarithm if the errors are relative",
            ),
        )
    if idle := _idle_states(diagnostics):
        return Finding(
            f"Nothing moves the hidden {idle[0]}, so it only stands in for a slow change or for a "
            "difference between the tracks.",
            Cause(
                "parts that no model here has together", "hidden=0, or each track or period alone"
            ),
        )
    drift, noise = residuals.lack_of_fit()
    names = ("the drift", drift), ("G", noise)
    if not (parts := " and of ".join(name for name, test in names if test.chance < ALARM / 6)):
        return None
    variables = "state or the time" if model.structure.timed else "state"
    evidence = f"The residuals depend on the {variables}, so the form of {parts} is not right."
    # In a noisy spell the state goes far out, so that G seems to depend on it.
    if causes.gain_of_spells(diagnostics.innovations) > (drift.gain + noise.gain) / 4:
        return Finding(evidence, causes.of_changing_noise(diagnostics))
    return Finding(evidence, causes.of_form(diagnostics))


def _by_simulation(diagnostics: ResidualDiagnostics, seed: int) -> dict[str, Finding | None]:
    """Faults that are too slight to show in single steps, but add up over many."""
    replicates, names = Replicates.of(diagnostics, seed), diagnostics.model.structure.states
    found: dict[str, Finding | None] = {}
    state, side, count = replicates.excursions()
    if count > -math.log(ALARM / 3):
        found["range"] = Finding(
            f"In a simulation {names[state]} goes far {'below' if side > 0 else 'above'} its "
            f"recorded range {count:.0f} times, where the data never do.",
            causes.of_excursions(diagnostics, state, side),
        )
    if worst := _largest(replicates.densities(), DENSITY + replicates.overshoot):
        found["density"] = Finding(
            f"The density is wrong: {names[worst.state]} is at most {worst.place:.4g} in "
            f"{worst.recorded:.0%} of the data, but in {worst.simulated:.0%} of a simulation.",
            causes.of_form(diagnostics),
        )
    if worst := _largest(replicates.correlations(), CORRELATION + replicates.overshoot):
        found["autocorrelation"] = Finding(
            f"The autocorrelation of {names[worst.state]} at a lag of {worst.place:.3g} is "
            f"{worst.recorded:+.2f} in the data, but {worst.simulated:+.2f} in a simulation.",
            causes.hidden_state(diagnostics),
        )
    return found


def _largest(differences: list[Difference], matters: float) -> Difference | None:
    """Among those that are significant, by Bonferroni's bound, and large enough to matter."""
    least = 2 * critical_gain(ALARM / 3 / max(1, len(differences)))
    sizes = {d: abs(d.recorded - d.simulated) for d in differences if d.z**2 > least}
    return max((d for d in sizes if sizes[d] > matters), key=sizes.__getitem__, default=None)
