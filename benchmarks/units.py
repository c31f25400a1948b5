"""Networks and interacting particles. `units.py CASE SEEDS` prints mean errors, as JSON."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cases import COUPLINGS, CROWDS, network, relative, subsample
from recordings import PEER, ROOT
from timing import command, process, script


def network_errors(case, sde, visited):
    truth = {(side, term): v for side, terms in case.terms.items() for term, v in terms.items()}
    found = {(c["equation"], c["term"]): c for c in sde.summary["constants"]}
    pairs = {(j, side[2:-1]) for side, term in truth for j in re.findall(r"x\d+", term)}
    true = {(source, target) for source, target in pairs if source != target}
    edges, x = set(zip(sde.network.source, sde.network.target, strict=True)), subsample(visited)
    # A true term that was not chosen counts as not covered.
    covered = [k in found and found[k]["low"] <= v <= found[k]["high"] for k, v in truth.items()]
    errors = {"drift": relative(sde.drift(x), case.drift(x)), "coverage": np.mean(covered)}
    return errors | {"false_edges": len(edges - true), "missed_edges": len(true - edges)}


def crowd_errors(crowd, sde, distances):
    true, (low, high) = crowd.force(distances), sde.pair_force_band(distances)
    if not true.any():
        return {"found_a_force": bool(sde.summary["pair_range"])}
    covered = ((low <= true) & (true <= high))[distances < sde.summary["pair_range"]]
    return {"pair_force": relative(sde.pair_force(distances), true), "coverage": covered.mean()}


def judged(name, seed):
    import sdeid  # late: the process that times the others must stay small

    case = CROWDS.get(name) or network(60, name, seed)
    recording = case.simulate(seed)
    sde = sdeid.fit(pd.DataFrame(recording.table), interacting=name in CROWDS)
    errors = (crowd_errors if name in CROWDS else network_errors)(case, sde, recording.visited)
    return errors | {"alarms": bool(sde.verdict.problems)}


def networks():
    for size in (20, 60, 200):
        with tempfile.TemporaryDirectory() as folder:
            network(size).simulate(0).write(path := Path(folder) / "network.csv")
            print(f"{size} states: {command(f'data={path}')}")
    for name in COUPLINGS:
        print(f"{name}, 5 seeds: {script('units.py', name, 5).metrics}")


def particles():
    """Whole processes on seed 0. The peer's time leaves out the scoring of its fit."""
    with tempfile.TemporaryDirectory() as folder:
        CROWDS["trapped"].simulate(0).write(path := Path(folder) / "crowd.csv")
        ours = command(f"data={path}", "interacting=true", "plots=false", repeats=3)
        print(f"trapped, sdeid: {ours}; {script('units.py', 'trapped', 1).metrics}")
        run = process(PEER, ROOT / "benchmarks/peer.py", "trapped", path, "linear")
    seconds, error = run.seconds - run.metrics["scoring_seconds"], run.metrics["pair_force"]
    print(f"trapped, peer: {seconds:.1f} s ({seconds / ours.seconds:.1f}x); pair force {error:.3g}")
    for name in CROWDS:
        print(f"{name}, 5 seeds: {script('units.py', name, 5).metrics}")


if __name__ == "__main__":
    rows = pd.DataFrame(judged(sys.argv[1], seed) for seed in range(int(sys.argv[2])))
    print(json.dumps(rows.mean().round(4).to_dict()))
