"""Kills, full disks and oversized input: results stay whole, and loops and sweeps resume."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import recorded

import sdeid
from sdeid.resources import _free_memory, parallel_sum
from sdeid.saving import write_whole

QUICK = ("preset=smoke", "plots=false")
LOOP = ("system=grazing", "learner=spinode", "sampler=rmas", *QUICK)
# The command, in a process that sends itself a signal just as a file is about to take its name.
SIGNALLED = """
import os, pathlib, sys
from sdeid.runner.cli import main
number, name, replace = int(sys.argv.pop(1)), sys.argv.pop(1), pathlib.Path.replace
def signalled(partial, path):
    if path.name == name:
        os.kill(os.getpid(), number)
    return replace(partial, path)
pathlib.Path.replace = signalled
main()
"""


def results(folder):
    """All that a run leaves, but for its times. A file that is not whole fails to be read."""
    metrics = json.loads((folder / "metrics.json").read_text())
    models = {path.name: sdeid.load(path).theta().tolist() for path in folder.rglob("*.safe*")}
    tables = {path.name: pd.read_csv(path) for path in folder.glob("*.csv")}
    return (
        {key: value for key, value in metrics.items() if key not in ("seconds", "overrides")},
        models,
        {name: t.drop(columns="seconds", errors="ignore").to_csv() for name, t in tables.items()},
        sorted(path.name for path in folder.iterdir()),
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def status(folder):
    return json.loads((folder / "metrics.json").read_text())["status"]


@pytest.fixture
def writes(monkeypatch):
    """The names of the files written. `fault(path)` may raise when half of one is on the disk."""

    class Writes(list):
        fault = None

    seen, write = Writes(), Path.write_bytes

    def write_bytes(path, content):
        seen.append(path.name.removesuffix(".partial"))
        write(path, content[: len(content) // 2])
        if seen.fault:
            seen.fault(path)
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    return seen


def interrupt_at(name):
    def fault(path):
        if path.match(name + ".partial"):
            raise KeyboardInterrupt

    return fault


@pytest.mark.parametrize(
    "options",
    [
        ["sampler=rad", "sampler.residual=truth", "sampler.withheld=0.3"],
        ["sampler=variance", "system=pendulum"],
        ["sampler=random", "optimizer=adam", "optimizer.epochs=2", "model=mlp"],
    ],
    ids=lambda options: options[0],
)
def test_an_interrupted_loop_resumes_to_the_same_results(sdeid_command, tmp_path, writes, options):
    expected = results(sdeid_command(*LOOP, *options).folder)
    writes.fault = interrupt_at("003.safetensors")
    cut = sdeid_command(*LOOP, *options)
    assert cut.code == 130
    advice = next(word for word in cut.text.split() if word.startswith("hydra.run.dir="))
    writes.fault = None
    writes.clear()
    resumed = sdeid_command(*LOOP, *options, advice)
    assert "resuming after round 2" in resumed.text
    assert "002.safetensors" not in writes
    assert results(resumed.folder) == expected


def test_only_the_latest_rounds_keep_a_large_posterior(sdeid_command, writes, monkeypatch):
    monkeypatch.setattr("sdeid.runner.rounds.LARGE_POSTERIOR", 0)
    command = (*LOOP, "sampler.budget=12", "sampler.batch=1")
    expected = results(sdeid_command(*command).folder)
    writes.fault = interrupt_at("004.safetensors")
    sdeid_command(*command, "hydra.run.dir=out")
    writes.fault = None
    folder = sdeid_command(*command, "hydra.run.dir=out").folder
    assert results(folder) == expected
    kept = [
        sdeid.load(file).model.posterior is not None for file in sorted(folder.glob("rounds/*"))
    ]
    assert kept == [False, False, False, True, True]


def test_a_ctrl_c_that_lands_in_a_finaliser_is_not_lost(sdeid_command, tmp_path, writes):
    def fault(path):
        if path.name.startswith("001"):
            weakref.finalize(set(), signal.default_int_handler, signal.SIGINT, None)
            for _ in range(500):
                time.sleep(0.01)

    writes.fault = fault
    assert sdeid_command(*LOOP, "hydra.run.dir=out").code == 130
    assert status(tmp_path / "out") == "interrupted"


def test_a_disk_that_fills_at_any_write_loses_nothing(sdeid_command, tmp_path, writes):
    command = (*LOOP, "sampler.budget=10")
    expected, count = results(sdeid_command(*command).folder), len(writes)
    assert "checkpoint.json" in writes
    for room in range(count):

        def full(path, room=room):
            if len(writes) > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        writes.clear()
        writes.fault, folder = full, tmp_path / str(room)
        failed = sdeid_command(*command, f"hydra.run.dir={folder}")
        assert f"Cannot write {folder}" in failed.code
        assert not list(folder.rglob("*.partial"))
        assert room < 2 or results(folder)[0]["status"] == "running"
        writes.fault = None
        assert results(sdeid_command(*command, f"hydra.run.dir={folder}").folder) == expected


def test_a_live_run_is_left_alone_and_a_killed_one_resumes(sdeid_command, tmp_path):
    command, folder = (*LOOP, "hydra.run.dir=out"), tmp_path / "out"
    stop = [str(int(signal.SIGSTOP)), "003.safetensors"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # as in this process, for the same digits
    process = subprocess.Popen([sys.executable, "-c", SIGNALLED, *stop, *command], env=environment)
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        before = contents(folder)
        assert "still going on" in sdeid_command(*command).code
        assert contents(folder) == before
    finally:
        process.kill()
        process.wait()
    assert status(folder) == "running"
    assert "resuming after round 2" in sdeid_command(*command).text
    assert results(folder) == results(sdeid_command(*LOOP).folder)


def test_only_the_same_unfinished_run_takes_a_folder_up(sdeid_command, tmp_path, writes):
    def refusal(*options):
        before = contents(tmp_path)
        message = sdeid_command(*LOOP, "hydra.run.dir=out", *options).code
        assert contents(tmp_path) == before
        return message

    writes.fault = interrupt_at("002.safetensors")
    sdeid_command(*LOOP, "hydra.run.dir=out")
    writes.fault = None
    assert "a different seed" in refusal("seed=1")
    assert "a different system.parameters.q" in refusal("system.parameters.q=2")
    (tmp_path / "out/checkpoint.json").write_text("{")
    assert "Delete checkpoint.json" in sdeid_command(*LOOP, "hydra.run.dir=out").code
    (tmp_path / "out/checkpoint.json").unlink()
    assert sdeid_command(*LOOP, "hydra.run.dir=out").code == 0
    assert "holds a finished run" in refusal()
    for number, name in enumerate(["config.yaml", "run.log", "checkpoint.json"]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / name).write_text("seed: mine")
        assert "not empty" in refusal(f"hydra.run.dir={number}")


def test_a_cut_sweep_lists_every_job_and_resumes_its_loop(sdeid_command, tmp_path, writes):
    command = ("-m", "seed=0,1,2", *LOOP, "hydra.sweep.dir=out")
    writes.fault = interrupt_at("*seed-1*/rounds/002.safetensors")
    cut = sdeid_command(*command)
    table = pd.read_csv(tmp_path / "out/summary.csv")
    assert cut.code == 130
    assert "1 job(s) never started" in cut.text
    assert list(table.status) == ["finished", "interrupted", "not started"]
    first, second = (tmp_path / "out" / name for name in table.folder[:2])
    before, writes.fault = contents(first), None
    assert sdeid_command(*command).code == 0
    assert contents(first) == before
    assert "resuming after round 1" in (second / "run.log").read_text()
    assert results(second) == results(sdeid_command(*LOOP, "seed=1").folder)


def test_a_sweep_leaves_a_live_job_alone(sdeid_command, tmp_path):
    command = ("-m", *QUICK, "hydra.sweep.dir=out")
    job = next(sdeid_command(*command).folder.glob("*/metrics.json"))
    job.write_text('{"status": "running"}')
    with filelock.FileLock(job.parent / "run.lock"):
        before, again = contents(job.parent), sdeid_command(*command)
    assert again.code
    assert "still going on" in again.text
    assert contents(job.parent) == before


CAPPED = """
import json, resource, sys
import psutil
import sdeid.runner.job
from sdeid.runner.cli import main

