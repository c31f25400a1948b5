"""Recordings with a known answer. NumPy only, so that they share no mistake with sdeid.

`python benchmarks/cases.py FOLDER [CASE ...]` writes seeds 0 to 4 as <case>-<seed>.csv and .npy.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

SCORED = 20_000  # the most visited states that an error is averaged over


class Errors(NamedTuple):
    drift: float
    covariance: float


@dataclass(frozen=True)
class Recording:
    table: dict[str, np.ndarray]  # what was observed, by column: track, t, the recorded states
    visited: np.ndarray  # every true state at each row of the table, (rows, d)

    def write(self, path):
        """Write the table as CSV, and beside it as .npy the visited states that are scored."""
        rows = np.column_stack(list(self.table.values()))
        formats = ["%d", "%.15g"] + ["%.10g"] * (rows.shape[1] - 2)
        np.savetxt(path, rows, formats, ",", header=",".join(self.table), comments="")
        np.save(Path(path).with_suffix(".npy"), subsample(self.visited))


@dataclass(frozen=True)
class Case:
    states: tuple[str, ...]
    drift: Callable  # Itô, (n, d) -> (n, d)
    covariance: Callable  # G = g gᵀ, (n, d) -> (n, d, d)
    terms: dict[str, dict[str, float]] | None  # None where the truth is not polynomial
    process: "Splitting | Exact"
    tracks: int
    points: int
    step: float
    irregular: bool = False  # exponential steps with mean `step`
    noise: float = 0.0  # s.d. of the measurement noise
    blurred: bool = False  # the value at t is the mean over [t, t + step]
    hidden: tuple[str, ...] = ()

    @property
    def recorded(self):
        return tuple(name for name in self.states if name not in self.hidden)

    def simulate(self, seed):
        rng = np.random.default_rng(seed)
        d = len(self.states)
        if self.irregular:
            steps = rng.exponential(self.step, (self.points - 1, self.tracks, 1))
            times = np.vstack([np.zeros(self.tracks), steps[..., 0].cumsum(0)]).T.ravel()
        else:
            steps = np.full(self.points - 1, self.step)
            times = np.tile(self.step * np.arange(self.points), self.tracks)
        start = self.process.stationary(rng, (self.tracks, d))
        if self.blurred:
            start = np.hstack([start, np.zeros_like(start)])
            path = follow(self.process.with_integral(d), start, [*steps, self.step], rng)
            true, seen = path[:, :-1, :d], np.diff(path[..., d:], axis=1) / self.step
        else:
            true = seen = follow(self.process, start, steps, rng)
        seen = seen.reshape(-1, d)
        if self.noise:
            seen = seen + self.noise * rng.standard_normal(seen.shape)
        table = {"track": np.repeat(np.arange(self.tracks), self.points), "t": times}
        table |= {name: seen[:, self.states.index(name)].copy() for name in self.recorded}
        return Recording(table, true.reshape(-1, d))

    def errors(self, drift, covariance, visited):
        """Relative RMS errors of two functions that are called like the case's own."""
        x = subsample(visited)
        return Errors(
            relative(drift(x), self.drift(x)), relative(covariance(x), self.covariance(x))
        )


