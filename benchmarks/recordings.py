"""Files with a known answer: sdeid's errors and times, and the peer's beside them."""

import tempfile
from pathlib import Path

from cases import CASES
from timing import command, process, script

ROOT = Path(__file__).resolve().parents[1]
PEER = ROOT / ".venv-peer/bin/python"
PEER_CASES = ("well_fine", "well_coarse", "well_irregular", "lorenz", "hopf_large", "well_noisy")
SMALL = ("well_fine", "well_coarse", "well_irregular", "lorenz", "square_root", "well_noisy")


def _figures(metrics):
    return ", ".join(f"{key} {value:.3g}" for key, value in metrics.items())


def _written(name, folder):
    path = Path(folder) / f"{name}.csv"
    CASES[name].simulate(0).write(path)
    return path


def recordings():
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            run = command(f"data={_written(name, folder)}", "plots=false")
        print(f"{name}: {run}; over 5 seeds, {_figures(script('accuracy.py', name, 5).metrics)}")


def peer():
    """Whole processes on seed 0. The peer's time leaves out the scoring of its fit."""
    for name in PEER_CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = _written(name, folder)
            ours = command(f"data={path}", "plots=false", repeats=3)
            print(f"{name}, sdeid: {ours}; {_figures(script('accuracy.py', name, 1).metrics)}")
            # On a million rows the parametric settings take minutes each.
            for setting in ("linear", "parametric", "substeps")[: 1 if name == "hopf_large" else 3]:
                run = process(PEER, ROOT / "benchmarks/peer.py", name, path, setting)
                seconds = run.seconds - run.metrics["scoring_seconds"]
                errors = _figures({key: run.metrics[key] for key in ("drift", "covariance")})
                print(
                    f"{name}, {setting}: {seconds:.1f} s ({seconds / ours.seconds:.1f}x); {errors}"
                )


def warm():
    """The second fit of a file in one process, beside the peer's fastest setting."""
    for name in PEER_CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = _written(name, folder)
            ours = script("chain.py", "refit", path).metrics["seconds"]["warm"]
            peer = process(PEER, ROOT / "benchmarks/peer.py", name, path, "linear", "--warm")
        theirs = peer.metrics["fit_seconds"]
        print(f"{name}: {ours:.2f} s, the peer {theirs:.2f} s, {theirs / ours:.1f}x")


def intervals():
    for name in SMALL:
        print(f"{name}, 100 seeds: {_figures(script('accuracy.py', name, 100).metrics)}")
