"""`accuracy.py CASE SEEDS`: sdeid's default fit over many seeds, as one line of JSON."""

import json
import sys

import numpy as np
import pandas as pd
from cases import CASES

import sdeid
from sdeid.models.printing import constants


def judged(case, seed):
    recording = case.simulate(seed)
    sde = sdeid.fit(pd.DataFrame(recording.table))
    row = case.errors(sde.drift, sde.covariance, recording.visited)._asdict()
    row["alarms"] = bool(sde.summary["problems"])
    if case.terms:
        known = {f"f[{name}]" for name in sde.structure.known}
        truth = {
            (side, term): v
            for side in set(case.terms) - known
            for term, v in case.terms[side].items()
        }
        found = {(c.equation, c.term): c for c in constants(sde)}
        row["true_terms"] = set(found) == set(truth) and all(f.symbolic for f in sde.functions())
        # A true term that was not chosen counts as not covered.
        row["coverage"] = np.mean(
            [k in found and found[k].low <= v <= found[k].high for k, v in truth.items()]
        )
    return row


if __name__ == "__main__":
    rows = pd.DataFrame(judged(CASES[sys.argv[1]], seed) for seed in range(int(sys.argv[2])))
    print(json.dumps(rows.mean().to_dict()))
