"""The rate of entropy production in the stationary state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from sdeid.analysis.domain import Unconfined, first_box
from sdeid.analysis.generator import MOST_STATES, Generator, Moves, Unresolved
from sdeid.analysis.held import Array, Held
from sdeid.analysis.landscape import Landscape, Stationary, mean_velocity
from sdeid.analysis.splitting import Stepper, probes
from sdeid.analysis.uncertainty import INFINITE, Quantity, Uncertainty
from sdeid.chance import Z95
from sdeid.errors import SdeidError, unknown

ROUNDING = 1e-7  # relative: what counts as zero
FITTED = 0.1  # how nearly a fit must give a position's equation, which holds exactly
PATHS, SNAPSHOTS, STRIDE = 1000, 8, 40  # of the simulation; it first runs as long unrecorded
MOST_MONOMIALS = 250


def entropy_production(
    sde: Held, uncertainty: Uncertainty, odd: Sequence[str] | None = None, seed: int = 0
) -> Quantity:
    """σ = ⟨νᵀ D⁻¹ ν⟩, where ν = f_irr − ∇·D − D ∇ln p is the irreversible part of the mean
    velocity (Spinney and Ford, Phys. Rev. E 85, 2012).

    Reversing time changes the sign of the `odd` states, by ε, and f_irr = (f(x) + ε f(εx)) / 2.
    σ is infinite if something irreversible happens where no noise could undo it.
    """
    sde.require_noise("entropy production")
    if sde.structure.hidden and odd is None:
        raise SdeidError(
            "Data do not fix the entropy production of hidden states. For that of the model as "
            "written, name the states that time reversal flips, or none: odd=[]."
        )
    x = probes(first_box(sde))[:, :256]
    reversal = _reversal(sde, x, odd, FITTED if uncertainty.rank else ROUNDING)
    if (reversal.signs < 0).any():
        sde.require_no_jumps("the entropy production of an SDE with inertia")
    if not sde.structure.noises or not all(
        _can_be_reversed(own, x, reversal) for own in sde.regimes
    ):
        return INFINITE
    sde = _closed_up(sde, x)
    try:
        value, error, of_model = _on_grid(sde, reversal)
    except Unresolved:
        value, error, of_model = _by_simulation(sde, reversal, seed)
    if math.isinf(value):
        return INFINITE
    low = high = value
    if uncertainty.rank:
        low, high = _ends(value, *uncertainty.spread_and_bias(lambda m: of_model(sde.like(m))))
    low, high = value - math.hypot(value - low, error), value + math.hypot(high - value, error)
    return Quantity(value, max(low, 0.0), high)


def _ends(value: float, variance: float, bias: float) -> tuple[float, float]:
    """The interval of a squared length whose vector has Gaussian errors. The estimate is then a
    multiple of a noncentral χ², which is inverted. So zero is inside where the data allow it."""
    if not bias > 0:
        return value - Z95 * math.sqrt(variance), value + Z95 * math.sqrt(variance)
    unit = min(variance / (4 * value), bias) if value > 0 and variance > 0 else bias
    freedom, seen = bias / unit, value / unit

    def length(tail: float) -> float:
        def excess(root: float) -> float:
            if seen > 1e4:
                return scipy.stats.norm.cdf(math.sqrt(max(seen - freedom + 1, 0)) - root) - tail
            return scipy.stats.ncx2.cdf(seen, freedom, root**2) - tail

        return scipy.optimize.brentq(excess, 0, math.sqrt(seen) + 10) ** 2 if excess(0) > 0 else 0.0

    return min(value, unit * length(0.975)), max(value, unit * max(length(0.025), Z95**2))


class Reversal(NamedTuple):
    """How the states behave when time is reversed, each as (d, 1)."""

    signs: Array
    noisy: Array  # false for a position, which only follows its velocity


def _reversal(sde: Held, x: Array, odd: Sequence[str] | None, tolerance: float) -> Reversal:
    """By default momenta are odd, and so is the velocity of a position. That is a state whose
    drift is odd in another, and which has no noise, both within the tolerance."""
    states, signs, (f, diffusivity) = sde.structure.states, np.ones((len(x), 1)), sde.fields(x)
    speeds, widths = np.abs(f).max(1), sde.box.diff(dim=0)[0].numpy()
    quiet = (np.einsum("jjn->jn", diffusivity).max(1) <= tolerance**3 * speeds * widths) & (
        speeds > 0
    )
    positions = np.zeros_like(quiet)
    for k in np.flatnonzero(~quiet) if quiet.any() else ():
        flipped = sde.fields(np.where(np.arange(len(x))[:, None] == k, -x, x))[0]
        follows = quiet & (np.abs(f + flipped).max(1) <= tolerance * speeds)
        signs[k], positions = -1 if follows.any() else 1, positions | follows
    if odd is None and not sde.structure.hamiltonian:
        return Reversal(signs, ~positions[:, None])
    names = states[: len(x) // 2] if odd is None else [odd] if isinstance(odd, str) else odd
    for name in names:
        if name not in states:
            raise unknown("state in odd", name, states)
    given = np.where(np.isin(states, names), -1.0, 1.0)[:, None]
    return Reversal(given, ~(positions[:, None] & np.array_equal(given, signs)))


def _is_zero(values: Array, scale: Array) -> Array:
    """For each of the first axes, at all the points."""
    return np.abs(values).max(-1) <= ROUNDING * np.abs(scale).max(-1)


def _irreversible(sde: Held, x: Array, reversal: Reversal) -> tuple[Array, Array]:
    """f_irr, and the D of the noisy states."""
    (f, diffusivity), (signs, noisy) = sde.fields(x), reversal
    drift = (f + signs * sde.fields(signs * x)[0]) / 2 if (signs < 0).any() else f
    return drift * noisy, diffusivity * noisy * noisy[:, None]


def _over_noise(diffusivity: Array, vectors: Array) -> Array:
    """D⁻¹ v, within the directions that have noise."""
    scale = np.sqrt(np.einsum("jjn->j", diffusivity))[:, None] + 1e-150
    scaled = (diffusivity / scale / scale[:, None]).transpose(2, 0, 1)
    inverse = np.linalg.pinv(scaled[:1] if (scaled == scaled[0]).all() else scaled, 1e-10, True)
    return np.where(scale > 1e-149, (inverse @ (vectors / scale).T[..., None])[..., 0].T / scale, 0)


def _can_be_reversed(sde: Held, x: Array, reversal: Reversal) -> bool:
    f, (drift, diffusivity) = sde.fields(x)[0], _irreversible(sde, x, reversal)
    signs = reversal.signs
    drift = drift - _divergences(sde, x)[0] * reversal.noisy
    # A fitted G may be cut off at zero in a corner of the box, where there were no data.
    rank = (np.einsum("jjn->jn", diffusivity) > 0).sum(0)
    undone = np.einsum("ijn,jn->in", diffusivity, _over_noise(diffusivity, drift))
    missed = np.median(np.abs(drift - undone)[:, rank == rank.max()], axis=1, keepdims=True)
    reversed_noise = signs * signs[:, None] * _irreversible(sde, signs * x, reversal)[1]
    return bool(
        _is_zero(missed / 100, np.abs(f) + np.abs(drift)).all()
        and _is_zero(diffusivity - reversed_noise, diffusivity).all()
        and all(wall.restitution == 1 for wall in sde.structure.walls)
    )


def _closed_up(sde: Held, x: Array) -> Held:
    """A state on which nothing depends may wander for ever, and can be wrapped round at will."""
    closed = sde.like(sde.source)

    def fields(x: Array) -> list[Array]:
        return [part for regime in sde.regimes for part in regime.fields(x)]

    given = fields(x)
    for j, name in enumerate(sde.structure.states):
        moved = np.where(np.arange(len(x))[:, None] == j, x[:, ::-1], x)
        walled = any(j in (wall.state, wall.velocity) for wall in sde.structure.walls)
        if not walled and all(map(np.array_equal, given, fields(moved))):
            closed.structure = closed.structure.with_angle(name, float(sde.box[:, j].diff()))
    return closed


Estimator = tuple[float, float, Callable[[Held], float]]  # a value, its error, and a quick redo


def _on_grid(sde: Held, reversal: Reversal) -> Estimator:
    stationary = Stationary.of(sde)

    def rate(model: Held, landscape: Landscape, gross: bool = False) -> float:
        total, grid = 0.0, landscape.grid
        for (regime, factor), own in zip(model.layers, landscape.each_layer(), strict=True):
            drift, diffusivity = _irreversible(regime, grid.nodes, reversal)
            velocity = mean_velocity(own, drift, factor * diffusivity)
            if gross:  # a scale for the rounding errors, also where there is no drift
                velocity = np.abs(drift) + np.einsum("jjn->jn", diffusivity) / np.diff(grid.box.T)
            local = (velocity * _over_noise(diffusivity, velocity)).sum(0) / factor
            total += float(local @ (own.shares * own.smooth))
        if model.latent and not gross:
            total += _of_leaps(Generator(model, grid, sde.wells).leaps, landscape.layers)
        return total

    fine, rough = rate(sde, stationary.fine), rate(sde, stationary.rough)
    if fine < abs(fine - rough) + ROUNDING * rate(sde, stationary.fine, gross=True):
        fine = 0.0  # all that is left is the grid's own error
    return fine, 0.0, lambda model: rate(model, stationary.redone(model))


def _of_leaps(leaps: Moves, shares: Array) -> float:
    """Schnakenberg's Σ F ln(F / F̃), for the fluxes F of switches and jumps and their reverses."""
    start, end, rate = leaps
    reverse = scipy.sparse.csr_array((rate, (start, end)), shape=(len(shares),) * 2)[end, start]
    flux, back = shares[start] * rate, shares[end] * reverse
    both = (flux > 0) & (back > 0)
    if flux[(flux > 0) & (reverse == 0)].sum() > 1e-6 * flux.sum():
        return math.inf
    return float((flux - back)[both] @ np.log(flux[both] / back[both])) / 2


