"""Forecasts of public recordings: sdeid beside an autoregression and GARCH.

    python benchmarks/forecasts.py FOLDER [NAME ...]

FOLDER holds the files that docs/performance.md names. It needs `pip install -e '.[bench]'`.
"""

import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

import sdeid

TRAINING, ORIGINS, PAST, PATHS, MOST_LAGS = 0.7, 300, 500, 400, 30


@dataclass
class Recording:
    tracks: list[np.ndarray]  # each (rows, states)
    step: float
    leads: tuple[int, ...]  # in rows

    def training(self):
        if len(self.tracks) > 1:
            return self.tracks[: int(TRAINING * len(self.tracks))]
        return [self.tracks[0][: int(TRAINING * len(self.tracks[0]))]]

    def trials(self):
        """Pasts from the rest of the data, each with the rows that followed at the leads."""
        known, found = self.training(), []
        for x in self.tracks[len(known) :] or self.tracks:
            first = MOST_LAGS if len(self.tracks) > 1 else len(known[0])
            for last in range(first, len(x) - self.leads[-1]):
                if not np.isnan(x[last + 1 - MOST_LAGS : last + 1 + self.leads[-1]]).any():
                    found.append(
                        (x[max(0, last + 1 - PAST) : last + 1], x[np.add(last, self.leads)])
                    )
        return [found[k] for k in np.linspace(0, len(found) - 1, ORIGINS, dtype=int)]


def rates(folder):
    return Recording(
        [pd.read_csv(folder / "10yrCMrate.csv").iloc[:, 1:].to_numpy()], 1 / 252, (1, 5, 20)
    )


def fish(folder):
    return Recording([np.genfromtxt(folder / "ectropus.csv", delimiter=",")], 0.12, (1, 10, 50))


def cells(folder):
    rows = np.genfromtxt(folder / "trajectories_x_pattern5.txt")
    return Recording([row[~np.isnan(row)][:, None] for row in rows], 1 / 6, (1, 6, 24))


class Ours:
    def __init__(self, recording):
        self.step, self.leads = recording.step, np.array(recording.leads)
        self.sde = sdeid.fit(recording.training(), self.step)

    def __call__(self, past, seed):
        times = self.step * (len(past) - 1 + self.leads)
        return self.sde.forecast(past, times, PATHS, seed)


class Autoregression:
    """Of all the states together, with the order of least AIC, and its residuals drawn again."""

    def __init__(self, recording):
        self.leads, tracks = np.array(recording.leads), recording.training()

        def regression(order, span):
            stretches = [sliding_window_view(x, span + 1, axis=0) for x in tracks if len(x) > span]
            stretches = np.concatenate(stretches)[..., span - order :]
            stretches = stretches[~np.isnan(stretches).any((1, 2))]
            design, targets = self.design(stretches[..., :-1]), stretches[..., -1]
            weights = np.linalg.lstsq(design, targets)[0]
            return weights, targets - design @ weights

        def aic(order):
            weights, residuals = regression(order, MOST_LAGS)
            return (
                len(residuals) * np.log(np.linalg.det(residuals.T @ residuals)) + 2 * weights.size
            )

        self.order = min(range(1, MOST_LAGS + 1), key=aic)
        self.weights, self.residuals = regression(self.order, self.order)

    @staticmethod
    def design(lags):
        return np.column_stack([np.ones(len(lags)), lags.reshape(len(lags), -1)])

    def __call__(self, past, seed):
        shocks = np.random.default_rng(seed).choice(self.residuals, (self.leads[-1], PATHS))
        paths = np.repeat(past[-self.order :].T[None], PATHS, axis=0)
        for shock in shocks:
            new = self.design(paths[..., -self.order :]) @ self.weights + shock
            paths = np.concatenate([paths, new[..., None]], axis=2)
        return paths[..., self.order - 1 + self.leads].transpose(2, 0, 1)


class Garch:
    """GARCH(1, 1) with Student's t on the changes of one state, fitted and simulated by `arch`."""

    def __init__(self, recording):
        changes = np.diff(recording.training()[0][:, 0])
        self.leads, self.unit = np.array(recording.leads), changes.std()
        self.parameters = self.model(changes, 0).fit(disp="off", show_warning=False).params

    def model(self, changes, seed):
        from arch.univariate import GARCH, ConstantMean, StudentsT

        return ConstantMean(
            changes / self.unit, volatility=GARCH(), distribution=StudentsT(seed=seed)
        )

    def __call__(self, past, seed):
        fixed = self.model(np.diff(past[:, 0]), seed).fix(self.parameters)
        ahead = fixed.forecast(horizon=self.leads[-1], method="simulation", simulations=PATHS)
        moves = self.unit * ahead.simulations.values[-1].cumsum(1)
        return past[-1] + moves.T[self.leads - 1, :, None]


def crps(draws, outcomes):
    """E|X − y| − ½ E|X − X′| at each lead, over the distinct pairs, as a mean over the states."""
    gaps, below = np.diff(np.sort(draws, axis=1), axis=1), np.arange(1, PATHS)[:, None]
    half_spread = (gaps * below * (PATHS - below)).sum(1) / (PATHS * (PATHS - 1))
    return (np.abs(draws - outcomes[:, None]).mean(1) - half_spread).mean(1)


def scored(forecaster, trials):
    scores, covered, began = [], [], time.perf_counter()
    for seed, (past, outcomes) in enumerate(trials):
        draws = forecaster(past, seed)
        scores.append(crps(draws, outcomes))
        covered.append(np.abs((draws < outcomes[:, None]).mean(1) - 0.5) <= 0.45)
    return np.array(scores), np.mean(covered), (time.perf_counter() - began) / len(trials)


def main(folder, *names):
    warnings.simplefilter("ignore", sdeid.FitWarning)
    rivals = {rates: Garch, fish: Autoregression, cells: Autoregression}
    for read, rival in rivals.items():
        if names and read.__name__ not in names:
            continue
        recording = read(Path(folder))
        trials = recording.trials()
        (ours, covered, seconds), (theirs, *_) = (
            scored(k(recording), trials) for k in (Ours, rival)
        )
        ratios = (ours / theirs.mean(0)).mean(1)
        error = (ratios - (theirs / theirs.mean(0)).mean(1)).std() / len(ratios) ** 0.5
        print(
            f"{read.__name__}: CRPS {ours.mean(0).round(4)} against {theirs.mean(0).round(4)} by "
            f"{rival.__name__}; ratio {ratios.mean():.3f} ± {error:.3f}; the 90% band covers "
            f"{covered:.0%}; {seconds:.2f} s a forecast"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
