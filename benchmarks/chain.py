"""A family of systems in any dimension, on which no default was chosen; and timings of the API.

`chain.py write D ROWS FILE` writes tracks. `chain.py read|fit|refit FILE ...` and
`chain.py analyse D SIZE` print their seconds as JSON.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

STEP, LENGTH = 0.05, 500


def definition(d):
    """Soft wells in a row, each pushed by its neighbours, with noise that grows with the state."""
    x = [f"x{j}" for j in range(d)]
    pushes = [
        f" + 0.7*{x[j - 1]}" * (j > 0) + f" - 0.4*{x[(j + 1) % d]}" * (j < d - 1) for j in range(d)
    ]
    return {
        "states": x,
        "drift": [f"0.3 - 0.8*{x[j]} - 0.5*{x[j]}^3{pushes[j]}" for j in range(d)],
        "diffusion": [
            [f"sqrt(0.4 + 0.15*{x[j]}^2)" if j == k else 0 for k in range(d)] for j in range(d)
        ],
        "domain": {name: [-1.5, 1.5] for name in x},
        "design": {"horizon": 0.3},
    }


def write_system(d, folder):
    (Path(folder) / "system").mkdir(exist_ok=True)
    path = Path(folder) / f"system/chain{d}.yaml"
    path.write_text(json.dumps(definition(d)))
    return path


def _system(d):
    import sdeid

    with tempfile.TemporaryDirectory() as folder:
        return sdeid.system(write_system(int(d), folder))


def tracks(d, count):
    """(times, tracks, states)."""
    import numpy as np

    starts = np.random.default_rng(0).normal(0, 0.5, (count, int(d)))
    return _system(d).simulate(starts, STEP * np.arange(LENGTH), step=STEP / 2)


def write(d, rows, file):
    import numpy as np
    import pyarrow.csv

    count = int(rows) // LENGTH
    columns = {
        "track": np.arange(count).repeat(LENGTH),
        "t": np.tile(np.arange(LENGTH) * STEP, count).round(6),
    }
    columns |= {f"x{j}": x.ravel().round(7) for j, x in enumerate(tracks(d, count).T)}
    pyarrow.csv.write_csv(pyarrow.table(columns), file)
    return {}


def read(file):
    from sdeid.data.reading import read

    return {"read": lambda: read(file)}


def fit(file, learner, model):
    import sdeid.runner.api

    return {"fit": lambda: sdeid.fit(file, learner=learner, model=model)}


def refit(file):
    import sdeid

    return dict.fromkeys(("cold", "warm"), lambda: sdeid.fit(file))


def analyse(d, size):
    import numpy as np

    from sdeid.analysis.density import Density, stationary_density
    from sdeid.analysis.equilibria import equilibria
    from sdeid.analysis.escape import simulate_escape

    system, paths, zero = _system(d), int(1000 * float(size)), np.zeros((1, int(d)))
    box = {name: [-2, 2] for name in system.structure.states[:2]}
    return {
        "simulate": lambda: system.simulate(zero.repeat(10 * paths, 0), [0, 1]),
        "equilibria": lambda: equilibria(system),
        "escape": lambda: simulate_escape(system, zero, [-0.6, 0.8], paths=paths),
        "density": lambda: stationary_density(system, Density(box=box, paths=paths, duration=10.0)),
    }


if __name__ == "__main__":
    task, seconds = {f.__name__: f for f in (write, read, fit, refit, analyse)}[sys.argv[1]], {}
    for stage, work in task(*sys.argv[2:]).items():
        began = time.perf_counter()
        work()
        seconds[stage] = time.perf_counter() - began
    print(json.dumps({"seconds": seconds}))
