"""The verdict on a network or on particles. Its checks need no filter, and their levels allow for
the number of states. As in `verdict.py`, a fault must be both significant and large enough."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.causes import CLIP, Cause, Finding
from sdeid.analysis.residual_checks import ALARM, FAR, LAGS, NORMAL_FAR
from sdeid.analysis.verdict import FITS, Verdict
from sdeid.chance import chi_squared_tail
from sdeid.data.tracks import Tracks
from sdeid.learners.units.regression import COARSE
from sdeid.learners.units.steps import Residuals, Steps
from sdeid.models.network import NetworkModel
from sdeid.models.particles import Neighbours, ParticleModel
from sdeid.statespace.step import OUTLIER

# The sizes that matter: correlations of the residuals in time and between units, and the shares of
# the drift and of G that are missed. A correlation ρ from measurement noise biases the drift by 2ρ.
MEMORY, CORRELATION, MISSED_DRIFT, MISSED_NOISE = 0.01, 0.03, 0.01, 0.05
BINS, BIN_ROWS = 16, 100
NOISE, MISSING = "measurement noise", Cause("a term that is missing", "adding it in model.terms")
# In a cramped view, a push from beyond the cut-off looks like a missing term.
UNSEEN = Cause(
    "a field of view that is too small for the force, or a term that is missing",
    "a wider view, or adding the term in model.terms",
)
APART = "a few states alone, by columns.state=[...], whose fit allows for it"
BOXED = "periodic={x: side, ...} if the box wraps around, or else mending the tracks' links"
FREE = "a dilute sample without interacting=true, whose fit allows for it"


def assessment(model: NetworkModel, tracks: Tracks, converged: bool) -> Assessment:
    steps = Steps.of(tracks, model.structure)
    residuals, remedy = Residuals.of(model, steps), APART if steps.frames is None else FREE
    whitened, counted = residuals.whitened, residuals.precisions > 0
    counts, squares = counted.sum(1).clamp_min(1), residuals.squares
    correlations, memory = _memory(whitened, counted, remedy)
    far, nearest = int((squares > FAR**2).sum()), None
    if steps.frames is not None:
        nearest = Neighbours(steps.points, steps.frames, model.structure).nearest()
    # A state without a noise of its own, such as a position, only echoes that of its sources.
    is_noisy = (residuals.bridge * residuals.precisions).sum(1) < counts / 2
    # The likeliest cause comes first, since each of these brings on the later ones.
    checks: dict[str, Finding | None] = {}
    checks |= {"memory": memory} if memory and memory.cause.words == NOISE else {}
    checks |= {
        "cropped": _cropped(model, steps),
        "coarse": _coarse(residuals.pace, COARSE[model.structure.interacting]),
        "memory": memory,
        "jumps": _jumps(
            far, int(counts.sum()), float(squares.max().sqrt()), BOXED if nearest else remedy
        ),
        "correlated": _correlated(whitened * is_noisy[:, None], nearest, remedy),
        "form": _form(model, steps, residuals, nearest),
        "unsettled": None if converged else UNSETTLED[steps.frames is not None],
    }
    found, text, cause = {name: own for name, own in checks.items() if own}, FITS, ()
    if found:
        cause = next(iter(found.values())).cause  # type: ignore[assignment]
        if cause == MISSING and isinstance(model, ParticleModel) and model.is_cramped:
            cause = UNSEEN  # type: ignore[assignment]
        lead = "The model does not fit. The likeliest cause is {}. Try {}.".format(*cause)
        text = " ".join([lead, *(finding.evidence for finding in found.values())])
    kurtosis = counts * squares.square().sum(1) / squares.sum(1).square()
    figures = tuple(map(tuple, correlations.tolist())), tuple(kurtosis.tolist())
    verdict = Verdict(text, tuple(found), *figures, far / int(counts.sum()), (), (), *cause)
    return Assessment(misfit=float(squares.sum() / counts.sum()), verdict=verdict)


UNSETTLED = (
    Finding("The terms did not settle.", Cause("a network that is not sparse", "fewer states")),
    Finding("The force's range did not settle.", Cause("a force of long range", "fewer frames")),
)


def _cropped(model: NetworkModel, steps: Steps) -> Finding | None:
    """Whether a field of view is too small to keep a step, or the force's range, inside it."""
    if not steps.view or not isinstance(model, ParticleModel):
        return None
    pair, evidence = model.pair, "Tracks end at the edge of the data's range, and "
    cause = Cause("a field of view that is too small", "a wider one")
    if not model.margin:
        return Finding(evidence + "few steps begin too far inside to leave it.", cause)
    # A cut-off that barely passes the nearest neighbours cannot show where a force ends.
    if model.is_cramped and (pair.extent > pair.fading or pair.reach < 2 * pair.spacing):
        return Finding(evidence + "the force may reach particles that are not seen.", cause)
    return None


