"""Measuring commands and functions."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    metrics: dict


def command(*arguments, repeats=1):
    """The whole process of `python -m sdeid ...`: the median time, and the peak memory."""
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "sdeid", *arguments],
                cwd=folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - began)
            if status:
                raise RuntimeError(f"sdeid {' '.join(arguments)} failed")
            files = list(Path(folder).rglob("metrics.json"))
            metrics = json.loads(files[0].read_text()) if files else {}
    return Measured(statistics.median(times), usage.ru_maxrss / 1e6, metrics)


def fastest(function, repeats=3):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)
