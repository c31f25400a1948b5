"""The checks on single steps. Each needs both significance and a size that matters: with enough
rows, some trifle is always significant."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.analysis import causes
from sdeid.analysis.causes import Cause, Finding
from sdeid.analysis.changes import Periods
from sdeid.analysis.predictive import simulate_like
from sdeid.analysis.residuals import Lag, ResidualDiagnostics
from sdeid.chance import chi_squared_tail, critical_gain
from sdeid.statespace.discretisation import FASTEST
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.observation import FieldOfView, MotionBlur, VaryingNoise
from sdeid.statespace.score_tests import Residuals
from sdeid.statespace.step import OUTLIER

ALARM = 0.003  # the chance of a false one, for each check
LAGS = 10
STRIDES = (1, 2, 4, 8)
FAR = 4.0  # deviations; a normal variable passes it once in 16,000 times
NORMAL_FAR = math.erfc(FAR / math.sqrt(2))
COARSE = 0.25  # the closure's error beyond which the moment closure is only rough


def whitened(innovations: Innovations) -> Tensor:
    return innovations.whitened.where(innovations.present > 0, math.nan)[:, innovations.counted]


def memory(diagnostics: ResidualDiagnostics, sizes: Tensor, scores: Tensor) -> Finding | None:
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


def far_out(values: Tensor) -> tuple[int, int]:
    return int((values.abs() > FAR).sum()), int(values.isfinite().sum())


def jumps(diagnostics: ResidualDiagnostics, residuals: Tensor, seed: int) -> Finding | None:
    """Too many large residuals, or any huge one. A diffusion's own steps have heavy tails too where
    G varies fast, so a simulation of the model has the last word."""
    (count, values), largest = far_out(residuals), float(residuals.nan_to_num(0).abs().max())

    def too_many(share: float) -> bool:
        expected = torch.tensor([count, 2 * share * values], dtype=torch.float64)
        return count > 0 and float(torch.special.gammainc(*expected)) < ALARM  # Poisson's tail

    if not too_many(NORMAL_FAR) and largest < OUTLIER:
        return None
    model = diagnostics.state_space
    sharp = replace(model, observation=model.observation.without(MotionBlur))
    simulated = diagnostics.likelihood.on(simulate_like(diagnostics, seed, rows=30).tracks)
    own = whitened(Innovations.of(simulated, sharp, diagnostics.discretisation))
    share = max(NORMAL_FAR, (far_out(own)[0] + 1) / far_out(own)[1])
    if not too_many(share) and largest < 2 * float(own.nan_to_num(0).abs().max()):
        return None
    return Finding(
        f"There are jumps, outliers or bursts: {count / values:.2%} of the residuals pass "
        f"{FAR:g} deviations, where the model gives {share:.3%}, and the largest is {largest:.0f}. "
        "G includes all but the wildest.",
        causes.of_tails(diagnostics, FAR),
    )


def refits(diagnostics: ResidualDiagnostics) -> list[Lag]:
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


def unstable(diagnostics: ResidualDiagnostics, lags: list[Lag]) -> Finding | None:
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


def changing(diagnostics: ResidualDiagnostics, periods: Periods) -> Finding | None:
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


def is_too_fast(diagnostics: ResidualDiagnostics) -> bool:
    """Whether the data only bound a rate from below, so that no fit of it could settle."""
    return diagnostics.discretisation.rate > FASTEST / 2.4


def coarse(diagnostics: ResidualDiagnostics) -> Finding | None:
    flow, innovations = diagnostics.discretisation, diagnostics.innovations
    cause = Cause("a step that is too long", "recording more often")
    if is_too_fast(diagnostics):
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


def form(diagnostics: ResidualDiagnostics) -> Finding | None:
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
