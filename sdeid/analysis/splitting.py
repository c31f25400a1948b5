"""Committors and passage times by simulation, for what no grid can hold."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from sdeid.analysis.held import Array, Held
from sdeid.analysis.uncertainty import Quantity, Uncertainty, sampled_reach
from sdeid.errors import SdeidError
from sdeid.sde.boxes import volume_points
from sdeid.sde.latent_paths import LatentPaths
from sdeid.sde.simulation import Simulator, diverged, seeded, wiener
from sdeid.sde.time_scale import pace

Level = Callable[[Array], Array]

RESOLUTION = 0.2  # the step, in the shortest time scale
STEP_ERROR = 0.03  # what such a step may leave in a passage time
PATHS = 2000  # from each start of a committor
MOST_STEPS = 50_000
BINS, WALKERS = 30, 60  # of the weighted ensemble, and in each bin
STRIDE = 3  # steps between two resamplings
FIRST_RUN, LONGEST_RUN = 50, 3200  # in strides
STEADY = 0.2  # the relative change of the flux that counts as none
RUNS = 10


def probes(box: Array) -> Array:
    """States that fill the box, (d, n), and lastly its lowest and its highest corner."""
    return np.hstack([volume_points(torch.from_numpy(box), 2**14).numpy(), box.T])


class Stepper:
    """Advances walkers, (d + 1, n), by one step. Their last row is the hidden chain's state."""

    def __init__(self, sde: Held, starts: Array, seed: int) -> None:
        points, self.chain = torch.from_numpy(starts), sde.latent.chain
        rates = [pace(regime, points) for regime in sde.regimes]
        rates += [self.chain.pace] if self.chain else []
        self.step, self.random = RESOLUTION / max(rates), np.random.default_rng(seed)

    def started(self, x: Array) -> Array:
        """Walkers at the states (d, n), with the chain at rest."""
        shares = self.chain.shares().numpy() if self.chain else np.ones(1)
        return np.vstack([x, self.random.choice(len(shares), x.shape[1], p=shares / shares.sum())])

    def advanced(self, sde: Held, walkers: Array) -> Array:
        points, seed = torch.tensor(walkers[:-1]), int(self.random.integers(2**62))
        hidden = LatentPaths(
            sde, seeded((seed, 1), points.device), torch.tensor(walkers[-1]).long()
        )
        noise = wiener(sde.structure.noises, points, seed)
        with torch.inference_mode():
            *_, moved = Simulator("split", self.step).walk(
                sde, points, [0, self.step], noise, hidden if sde.latent else None
            )
        if diverged(moved).any():
            raise SdeidError("Paths of this SDE run off to infinity. Give it walls, or fit anew.")
        return np.vstack([moved.numpy(), np.asarray(hidden.states)])

    def entered(self, sde: Held, level: Level, before: Array, after: Array) -> NDArray[np.bool_]:
        """A path may also enter and leave within the step. For a Brownian bridge between the levels
        a and b, which gains a variance s², that has the chance exp(−2 a b / s²)."""
        was, now = level(before[:-1]), level(after[:-1])
        near = (now > 0) & (np.minimum(was, now) < np.abs(now - was).max())
        variances, layers = np.zeros(len(now)), sde.layers
        for k in np.unique(after[-1, near]).astype(int):
            (regime, factor), own = layers[k], near & (after[-1] == k)
            x = after[:-1, own]
            g = regime.coefficients(torch.tensor(x))[1].numpy() * math.sqrt(factor * self.step)
            kicked = level((x[:, None] + g / 10).reshape(len(x), -1)).reshape(g.shape[1:])
            variances[own] = 100 * np.square(kicked - now[own]).sum(0)
        return 2 * was.clip(0) * now <= variances * self.random.exponential(size=len(now))


def committor(sde: Held, starts: Array, source: Level, target: Level) -> Array:
    """The share of the paths from each start that reach the target first, good to about 0.01."""
    stepper, count = Stepper(sde, starts, 0), starts.shape[1]
    origin, wins = np.repeat(np.arange(count), PATHS), np.zeros(count)
    x = stepper.started(starts[:, origin])
    for _ in range(MOST_STEPS):
        before, x = x, stepper.advanced(sde, x)
        won, lost = (stepper.entered(sde, level, before, x) for level in (target, source))
        wins += np.bincount(origin[won], minlength=count)
        x, origin = x[:, ~(won | lost)], origin[~(won | lost)]
        if len(origin) <= 1e-3 * PATHS:
            return wins / (PATHS - np.bincount(origin, minlength=count))
    raise SdeidError("Some paths reach neither region in a long time. Put one in each well.")