def _by_simulation(sde: Held, reversal: Reversal, seed: int) -> Estimator:
    """Integration by parts takes p out: σ = ⟨bᵀ D⁻¹ b + ∇·b − ∇·f_rev⟩, with b = f_irr − ∇·D.

    The mean of L φ is zero for any φ, so polynomials φ serve as control variates. They make the
    result exact for a linear SDE, and carry it over to nearby models without new paths.
    """
    if sde.structure.walls or sde.latent:
        raise SdeidError(
            "With walls, jumps, regimes or a volatility, entropy production needs a grid, and none "
            f"resolves this SDE. It can with up to {MOST_STATES} states and enough noise."
        )
    box = first_box(sde)
    x = probes(box.mean(0) + (box - box.mean(0)) / 3)[:, :PATHS]
    stepper, snapshots = Stepper(sde, x, seed), []
    walkers = stepper.started(x)
    for _ in range(2 * SNAPSHOTS):
        for _ in range(STRIDE):
            walkers = stepper.advanced(sde, walkers)
        x = walkers[:-1]
        snapshots.append(x)
    if (np.median(np.abs(x.T - box.mean(0)), axis=0) > 10 * (box[1] - box[0])).any():
        raise Unconfined("This SDE has no stationary state: its paths run off.")
    x = np.hstack(snapshots[SNAPSHOTS:])

    def corrected(model: Held) -> tuple[Array, float]:
        drift, diffusivity = _irreversible(model, x, reversal)
        first, second = _divergences(model, x)
        square = ((drift - first) * _over_noise(diffusivity, drift - first)).sum(0)
        # f_irr − f_rev is ε f(εx), whose divergence is that of f at εx.
        local = square + _drift_divergence(model, reversal.signs * x) - second
        controls = _generated_monomials(model, x, *model.fields(x))
        centred = controls - controls.mean(1, keepdims=True)
        size = np.linalg.norm(centred, axis=1, keepdims=True) + 1e-300
        centred /= size
        weights = np.linalg.lstsq(centred @ centred.T, centred @ local, rcond=1e-12)[0]
        return local - weights @ (controls / size), float(square.mean())

    values, gross = corrected(sde)
    error = Z95 * values.reshape(SNAPSHOTS, PATHS).mean(0).std() / math.sqrt(PATHS)
    value, error = (float(v) if v > 10 * ROUNDING * gross else 0.0 for v in (values.mean(), error))
    return value, error, lambda model: float(corrected(model)[0].mean())


