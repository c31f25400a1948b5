"""The error of derived quantities, and how often their 95% intervals hold the truth.

python benchmarks/quantities.py [--fits 100] [--seed 0] [CASE ...]
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import sdeid
from sdeid.analysis.uncertainty import Quantity
from sdeid.result.shown import TrueSystem
from sdeid.sde.definition import Definition


@dataclass(frozen=True)
class Case:
    keys: dict
    start: list[float]
    tracks: int
    rows: int
    step: float
    questions: dict[str, Callable] = field(default_factory=dict)
    recorded: int | None = None

    def recordings(self, count, seed):
        """The system, and so many tables. A steady process first runs for a while."""
        domain = {name: [-3, 3] for name in self.keys["states"]} | self.keys.get("domain", {})
        system = TrueSystem(Definition(**self.keys | {"domain": domain}))
        early = 0 if system.structure.timed else round(20 / self.step)
        times = self.step * np.arange(-early, self.rows)
        starts = np.tile(self.start, (count * self.tracks, 1))
        paths = system.simulate(starts, times, seed, method="split", step=0.02)[early:]
        index = {"track": np.arange(self.tracks).repeat(self.rows)}
        index["t"] = np.tile(times[early:], self.tracks)
        names = system.structure.states[: self.recorded]
        return system, [
            pd.DataFrame(index | {name: own[..., j].T.ravel() for j, name in enumerate(names)})
            for own in np.split(paths, count, axis=1)
        ]


def gyrator(curl):
    drift = [f"-x - {curl} * y", f"{curl} * x - y"]
    keys = {"states": ["x", "y"], "drift": drift, "diffusion": [[1, 0], [0, 1]]}
    return Case(keys, [0, 0], 20, 2000, 0.4, ENTROPY)


def last_well(sde):
    return (sde.assessment.stable_states if hasattr(sde, "assessment") else sde.stable_states())[-1]


def last_place(sde):
    well = last_well(sde)
    return Quantity(well.state[0], well.low[0], well.high[0])


PLAIN = dict.fromkeys(("hidden", "regimes", "jumps", "outliers", "volatility"), False)  # for speed
ENTROPY = {"entropy production": lambda sde: sde.entropy_production()}
CASES = {
    "gyrator": gyrator(1),
    "weak_gyrator": gyrator(0.015),
    "equilibrium": gyrator(0),
    "two_wells": Case(
        {"states": ["x", "y"], "drift": ["x - x^3", "x - y"], "diffusion": [[0.5, 0], [0, 0.5]]},
        [1, 1],
        20,
        5000,
        0.1,
        {
            "passage time": lambda sde: sde.passage_time("x < -1", "x > 1"),
            "barrier in x": lambda sde: sde.barriers(states=["x"])[0].height,
            "stable state": last_place,
            "escape time": lambda sde: last_well(sde).escape,
        },
    ),
    "ring": Case(
        {"states": ["x"], "drift": ["1 - 1.5 * sin(x)"], "diffusion": [1], "angles": ["x"]},
        [0],
        4,
        10000,
        0.05,
        ENTROPY | {"barrier": lambda sde: sde.barriers()[0].height},
    ),
    "vortex": Case(
        {
            "states": ["x", "y", "a", "b"],
            "drift": ["a", "b", "-x - y / 2 - a", "x / 2 - y - b"],
            "diffusion": {"a": [1, 0], "b": [0, 1]},
        },
        [0, 0, 0, 0],
        4,
        2500,
        0.2,
        ENTROPY,
        recorded=2,
    ),
    "tipping": Case(
        {
            "states": ["x"],
            "drift": ["1 - t / 1000 - x^2"],
            "diffusion": [0.15],
            "domain": {"x": [0, 2], "t": [0, 850]},
        },
        [1],
        1,
        8500,
        0.1,
        {"tipping time": lambda sde: sde.tipping_time()},
    ),
}


def measure(name, fits, seed):
    case, found, misses = CASES[name], defaultdict(list), []
    system, tables = case.recordings(fits, seed)
    for number, table in enumerate(tables):
        if table.isna().any(axis=None):  # it tipped early
            continue
        sde = sdeid.fit(table, **PLAIN)
        for question, ask in case.questions.items():
            found[question].append(ask(sde) or Quantity(np.inf, np.inf, np.inf))
        if number < 10 and not system.structure.timed and not case.recorded:
            x = table[list(system.structure.states)].to_numpy()
            misses.append(np.sqrt(np.mean((sde.potential(x) - system.potential(x)) ** 2)))
    if misses:
        print(f"{name}, potential: RMS error {np.mean(misses):.3f}, at most {max(misses):.3f}")
    for question, answers in found.items():
        truth = case.questions[question](system).value
        value, low, high = np.array([(a.value, a.low, a.high) for a in answers]).T
        errors = np.abs(value - truth) / (truth or 1)
        print(
            f"{name}, {question} = {truth:.4g}: mean error {errors.mean():.1%}, at most "
            f"{errors.max():.1%}; covered {np.mean((low <= truth) & (truth <= high)):.0%} "
            f"of {len(answers)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--fits", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in asked.cases or CASES:
        measure(name, asked.fits, asked.seed)