class WeightedEnsemble:
    """Weighted paths, split or merged so that each slice of the way to the target keeps as many
    (Huber and Kim, Biophys. J. 70, 1996). One that arrives starts again from one of the `entries`.
    The steady flux of weight is then one over the passage time, at a cost that hardly grows with
    the barrier.

    It assumes that the target's level measures progress, and that no deep well lies on the way.
    """

    def __init__(self, stepper: Stepper, target: Level, entries: Array) -> None:
        self.stepper, self.target, self.entries = stepper, target, entries
        self.x, self.weights = entries.copy(), np.full(entries.shape[1], 1 / entries.shape[1])
        self.arrivals = entries[:, :0]  # a sample of where the last run's weight arrived

    def flux(self, sde: Held, strides: int) -> float:
        places, weights, random = [], [], self.stepper.random
        for _ in range(strides):
            for _ in range(STRIDE):
                before, self.x = self.x, self.stepper.advanced(sde, self.x)
                there = self.stepper.entered(sde, self.target, before, self.x)
                was, now = (self.target(x[:-1, there]) for x in (before, self.x))
                share = (was / (was - now).clip(1e-300)).clip(0, 1)
                crossed = before[:, there] + share * (self.x - before)[:, there]
                # A jump does not pass the boundary on its way, and a chain's state is no blend.
                places.append(
                    self.x[:, there]
                    if sde.latent.jumps
                    else np.vstack([crossed[:-1], self.x[-1:, there]])
                )
                weights.append(self.weights[there])
                self.x[:, there] = random.choice(self.entries, there.sum(), axis=1)
            self._resample()
        arrived = np.concatenate(weights)
        if arrived.any():
            self.arrivals = random.choice(
                np.hstack(places), PATHS, p=arrived / arrived.sum(), axis=1
            )
        return arrived.sum() / (strides * STRIDE * self.stepper.step)

    def settle(self, sde: Held) -> int:
        """Run for twice as long until the flux is steady, and return that length."""
        strides, last = FIRST_RUN, self.flux(sde, FIRST_RUN)
        while not abs((flux := self.flux(sde, strides)) - last) < STEADY * flux:
            if strides >= LONGEST_RUN:
                raise SdeidError(
                    "The simulated flux does not settle. Choose a source and a target with no deep "
                    "well between them."
                )
            strides, last = 2 * strides, flux
        return strides

    def _resample(self) -> None:
        progress = 1 - self.target(self.x[:-1]) / np.median(self.target(self.entries[:-1]))
        bins = np.floor(BINS * progress).clip(-3, BINS).astype(int)
        picks, weights = [], []
        for members in (np.flatnonzero(bins == k) for k in np.unique(bins)):
            total = self.weights[members].cumsum()
            marks = (np.arange(WALKERS) + self.stepper.random.random()) / WALKERS * total[-1]
            picks.append(members[np.searchsorted(total, marks)])
            weights.append(np.full(WALKERS, total[-1] / WALKERS))
        self.x, self.weights = self.x[:, np.concatenate(picks)], np.concatenate(weights)


def passage_time(
    sde: Held,
    start: Array,
    source: Level | None,
    target: Level,
    uncertainty: Uncertainty,
    seed: int,
) -> Quantity:
    """From where paths that come back from the target enter the source, or else from `start`.

    The interval holds the simulation's own error, beside that of the parameters.
    """
    stepper = Stepper(sde, start, seed)
    ensemble = WeightedEnsemble(stepper, target, stepper.started(np.repeat(start, PATHS, axis=1)))
    strides = ensemble.settle(sde)
    if source:
        back = WeightedEnsemble(stepper, source, ensemble.arrivals)
        with contextlib.suppress(SdeidError):  # there may be no way back
            back.flux(sde, 2 * strides)
        if back.arrivals.size:
            ensemble.entries = back.arrivals
            ensemble.flux(sde, strides)

    def logarithm(model: Held) -> float:
        ensemble.flux(model, strides // 2)  # to forget the model before
        return -math.log(ensemble.flux(model, strides) + 1e-300)

    fluxes = [ensemble.flux(sde, strides) for _ in range(3 if uncertainty.rank else RUNS)]
    centre = -math.log(np.mean(fluxes))
    if uncertainty.rank:
        drawn = [logarithm(sde.like(model)) for model in uncertainty.draws(RUNS, seed)]
        reach = sampled_reach(np.array(drawn) - centre)
    else:
        reach = sampled_reach(np.array(fluxes) / np.mean(fluxes) - 1) / math.sqrt(RUNS - 1)
    reach = np.hypot(reach, STEP_ERROR)
    return Quantity(*np.exp(centre + np.array([0, -reach, reach])).tolist())
