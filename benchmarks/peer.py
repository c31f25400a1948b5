"""Run the peer, Stochastic Force Inference 2.0.4, on a recording that cases.py wrote.

It needs an environment of its own: `pip install stochasticforceinference==2.0.4`. Prints one JSON
line; `scoring_seconds` is no part of the peer's work, so take it off the process's time.
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from cases import CASES, CROWDS, relative
from SFI import OverdampedLangevinInference, TrajectoryCollection, UnderdampedLangevinInference
from SFI.bases import monomials_up_to
from SFI.bases.pairs import radial_pair_basis

SETTINGS = {"linear": None, "parametric": {}, "substeps": {"eiv": False, "n_substeps": 2}}
KERNELS = [(lambda r, w=w: r * jax.numpy.exp(-((r / w) ** 2)), f"w={w}") for w in (0.6, 0.9, 1.3)]


def read(case, path):
    table = pd.read_csv(path)
    columns = list(case.recorded)
    tracks = [track for _, track in table.groupby("track")]
    if not case.irregular:
        # Tracks on one clock go in as the particles of one dataset, the peer's fastest form.
        x = np.stack([track[columns].to_numpy() for track in tracks], axis=1)
        return TrajectoryCollection.from_arrays(X=x, dt=case.step)
    first, *rest = (
        TrajectoryCollection.from_arrays(X=track[columns].to_numpy(), t=track["t"].to_numpy())
        for track in tracks
    )
    return first.concat(rest)


def fit_drift(name, data, options):
    case = CASES[name]
    inertial = bool(case.hidden)
    fit = (UnderdampedLangevinInference if inertial else OverdampedLangevinInference)(data)
    degree = 2 if name == "lorenz" else 3
    basis = monomials_up_to(degree, dim=len(case.recorded), include_v=inertial, rank="vector")
    if options is None:
        fit.compute_diffusion_constant()
        fit.infer_force_linear(basis)
    else:
        fit.infer_force(basis, **options)
    fit.sparsify_force(criterion="PASTIS")
    return fit


def fit_diffusion(case, fit, options, refit):
    varies = np.ptp(case.covariance(np.outer([1, 2], np.ones(len(case.states)))), axis=0).any()
    basis = monomials_up_to(2, dim=len(case.recorded), rank="symmetric_matrix") if varies else None
    if options is not None and (varies or refit):
        fit.infer_diffusion(basis, n_substeps=options.get("n_substeps", 1))
    elif varies:
        fit.infer_diffusion_linear(basis)
    if varies:
        fit.sparsify_diffusion(criterion="PASTIS")


def score(case, fit, visited):
    dim = len(case.recorded)

    def evaluate(function, x):
        return np.asarray(function(x[:, :dim], v=x[:, dim:]) if case.hidden else function(x))

    def drift(x):
        return np.hstack([x[:, dim:], evaluate(fit.force_inferred, x)])  # dx = v dt is given

    def covariance(x):
        g = np.zeros((*x.shape, x.shape[1]))
        g[:, -dim:, -dim:] = 2 * evaluate(fit.diffusion_inferred, x)  # the peer's D is G/2
        return g

    return case.errors(drift, covariance, visited)._asdict()


def fit_crowd(path, options):
    """The peer is told the outer field's degree and the force's family, which sdeid must find."""
    table = pd.read_csv(path)
    x = np.stack([track[["x", "y"]].to_numpy() for _, track in table.groupby("track")], axis=1)
    fit = OverdampedLangevinInference(TrajectoryCollection.from_arrays(X=x, dt=table.t[1]))
    pairs = radial_pair_basis(KERNELS, dim=2)
    basis = monomials_up_to(1, dim=2, rank="vector") & pairs.dispatch_pairs(return_as="basis")
    if options is None:
        fit.compute_diffusion_constant()
        fit.infer_force_linear(basis)
    else:
        fit.infer_force(basis, **options)
    return fit


def score_crowd(crowd, fit, distances):
    weights = np.asarray(fit.force_coefficients)[-len(KERNELS) :]
    kernels = np.array([kernel(distances) for kernel, _ in KERNELS])
    return {"pair_force": relative(-weights @ kernels, crowd.force(distances))}  # r̂ points at j


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*CASES, "trapped"])
    parser.add_argument("csv", type=Path, help="with the visited states beside it, as .npy")
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--refit", action="store_true", help="fit a constant G again at the end")
    parser.add_argument("--warm", action="store_true", help="time a second fit in this process")
    name, path, setting, refit, warm = vars(parser.parse_args()).values()
    # On Lorenz the G that comes with the drift is several times too large. The refit mends that,
    # but only with substeps, and it is slow, so the other runs are not charged for it unasked.
    refit |= (name, setting) == ("lorenz", "substeps")
    for _ in range(1 + warm):
        started = time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr):
            if name in CROWDS:
                fit = fit_crowd(path, SETTINGS[setting])
            else:
                fit = fit_drift(name, read(CASES[name], path), SETTINGS[setting])
                fit_diffusion(CASES[name], fit, SETTINGS[setting], refit)
        # JAX runs asynchronously: wait, so that none of the fit is counted as scoring.
        jax.block_until_ready(jax.live_arrays())
    began = time.perf_counter()
    case, scored = (CROWDS[name], score_crowd) if name in CROWDS else (CASES[name], score)
    errors = scored(case, fit, np.load(path.with_suffix(".npy")))
    seconds = time.perf_counter() - began
    result = {"case": name, "setting": setting, **errors, "scoring_seconds": seconds}
    print(json.dumps(result | {"fit_seconds": began - started}))


if __name__ == "__main__":
    main()