def _coarse(pace: float, most: float) -> Finding | None:
    evidence = f"A step lasts {pace:.2g} times as long as the drift takes to change."
    cause = Cause("a step that is too long", "recording more often")
    return Finding(evidence, cause) if pace > most else None


def _memory(whitened: Tensor, counted: Tensor, remedy: str) -> tuple[Tensor, Finding | None]:
    """Each state's autocorrelation; and Box and Pierce's test, on each and on all together."""
    columns = []
    for lag in range(1, LAGS + 1):
        products = whitened[:, lag:] * whitened[:, :-lag]
        pairs = (counted[:, lag:] & counted[:, :-lag]).sum(1)
        columns.append(torch.stack([products.sum(1), products.square_().sum(1), pairs]))
    each = torch.stack(columns, dim=2)
    each[2] *= (whitened.square().sum(1) / counted.sum(1)).nan_to_num()[:, None]
    sums, spreads, scales = torch.cat([each, each.sum(1, keepdim=True)], dim=1)
    sizes, tests = (sums / scales).nan_to_num(), (sums.square() / spreads).nan_to_num().sum(1)
    worst = sizes[tests.argmax()]
    lag = int(worst.abs().argmax())
    if chi_squared_tail(tests, LAGS) > ALARM or worst[lag].abs() < MEMORY:
        return sizes[:-1], None
    cause = Cause("inertia, blur, or a state that was not recorded", remedy)
    if worst[lag] < 0:  # errors of measurement show in successive residuals alone
        cause = Cause(NOISE, remedy) if -worst[0] > 2 * worst[1:].abs().max() else MISSING
    evidence = f"There is memory: residuals {lag + 1} row(s) apart correlate by {worst[lag]:+.2f}."
    return sizes[:-1], Finding(evidence, cause)


def _jumps(far: int, count: int, largest: float, remedy: str) -> Finding | None:
    chance = torch.special.gammainc(*torch.tensor([far, 2 * NORMAL_FAR * count]).double())
    if not (far and chance < ALARM) and largest < OUTLIER:
        return None
    return Finding(
        f"There are jumps, outliers or bursts: {far / count:.3%} of the residuals pass {FAR:g} "
        f"deviations, where the model gives {NORMAL_FAR:.3%}, and the largest is {largest:.0f}.",
        Cause("jumps, or a noise whose strength changes", remedy),
    )


def _correlated(
    whitened: Tensor, nearest: tuple[Tensor, Tensor] | None, remedy: str
) -> Finding | None:
    """Between any two states, between all of them, and between a particle and its neighbour."""
    rows, columns = torch.tril_indices(len(whitened), len(whitened), -1)
    squares, present = whitened.square(), (whitened != 0).double()
    each = [(a @ a.T)[rows, columns] for a in (whitened, squares, present)]
    tests = torch.cat([torch.stack(each), torch.stack(each).sum(1, keepdim=True)], dim=1)
    if nearest:
        partners, separations = nearest[0][:-1], nearest[1][:, :-1]
        products = whitened * pad(whitened, (0, 1))[:, partners] * separations.any(0)
        # Mutual neighbours count twice.
        sums = products.sum(), 2 * products.square().sum(), products.count_nonzero()
        tests = torch.cat([tests, torch.stack(sums)[:, None]], dim=1)
    sizes, scores = (tests[0] / tests[2]).nan_to_num(), tests[0].square() / tests[1]
    if chi_squared_tail(scores * (sizes.abs() > CORRELATION), 1) > ALARM:
        return None
    size = sizes[scores.nan_to_num().argmax()]
    evidence = f"The noises are not independent: some residuals correlate by {size:+.2f}."
    return Finding(evidence, Cause("a noise that several units share", remedy))


