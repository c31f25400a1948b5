"""Committors and passage times by simulation, for what no grid can hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sdeid.analysis.held import Array, Held
from sdeid.analysis.uncertainty import Quantity, Uncertainty, sampled_reach
from sdeid.errors import SdeidError
from sdeid.sde.boxes import volume_points
from sdeid.sde.simulation import Simulator, diverged, wiener
from sdeid.sde.time_scale import pace

Level = Callable[[Array], Array]

RESOLUTION = 0.2  # the step, in the shortest time scale
OVERSHOOT = 0.5826  # −ζ(½)/√(2π): how far a random walk lands beyond a boundary, in steps
PATHS = 2000  # from each start of a committor
MOST_STEPS = 50_000
BINS, WALKERS = 30, 60  # of the weighted ensemble, and in each bin
STRIDE = 3  # steps between two resamplings
FIRST_RUN, LONGEST_RUN = 50, 3200  # in strides
STEADY = 0.2  # the relative change of the flux that counts as none
RUNS = 12


def probes(box: Array) -> Array:
    """States that fill the box, (d, n)."""
    return volume_points(torch.from_numpy(box), 2**15).numpy()


class Stepper:
    """Advances states (d, n) by one step, and tells which have entered a region."""

    def __init__(self, sde: Held, starts: Array, seed: int) -> None:
        self.step = RESOLUTION / pace(sde, torch.from_numpy(starts))
        self.random = np.random.default_rng(seed)

    def advanced(self, sde: Held, x: Array) -> Array:
        points = torch.from_numpy(np.ascontiguousarray(x))
        noise = wiener(sde.structure.noises, points, int(self.random.integers(2**62)))
        with torch.inference_mode():
            *_, moved = Simulator("split", self.step).walk(sde, points, [0, self.step], noise)
        if diverged(moved).any():
            raise SdeidError("Paths of this SDE run off to infinity. Give it walls, or fit anew.")
        return sde.structure.wrapped(moved).numpy()

    @staticmethod
    def entered(level: Level, before: Array, after: Array) -> NDArray[np.bool_]:
        """A path may enter and leave within a step. Moving the boundary out by the usual overshoot
        makes up for that (Gobet and Menozzi, Stoch. Proc. Appl. 120, 2010)."""
        was, now = level(before), level(after)
        near = was <= np.quantile(was, 0.1)
        return now <= OVERSHOOT * (now - was)[near].std()


def committor(sde: Held, starts: Array, source: Level, target: Level, seed: int = 0) -> Array:
    """The share of the paths from each start that reach the target first, good to about 0.01."""
    stepper, count = Stepper(sde, starts, seed), starts.shape[1]
    origin, wins = np.repeat(np.arange(count), PATHS), np.zeros(count)
    x = starts[:, origin]
    for _ in range(MOST_STEPS):
        before, x = x, stepper.advanced(sde, x)
        won, lost = (stepper.entered(level, before, x) for level in (target, source))
        wins += np.bincount(origin[won], minlength=count)
        x, origin = x[:, ~(won | lost)], origin[~(won | lost)]
        if len(origin) <= 1e-3 * PATHS:
            return wins / (PATHS - np.bincount(origin, minlength=count))
    raise SdeidError("Some paths reach neither region in a long time. Put one in each well.")


@dataclass
class WeightedEnsemble:
    """Weighted paths, split or merged so that each slice of the way to the target keeps as many
    (Huber and Kim, Biophys. J. 70, 1996). One that arrives starts again in the source. The steady
    flux of weight is then one over the passage time, and its cost hardly grows with the barrier.

    It assumes that the target's level measures progress, and that no deep well lies on the way.
    """

    stepper: Stepper
    target: Level
    entries: Array  # the states at which paths start
    x: Array
    weights: Array

    def flux(self, sde: Held, strides: int) -> float:
        arrived, random = 0.0, self.stepper.random
        for _ in range(strides):
            for _ in range(STRIDE):
                before, self.x = self.x, self.stepper.advanced(sde, self.x)
                there = self.stepper.entered(self.target, before, self.x)
                arrived += self.weights[there].sum()
                self.x[:, there] = random.choice(self.entries, there.sum(), axis=1)
            self._resample()
        return arrived / (strides * STRIDE * self.stepper.step)

    def _resample(self) -> None:
        progress = 1 - self.target(self.x) / np.median(self.target(self.entries))
        bins = np.floor(BINS * progress).clip(-3, BINS).astype(int)
        picks, weights = [], []
        for members in (np.flatnonzero(bins == k) for k in np.unique(bins)):
            total = self.weights[members].cumsum()
            marks = (np.arange(WALKERS) + self.stepper.random.random()) / WALKERS * total[-1]
            picks.append(members[np.searchsorted(total, marks)])
            weights.append(np.full(WALKERS, total[-1] / WALKERS))
        self.x, self.weights = self.x[:, np.concatenate(picks)], np.concatenate(weights)


def passage_time(
    sde: Held, start: Array, source: Level, target: Level, uncertainty: Uncertainty, seed: int
) -> Quantity:
    """The interval holds the simulation's own error, beside that of the parameters."""
    stepper = Stepper(sde, start, seed)
    entries = _entries(sde, stepper, start, source)
    count = entries.shape[1]
    ensemble = WeightedEnsemble(stepper, target, entries, entries.copy(), np.full(count, 1 / count))
    strides, last = FIRST_RUN, ensemble.flux(sde, FIRST_RUN)
    while not abs((flux := ensemble.flux(sde, strides)) - last) < STEADY * flux:
        if strides >= LONGEST_RUN:
            raise SdeidError(
                "The simulated flux does not settle. Choose a source and a target with no deep "
                "well between them."
            )
        strides, last = 2 * strides, flux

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
    return Quantity(*np.exp(centre + np.array([0, -reach, reach])).tolist())


def _entries(sde: Held, stepper: Stepper, start: Array, source: Level) -> Array:
    """Where paths from the start come back into the source; else where they have got to in it."""
    x, found = np.repeat(start, 500, axis=1), []
    for _ in range(2 * FIRST_RUN):
        before, x = x, stepper.advanced(sde, x)
        found.append(x[:, (source(before) > 0) & (source(x) <= 0)])
    choices = np.hstack(found[FIRST_RUN:]), x[:, source(x) <= 0], start
    return next(choice for choice in choices if choice.size).copy()