def subsample(visited):
    if len(visited) <= SCORED:
        return visited
    return visited[np.arange(SCORED) * len(visited) // SCORED]


def relative(found, true):
    found = np.asarray(found)
    if found.shape != true.shape:  # broadcasting would give a plausible, wrong number
        raise ValueError(f"expected the shape {true.shape}, got {found.shape}")
    return float(np.linalg.norm(found - true) / np.linalg.norm(true))


def follow(process, start, steps, rng):
    path = [start]
    for step in steps:
        path.append(process.advance(path[-1], step, rng))
    return np.stack(path, axis=1)


class Exact(NamedTuple):
    stationary: Callable  # (rng, shape) -> states
    advance: Callable  # (states, step, rng) -> states


@dataclass(frozen=True)
class Splitting:
    """Runge–Kutta steps of the drift between exact kicks of the noise.

    The kicks' variances are Simpson's weights. That is of weak order two, and four where the drift
    is linear; it also gets the variance of a state that is driven only through its derivative.
    """

    flow: Callable  # the Stratonovich drift
    scale: float | np.ndarray  # of each state's Brownian motion
    substep: float = 0.025  # at most
    kick: Callable = np.add
    burn_in: float = 20.0
    centre: float | tuple[float, ...] = 0.0

    def stationary(self, rng, shape):
        # The start shares each system's symmetry, so no slow hopping is needed to balance wells.
        return self.advance(rng.uniform(-1, 1, shape) + self.centre, self.burn_in, rng)

    def advance(self, x, step, rng):
        n = 2 * int(np.ceil(np.max(step) / (2 * self.substep) - 1e-9) or 1)
        weights = np.array([1, *[4, 2] * (n // 2 - 1), 4, 1])[:, None, None] / 3
        h = step / n
        first, *kicks = np.sqrt(weights * h) * self.scale * rng.standard_normal((n + 1, *x.shape))
        # Arrays of the states' shape multiply faster than scalars, and overhead is the whole cost.
        h = np.full(x.shape, h)
        half, sixth = h / 2, h / 6
        x = self.kick(x, first)
        for kick in kicks:
            a = self.flow(x)
            b = self.flow(x + half * a)
            c = self.flow(x + half * b)
            middle = b + c
            x = self.kick(x + sixth * (a + middle + middle + self.flow(x + h * c)), kick)
        return x

    def with_integral(self, d):
        """For additive noise: the same process, followed by its d integrals over time."""

        def flow(x):
            return np.concatenate([self.flow(x[:, :d]), x[:, :d]], axis=1)

        return replace(self, flow=flow, scale=np.append(self.scale * np.ones(d), np.zeros(d)))


def constant(*variances):
    return lambda x: np.tile(np.diag(variances), (len(x), 1, 1))


def additive(states, drift, rows, variances, *sampling, **scheme):
    """A case with constant diagonal G; `rows` holds the drift's terms, state by state."""
    terms = None
    if rows:
        terms = {f"f[{name}]": row for name, row in zip(states, rows, strict=True)}
        terms |= {f"G[{s},{s}]": {"1": v} for s, v in zip(states, variances, strict=True) if v}
    process = Splitting(drift, np.sqrt(variances), **scheme)
    return Case(states, drift, constant(*variances), terms, process, *sampling)


def well(x):
    return x - x * x * x


def sinh_kick(x, w):
    """The exact solution of dx = √(1.5 + x²) ∘ dw."""
    return x * np.cosh(w) + np.sqrt(1.5 + x * x) * np.sinh(w)


def saturating(x):
    return 0.8 * np.sin(3 * x) - 2 * np.tanh(x + x)


LORENZ_LINEAR = np.array([[-10, 28, 0], [10, -1, 0], [0, 0, -8 / 3]])
LORENZ_TURN = np.array([[0.0, 0, 0], [0, 0, 1], [0, -1, 0]])
HOPF_LINEAR = np.array([[1.0, 2], [-2, 1]])
HOPF_SUM = np.ones((2, 2))
DUFFING_LINEAR = np.array([[0, 1], [1, -0.5]])
DUFFING_CUBIC = np.array([[0.0, -1], [0, 0]])
RING_LINEAR = 0.5 * (np.eye(6) + np.roll(np.eye(6), 1, axis=0))
RING_STATES = tuple(f"x{i}" for i in range(1, 7))


def lorenz(x):
    return x.dot(LORENZ_LINEAR) + x[:, :1] * x.dot(LORENZ_TURN)


def hopf(x):
    return x.dot(HOPF_LINEAR) - x * (x * x).dot(HOPF_SUM)


def duffing(x):
    return x.dot(DUFFING_LINEAR) + (x * x * x).dot(DUFFING_CUBIC)


def ring(x):
    return x.dot(RING_LINEAR) - x * x * x


def ou_transition(x, step, rng):
    return rng.normal(x * np.exp(-step), np.sqrt(-np.expm1(-2 * step)))


def square_root_transition(x, step, rng):
    scale = -np.expm1(-step) / 4
    return scale * rng.noncentral_chisquare(4 * 0.6, x * np.exp(-step) / scale)


WELL_TERMS = {"x": 1, "x**3": -1}
LORENZ_TERMS = [{"x": -10, "y": 10}, {"x": 28, "y": -1, "x*z": -1}, {"z": -8 / 3, "x*y": 1}]
HOPF_TERMS = [
    {"x": 1, "y": -2, "x**3": -1, "x*y**2": -1},
    {"x": 2, "y": 1, "x**2*y": -1, "y**3": -1},
]
DUFFING_TERMS = [{"v": 1}, {"x": 1, "v": -0.5, "x**3": -1}]
RING_TERMS = [
    {name: 0.5, RING_STATES[(i + 1) % 6]: 0.5, f"{name}**3": -1}
    for i, name in enumerate(RING_STATES)
]

WELL = additive(("x",), well, [WELL_TERMS], [0.49], 20, 5000, 0.01)
HOPF = additive(("x", "y"), hopf, HOPF_TERMS, [0.16] * 2, 100, 10_000, 0.02)
DUFFING = additive(("x", "v"), duffing, DUFFING_TERMS, [0, 0.36], 20, 3000, 0.1, substep=0.05)

CASES = {
    "well_fine": WELL,
    "well_coarse": Case(
        ("x",),
        well,
        lambda x: (0.3 + 0.2 * x * x)[:, :, None],
        {"f[x]": WELL_TERMS, "G[x,x]": {"1": 0.3, "x**2": 0.2}},
        Splitting(lambda x: x * (0.9 - x * x), np.sqrt(0.2), kick=sinh_kick),  # f − G′/4
        tracks=20,
        points=1000,
        step=0.5,
    ),
    "well_irregular": replace(
        WELL, points=1000, step=0.2, irregular=True, process=replace(WELL.process, substep=0.04)
    ),
    "lorenz": additive(
        ("x", "y", "z"),
        lorenz,
        LORENZ_TERMS,
        [4.0] * 3,
        20,
        1000,
        0.05,
        substep=0.01,
        burn_in=40.0,
        centre=(0, 0, 25),
    ),
    "hopf_large": HOPF,
    "well_noisy": replace(WELL, step=0.02, noise=0.1),
    "saturating": additive(("x",), saturating, None, [0.8], 20, 5000, 0.05, substep=0.0125),
    "square_root": Case(
        ("x",),
        lambda x: 0.6 - x,
        lambda x: x[:, :, None],
        {"f[x]": {"1": 0.6, "x": -1}, "G[x,x]": {"x": 1}},
        Exact(lambda rng, shape: rng.gamma(2 * 0.6, 0.5, shape), square_root_transition),
        tracks=20,
        points=2000,
        step=0.2,
    ),
    "ring6": additive(RING_STATES, ring, RING_TERMS, [0.36] * 6, 20, 5000, 0.05, burn_in=50.0),
    "hopf_noisy": replace(HOPF, tracks=20, points=2000, step=0.25, noise=0.1),
    "duffing_positions": replace(DUFFING, hidden=("v",)),
    "well_blurred": replace(WELL, points=3000, step=0.1, blurred=True),
    "ou": Case(
        ("x",),
        lambda x: -x,
        constant(2.0),
        {"f[x]": {"x": -1}, "G[x,x]": {"1": 2}},
        Exact(lambda rng, shape: rng.standard_normal(shape), ou_transition),
        tracks=10,
        points=2000,
        step=0.1,
    ),
}


def network(size, coupling="linear", seed=0):
    """Double wells with unequal noises. Each is driven by two others, at random."""
    rng, states = np.random.default_rng(seed), tuple(f"x{i + 1}" for i in range(size))
    sources = np.array([rng.choice(np.delete(range(size), i), 2, False) for i in range(size)]).T
    weights, (text, function) = rng.uniform(0.3, 0.6, (2, size)), COUPLINGS[coupling]
    rows = [{name: 0.5, f"{name}**3": -1} for name in states]
    for k, i in np.ndindex(2, size):
        pair = states[sources[k, i]], states[i]
        rows[i][text.format(*sorted(pair) if coupling == "product" else pair)] = weights[k, i]

    def drift(x):
        return 0.5 * x - x * x * x + (weights * function(x[:, sources], x[:, None])).sum(1)

    return additive(states, drift, rows, rng.uniform(0.3, 0.8, size), 20, 2000, 0.05, burn_in=5.0)


COUPLINGS = {
    "linear": ("{}", lambda source, target: source),
    "sine": ("sin({} - {})", lambda source, target: np.sin(source - target)),
    "product": ("{}*{}", np.multiply),
}


@dataclass(frozen=True)
class Crowd:
    """Particles with a central force, in a harmonic trap or in a periodic box."""

    force: Callable = lambda r: 2 * r * np.exp(-r * r)  # positive repels
    size: int = 50
    dimension: int = 2
    frames: int = 2000
    step: float = 0.05
    variance: float = 0.2  # G
    stiffness: float = 0.2
    side: float = 0.0
    turnover: float = 0.0  # the rate at which a particle vanishes, and a new one appears elsewhere

    def separations(self, x):
        apart = x[..., :, None, :] - x[..., None, :, :]
        return apart - self.side * np.round(apart / self.side) if self.side else apart

    def drift(self, x):
        apart = self.separations(x)
        distances = np.sqrt(np.einsum("ijk,ijk->ij", apart, apart)) + 1e-12
        pushes = np.einsum("ij,ijk->ik", self.force(distances) / distances, apart)
        return pushes if self.side else pushes - self.stiffness * x

    def simulate(self, seed):
        """Its `visited` are the distances within some frames."""
        rng, shape = np.random.default_rng(seed), (self.size, self.dimension)
        process, spread = Splitting(self.drift, self.variance**0.5, self.step / 2), self.side or 6
        x = process.advance(spread * rng.uniform(-0.5, 0.5, shape), 100 * self.step, rng)
        names, path = np.arange(self.size), []
        for _ in range(self.frames):
            path.append(np.column_stack([names, x]))
            if (gone := rng.random(self.size) < self.turnover * self.step).any():
                x, names = process.advance(x, self.step / 2, rng), names + self.size * gone
                x[gone] = spread * rng.uniform(-0.5, 0.5, shape)[gone]
            x = process.advance(x, self.step / (1 + gone.any()), rng)
        path = np.array(path)
        distances = np.linalg.norm(
            self.separations(path[:: 1 + self.frames // 100, :, 1:]), axis=-1
        )
        tracks, *columns = path.T.reshape(1 + self.dimension, -1)
        table = {
            "track": tracks.astype(int),
            "t": np.tile(self.step * np.arange(self.frames), self.size),
        }
        table |= {
            k: x % self.side if self.side else x for k, x in zip("xyz", columns, strict=False)
        }
        return Recording(table, distances[distances > 0])


CROWDS = {
    "trapped": Crowd(),
    "boxed": Crowd(side=10.0, turnover=0.1),
    "attracting": Crowd(
        lambda r: -0.3 * r * np.exp(-r * r / 4), step=0.02, frames=5000, variance=1.0
    ),
    "soft_core": Crowd(
        lambda r: 10 * np.clip(1 - r, 0, None) ** 2, step=0.02, frames=5000, side=8.0
    ),
    "free": Crowd(np.zeros_like),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(5):
        for name in sys.argv[2:] or CASES:
            CASES[name].simulate(seed).write(folder / f"{name}-{seed}.csv")