def _form(
    model: NetworkModel, steps: Steps, residuals: Residuals, nearest: tuple[Tensor, Tensor] | None
) -> Finding | None:
    """Whether the residuals' mean or size differs between bins: of any variable, the time, the
    track, a state with each that drives it, or the way to a particle's nearest neighbour."""
    structure, whitened, counted = model.structure, residuals.whitened, residuals.precisions > 0
    points, names = structure.wrapped(steps.points)[:, :-1], structure.states
    signals = (residuals.drift.square() * steps.lengths**2 * residuals.precisions).sum(1)
    sizes = residuals.squares.clamp_max(CLIP**2)
    sizes = (sizes - (sizes.sum(1) / counted.sum(1)).nan_to_num()[:, None]) * counted
    count = max(2, min(BINS, points.shape[1] // BIN_ROWS))
    bins, tests, is_used = [_binned(values, count) for values in points], [], counted.any(0)

    def add(what: list[str], by: str, values: Tensor, labels: Tensor, least: Tensor) -> None:
        """`values` are (steps, series). `least` is the χ² of a fault that matters."""
        rows = labels.bincount(is_used.double())
        sums = values.new_zeros(len(rows), len(what)).index_add_(0, labels, values)
        full = rows >= BIN_ROWS / 2
        chi = (sums[full].square() / rows[full, None]).sum(0).nan_to_num()
        chi *= chi - full.sum() > least
        tests.append((chi_squared_tail(chi, max(1, int(full.sum()))), what[chi.argmax()], by))

    def standard(values: Tensor) -> Tensor:
        spreads = (values.square().sum(-1, keepdim=True) / is_used.sum()).sqrt()
        return (values / spreads).T.float().contiguous()

    what = [f"the {part} of {name}" for part in ("drift", "noise") for name in names]
    least = torch.cat([MISSED_DRIFT**2 * signals, MISSED_NOISE**2 / 2 * counted.sum(1)])
    values, owners = standard(torch.cat([whitened, sizes])), steps.tracks.first.cumsum(0)[:-1]
    labels = dict(zip(structure.variables, bins, strict=True))
    labels |= {"the time": _binned(steps.tracks.times[:-1], count), "the track": owners}
    for by, own in labels.items():
        add(what, by, values, own, least)
    for i, parents in enumerate(model.parents):
        for j in {*(range(len(names)) if nearest else parents)} - {i}:
            cells = bins[i] // 2 * count + bins[j] // 2
            add(
                [what[i]],
                f"{names[i]} with {structure.variables[j]}",
                values[:, [i]],
                cells,
                least[i],
            )
    if nearest:
        distances = nearest[1][:, :-1].norm(dim=0)
        away = (nearest[1][:, :-1] / distances).nan_to_num()
        pushes = residuals.drift * steps.lengths * residuals.precisions.sqrt()
        series = {
            "the pair force": (whitened * away).sum(0),
            "the force along one axis": whitened[0] * away[0] - whitened[-1] * away[-1],
            "a sideways force": whitened[0] * away[-1] - whitened[-1] * away[0],
            "the force's strength": (whitened * pushes).sum(0),
            "the noise": sizes.sum(0),
        }
        values = standard(torch.stack([*series.values()]))
        for by, own in (("the distance", _binned(distances, count)), ("the track", owners)):
            add([*series], by, values, own, least[[0, 0, 0, 0, -1]])
    else:  # couplings that are too weak to be found one by one may still add up
        scaled = (points - points.mean(1, keepdim=True)) / points.std(1, keepdim=True)
        chi = (scaled.float() @ values[:, : len(names)]).square().sum() / is_used.sum()
        chi *= chi - len(names) * len(points) > least[: len(names)].sum()
        # Satterthwaite's approximation, since the variables correlate.
        share = len(points) / float(scaled.corrcoef().square().sum())
        chance = chi_squared_tail(chi * share, round(len(names) * len(points) * share))
        tests.append((chance, "the drift", "many states at once"))
        if model.edges is not None and len(model.edges):
            chi, dof = _shared_shape(model.edges, points, values, residuals, bins)
            chi *= chi - dof > least[: len(names)].sum()
            tests.append((chi_squared_tail(chi, dof), "every edge", "its source"))
    chance, part, by = min(tests)
    if not chance * len(tests) < ALARM:
        return None
    cause = MISSING
    if by == "its source":
        cause = Cause("a coupling whose shape is not among the terms", MISSING.remedy)
    if by in ("the time", "the track"):
        cause = Cause(f"a process that changes with {by}", "a fit to each part of the data alone")
    return Finding(f"The residuals show that {part} depends on {by} in a further way.", cause)


def _shared_shape(
    edges: Tensor, points: Tensor, values: Tensor, residuals: Residuals, bins: list[Tensor]
) -> tuple[Tensor, int]:
    """χ² and its degrees of freedom, for a bend that is too faint to show on any one edge. The
    residuals in each bin of a source are summed over all edges, weighted by their slopes."""
    sums, variances = points.new_zeros(2, BINS)
    sizes, spreads = residuals.precisions.mean(1).sqrt(), points.std(1)
    # The mean of a slope that changes its sign is set by the noise, so it is no fair weight.
    for source, target, slope, _ in edges[2 * edges[:, 2] ** 2 > edges[:, 3] ** 2].tolist():
        i, j = int(target), int(source)
        weight, own = slope * spreads[j] * sizes[i], values[:, i].double()
        sums.index_add_(0, bins[j], weight * own)
        variances.index_add_(0, bins[j], (weight * own).square())
    return (sums.square() / variances).nansum(), max(1, int(variances.count_nonzero()))


def _binned(values: Tensor, count: int) -> Tensor:
    """Labels of bins that hold equal shares."""
    some = values[:: math.ceil(len(values) / 2000)].sort().values
    return torch.bucketize(values.contiguous(), some[torch.arange(1, count) * len(some) // count])