def _nudges(sde: Held) -> Array:
    """A small step along each state, (d, d, 1)."""
    return np.diag(1e-4 * sde.box.diff(dim=0)[0].numpy())[..., None]


def _drift_divergence(sde: Held, x: Array) -> Array:
    slopes = (
        (sde.fields(x + step)[0][j] - sde.fields(x - step)[0][j]) / (2 * step[j])
        for j, step in enumerate(_nudges(sde))
    )
    return np.sum(list(slopes), axis=0)


def _divergences(sde: Held, x: Array) -> tuple[Array, Array]:
    """∇·D and ∇·∇·D."""
    first, second, steps = np.zeros_like(x), np.zeros(x.shape[1]), _nudges(sde)
    for i, j in np.argwhere(np.ptp(sde.fields(x)[1], axis=2) > 0):
        (pp, pm), (mp, mm) = (
            [sde.fields(x + a * steps[i] + b * steps[j])[1][i, j] for b in (1, -1)] for a in (1, -1)
        )
        first[i] += (pp - pm + mp - mm) / (4 * steps[j, j])
        second += (pp - pm - mp + mm) / (4 * steps[i, i] * steps[j, j])
    return first, second


def _generated_monomials(sde: Held, x: Array, f: Array, diffusivity: Array) -> Array:
    """L φ, (monomials, n), for monomials φ in the states and the angles' cosines and sines."""
    factors = []  # each with its state, its value, and its first two derivatives
    for j, name in enumerate(sde.structure.states):
        if name in sde.structure.angles:
            k = math.tau / sde.structure.period(name)
            cos, sin = np.cos(k * x[j]), np.sin(k * x[j])
            factors += [(j, cos, -k * sin, -k * k * cos), (j, sin, k * cos, -k * k * sin)]
        else:
            factors.append((j, x[j] - x[j].mean(), np.ones(1), np.zeros(1)))
    count = len(factors)
    degree = max(k for k in (1, 2, 3, 4) if k == 1 or math.comb(count + k, k) <= MOST_MONOMIALS)
    mixed = (itertools.combinations_with_replacement(range(count), k + 1) for k in range(degree))
    powers = ((a,) * k for a in range(count) for k in range(degree + 1, 5))
    rows = []
    for monomial in itertools.chain(*mixed, powers):
        states, values, slopes, bends = zip(*(factors[a] for a in monomial), strict=True)
        row = np.zeros(x.shape[1])
        for a, b in itertools.combinations_with_replacement(range(len(monomial)), 2):
            others = math.prod(value for c, value in enumerate(values) if c not in (a, b))
            noise = diffusivity[states[a], states[b]]
            own = f[states[a]] * slopes[a] + noise * bends[a]
            row += others * (own if a == b else 2 * noise * slopes[a] * slopes[b])
        rows.append(row)
    return np.array(rows)