def outcome(arguments):
    sys.argv = ["sdeid", "preset=smoke", "plots=false", *arguments]
    try:
        main()
    except SystemExit as stop:
        return stop.code

def cap(kind, size):
    resource.setrlimit(kind, (size, resource.getrlimit(kind)[1]))

cap(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 400_000_000)
outcomes = [outcome(arguments) for arguments in json.load(sys.stdin)]
cap(resource.RLIMIT_FSIZE, 4000)
print(json.dumps([*outcomes, outcome(["mode=simulate", "hydra.run.dir=small"])]))
"""
OVERSIZED = [
    ("sampler.budget=10000000000", "GB of memory"),
    ("design.paths=1000000000000", "GB of memory"),
    ("learner=spinode design.paths=1000000000000", "GB of memory"),
    ("sampler.budget=20000 design.paths=400", "memory"),  # fits the machine, but not the cap
    ("learner=spinode learner.steps=1000000000", "from 1 to 10000"),
    ("simulation.step=1e-12", "over 10,000,000 steps"),
    ("mode=simulate sampler.budget=300000", "20,000,000 rows"),
    ("model=mlp model.width=1000000000", "from 1 to 1024"),
    ("model=mlp model.depth=1000000000", "from 1 to 8"),
    ("system=grazing model=mlp model.width=1024 model.depth=2", "Second-order steps"),
    ("system.hamiltonian='9**9**9'", "exponent is above 1000"),
    (f"system.hamiltonian='{'p+' * 3000}q'", "longer than 4000"),
    (f"system.hamiltonian='{'sin(' * 50}p{')' * 50}'", "nested more than 20"),
    (f"system.hamiltonian='{'(' * 1500}p{')' * 1500}'", "brackets"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_limits_hold_under_caps_on_memory_and_file_size(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps([arguments.split() for arguments, _ in OVERSIZED]),
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # each thread would take address space
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    *refusals, too_large = json.loads(done.stdout.splitlines()[-1])
    for (arguments, expected), message in zip(OVERSIZED, refusals, strict=True):
        assert expected in str(message), arguments
        assert len(message) < 300
    assert "trajectories.csv: File too large" in too_large
    assert status(tmp_path / "small") == "failed"
    assert not list(tmp_path.glob("small/trajectories*"))


def test_the_likelihood_refuses_more_steps_than_memory_holds(monkeypatch):
    _, table, _ = recorded("ou", tracks=20, points=5000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2e7))
    with pytest.raises(sdeid.SdeidError, match=r"GB of memory.*learner=transition"):
        sdeid.fit(table, learner="likelihood")


@pytest.mark.parametrize(
    ("listing", "folder", "limit", "used", "cache"),
    [
        ("0::/job/step", "job", "max", "current", "inactive_file"),
        ("4:memory:/hidden", "memory", "limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, listing, folder, limit, used, cache):
    files = {
        "proc/self/cgroup": f"3:cpu:/\n{listing}\n",
        "sys/fs/cgroup/job/step/memory.max": "max",
    }
    for name, content in {
        limit: "9000\n",
        used: "5000\n",
        "stat": f"anon 7\n{cache} 300\n",
    }.items():
        files[f"sys/fs/cgroup/{folder}/memory.{name}"] = content
    assert _free_memory(tmp_path) > 1e6
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert _free_memory(tmp_path) == 4300


def test_advice_on_memory_fits_a_file(sdeid_command, monkeypatch):
    monkeypatch.setattr("sdeid.runner.job.prepare", lambda *_: torch.empty(10**15))
    assert sdeid_command("data=a.csv").code.endswith("data= fewer rows, or use a smaller model.")
    assert "sampler.budget" in sdeid_command().code


def test_a_file_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    path, flushed = tmp_path / "a.json", []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file), path.exists())))
    write_whole(path, "whole")
    ((about, is_named),) = flushed
    assert (about.st_ino, about.st_size, is_named) == (path.stat().st_ino, 5, False)


FATAL = """
import os, signal
from dataclasses import dataclass
from sdeid.sampling.uniform import Uniform

@dataclass(frozen=True)
class Fatal(Uniform):
    def __post_init__(self):
        if self.budget == 13:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_worker_fails_only_its_job(tmp_path):
    (tmp_path / "fatal.py").write_text(FATAL)
    jobs = "sampler._target_=fatal.Fatal", "sampler.budget=13,20", "hydra.sweep.dir=out"
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    command = [sys.executable, "-m", "sdeid", "-m", *QUICK, *jobs, *launcher]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=200)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    table = pd.read_csv(tmp_path / "out/summary.csv")
    assert list(table.status) == ["failed", "finished"]
    assert "killed" in table.error[0]


def test_sums_over_chunks_hold_only_a_few_results_at_once():
    alive, counts = weakref.WeakValueDictionary(), []

    def work(k):
        time.sleep(0.002)
        alive[k] = result = torch.tensor(k)
        counts.append(len(alive))
        return result, 1

    assert parallel_sum(work, range(200), torch.device("cpu")) == (199 * 100, 200)
    assert np.median(counts) < 20
