"""Cores and memory: running chunks of work side by side, and refusing what cannot fit."""

import contextlib
import functools
import operator
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from sdeid.errors import SdeidError

Item = TypeVar("Item")
Result = TypeVar("Result")

CACHED_VALUES = 400_000
GPU_CHUNK_FACTOR = 128
TRIFLE = 2e7  # bytes: less than this is not worth the millisecond that the check takes


def chunks(count: int, size: int, device: torch.device) -> list[slice]:
    """Cut `range(count)` into even slices of at most `size`, a number chosen to fit a CPU cache.

    The cuts do not depend on the number of cores, so neither do seeded results.
    """
    size = max(1, size if device.type == "cpu" else size * GPU_CHUNK_FACTOR)
    pieces = max(1, -(-count // size))
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    return list(_results(work, items, device))


def parallel_sum(
    work: Callable[[Item], tuple[Any, ...]], items: Sequence[Item], device: torch.device
) -> tuple[Any, ...]:
    """Add up each entry of the results as they come, so that only a few are held at once."""
    with contextlib.closing(_results(work, items, device)) as results:
        return functools.reduce(lambda a, b: tuple(map(operator.add, a, b)), results)


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then it
    returns every chunk's temporaries to the system, and page faults take a tenth of the time."""
    torch.empty(30 << 20, dtype=torch.uint8)


def _results(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> Generator[Result, None, None]:
    """Apply `work` to each item, one item a core, and yield in the items' order.

    Torch releases the interpreter lock in its kernels, and a chunk that stays in one core's cache
    beats the same chunk split among cores at every operation.
    """
    _keep_freed_memory()
    cores = torch.get_num_threads()
    if device.type != "cpu" or cores == 1 or len(items) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
    try:
        torch.set_num_threads(1)  # the workers have the cores
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _free_memory(root: Path = Path("/")) -> int:
    """The machine's, or less under the limit of a container or a batch job: a Linux cgroup."""
    free, listing = psutil.virtual_memory().available, root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in ("", "memory"):  # those of versions 2 and 1
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controller else ("max", "current")
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # the level is hidden, or has no limit
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = counts.get("total_inactive_file", counts.get("inactive_file", 0))
                free = min(free, limit - used + int(cache))
    return free


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse a job of `size` bytes before the system has to kill it."""
    if size < TRIFLE:
        return
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else _free_memory()
    if size > free:
        raise SdeidError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            f"{remedy}"
        )
