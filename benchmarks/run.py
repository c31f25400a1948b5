"""Time sdeid beside its baselines. Name sections to run only those; keep the machine idle."""

import subprocess
import sys
from pathlib import Path

import recordings
import sizes
import units
from timing import command, fastest


def kubo():
    script = Path(__file__).with_name("baseline.py")
    epoch = float(subprocess.check_output([sys.executable, script]))
    ours = command("system=kubo", "learner=gauss3", repeats=3)
    print(f"plain autograd: {epoch:.3f} s an epoch, {20_000 * epoch:.0f} s for 20,000")
    ratio = 20_000 * epoch / ours.seconds
    print(f"Kubo command: {ours.seconds:.1f} s, {ours.gigabytes:.2f} GB, {ratio:.0f}x")
    paper = command("preset=paper", "optimizer.epochs=200", "simulation.step=0.02", "plots=false")
    our_epoch = paper.metrics["seconds"]["fit"] / 200
    print(f"preset=paper: {our_epoch:.3f} s an epoch, {epoch / our_epoch:.1f}x")
    for arguments in ("preset=smoke", "--help"):
        print(f"{arguments}: {command(arguments, repeats=3).seconds:.1f} s")


def simulation():
    # In its own process: a command's peak memory would count what this one holds at the fork.
    subprocess.run([sys.executable, Path(__file__).with_name("simulation.py")], check=True)


def filters():
    subprocess.run([sys.executable, Path(__file__).with_name("filters.py")], check=True)


def learners():
    for system in ("kubo", "harmonic", "pendulum", "rational", "coupled"):
        own = "shnn" if system == "harmonic" else "likelihood"
        for learner in ("gauss3", "gauss2", "simpson", "kramers_moyal", own):
            run = command(f"system={system}", f"learner={learner}")
            print(f"{system}, {learner}: {run.seconds:.1f} s, {run.gigabytes:.2f} GB")


def few_shot():
    from numpy_loop import simulate_grid

    loop = fastest(simulate_grid, repeats=2)
    print(f"NumPy loop over the grazing grid: {loop:.1f} s")
    for system in ("grazing", "rayleigh_vdp"):
        for sampler in ("grid", "rmas", "variance"):
            run = command(f"system={system}", "learner=spinode", f"sampler={sampler}")
            simulating = run.metrics["seconds"]["simulate"]
            print(f"{system}, {sampler}: {run.seconds:.1f} s, {run.gigabytes:.2f} GB", end="; ")
            print(f"simulation {simulating:.1f} s")


def sweep():
    apart = sum(command("preset=smoke", f"seed={seed}").seconds for seed in range(20))
    together = command("-m", "preset=smoke", "seed=range(20)", "hydra/launcher=joblib").seconds
    print(f"20 smoke runs: {apart:.0f} s apart, {together:.0f} s under joblib")


SECTIONS = {
    section.__name__: section
    for section in (
        *(kubo, simulation, filters, learners, few_shot, sweep),
        *(recordings.recordings, recordings.peer, recordings.warm, recordings.intervals),
        *(units.networks, units.particles),
        *(sizes.learner_sizes, sizes.model_sizes, sizes.sampler_sizes),
        *(sizes.file_sizes, sizes.analysis_sizes, sizes.ten_million),
    )
}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or SECTIONS:
        print(f"# {name}")
        SECTIONS[name]()
