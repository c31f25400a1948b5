"""What a fit to a recording found, in a few plain sentences."""

import torch
from torch import Tensor

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.stable_states import StableState
from sdeid.learners.estimate import Estimate
from sdeid.models.fitted import FittedSDE
from sdeid.sde.boxes import volume_points
from sdeid.sde.chains import Changes, Populations, Switching
from sdeid.sde.matrices import outer
from sdeid.statespace import observation as instruments
from sdeid.statespace.outliers import Outliers

NAMED_STATES = 3
EXACT = 1e-6  # the relative miss within which a function counts as constant, or as linear
NUMBERS = ("no", "one", "two", "three", "four", "five", "six")
ALLOWANCES = {
    instruments.MeasurementNoise: "measurement noise",
    instruments.VaryingNoise: "measurement noise",
    instruments.RowErrors: "each row's stated error",
    instruments.MotionBlur: "motion blur",
    instruments.Rounding: "rounding",
    instruments.Clipping: "a sensor that clips",
    instruments.FieldOfView: "tracks that leave the field of view",
    Outliers: "outliers",
}


def sentences(model: FittedSDE, estimate: Estimate, assessment: Assessment | None) -> list[str]:
    recorded = model.structure.without_hidden(estimate.order == 2).states
    subject = listed(recorded) if len(recorded) <= NAMED_STATES else f"the {len(recorded)} states"
    lines = [f"The model of {subject} has {_kind(model)}."]
    lines += _process(model, estimate)
    if assessment and assessment.stable_states:
        lines.append(_resting(model, assessment.stable_states, len(recorded)))
    kinds = (type(part) for part in estimate.observation.parts)
    if allowed := [*dict.fromkeys(ALLOWANCES[kind] for kind in kinds if kind in ALLOWANCES)]:
        lines.append(f"The fit allows for {listed(allowed)}.")
    return lines


def listed(words: list[str] | tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _kind(model: FittedSDE) -> str:
    """Of the drift and the noise, in the states."""
    d, points = model.structure.dimension, volume_points(model.box, 32)
    others = torch.cat([points[:d].roll(1, 1), points[d:]])
    triples = torch.stack([points, others, (points + others) / 2], dim=1)
    pairs = [regime.coefficients(triples) for regime in model.regimes]
    f = torch.cat([f[model.structure.unknown] for f, _ in pairs])
    covariance = torch.cat([outer(g).flatten(0, 1) for _, g in pairs])

    def vanishes(change: Tensor, of: Tensor) -> bool:
        return bool((change.abs().amax(1) <= EXACT * of.abs().amax((1, 2))).all())

    drift = "a nonlinear drift"
    if not f.any():
        drift = "no drift that the data can show"
    elif vanishes(f[:, 0] - f[:, 1], f):
        drift = "a drift that does not depend on the state"
    elif vanishes(f[:, 0] + f[:, 1] - 2 * f[:, 2], f):
        drift = "a linear drift"
    if not model.noise_functions:
        return f"{drift}, and no noise"
    is_additive = vanishes(covariance[:, 0] - covariance[:, 1], covariance)
    return f"{drift}, and noise that {'does not depend' if is_additive else 'depends'} on the state"


def _process(model: FittedSDE, estimate: Estimate) -> list[str]:
    structure, chain, jumps = model.structure, model.latent.chain, model.latent.jumps
    count, lines, features = _number(model.latent.regimes), [], []
    if isinstance(chain, Changes):
        times = listed([f"{time:.7g}" for time in chain.times])
        lines.append(f"The equation changes abruptly at t = {times}.")
    elif isinstance(chain, Populations):
        shares = listed([f"{share:.0%}" for share in chain.shares().tolist()])
        lines.append(f"The tracks fall into {count} populations, with {shares} of them.")
    elif isinstance(chain, Switching):
        stays = listed([_time(-1 / rate, model) for rate in chain.generator().diagonal().tolist()])
        lines.append(f"The process switches between {count} regimes, with mean stays of {stays}.")
    elif chain:
        features.append("calm and wild spells")
    if estimate.order == 2:
        features.append("inertia")
    if hidden := len(structure.hidden):
        features.append(f"{_number(hidden)} unrecorded state{'s' if hidden > 1 else ''}")
    if jumps:
        features.append(f"sudden jumps (on average {_time(1 / jumps.rate, model)} apart)")
    features += [f"a forcing of period {_time(period, model)}" for period in structure.forcing]
    if structure.timed and structure.trend:
        features.append("a trend in time")
    if estimate.spread:
        features.append(
            f"constants that differ between tracks ({', '.join(estimate.spread.names)})"
        )
    if structure.walls:
        features.append("reflecting walls" if structure.walls[1:] else "a reflecting wall")
    lines += [f"It also has {listed(features)}."] if features else []
    return lines + ([f"It is periodic in {listed(structure.angles)}."] if structure.angles else [])


def _resting(model: FittedSDE, states: tuple[StableState, ...], recorded: int) -> str:
    text = f"There {'are' if states[1:] else 'is'} {_number(len(states))} stable state"
    text += "s" if states[1:] else ""
    if len(states) > NAMED_STATES or recorded > NAMED_STATES:
        return f"{text}."

    def place(values: list[str] | tuple[str, ...]) -> str:
        return values[0] if recorded == 1 else f"({', '.join(values[:recorded])})"

    widths = model.box.diff(dim=0)[0]
    digits = (2 - widths.log10().floor()).int().tolist()
    places = [
        place([f"{round(x, k) + 0.0:.12g}" for x, k in zip(stable.state, digits, strict=False)])
        for stable in states
    ]
    text += f", at {place(model.structure.states)} = {listed(places)}"
    if all(times := [stable.escape_time for stable in states]):
        text += f", with mean stays of {listed([_time(time or 0, model) for time in times])}"
    return f"{text}."


def _number(count: int) -> str:
    return NUMBERS[count] if count < len(NUMBERS) else str(count)


def _time(time: float, model: FittedSDE) -> str:
    return f"{float(f'{time:.3g}'):g} {model.structure.time_unit}".strip()
