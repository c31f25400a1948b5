"""Who may write in a run's folder: one process at a time, and only the run that began it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from sdeid.errors import SdeidError
from sdeid.saving import PARTIAL, write_whole

CONFIG_FILE = "config.yaml"
LOCK_FILE = "run.lock"
LOG_FILE = "run.log"
ELSEWHERE = "Give hydra.run.dir a new folder, or leave it out."


class FolderTaken(SdeidError):
    """The folder is another run's, so nothing may be written there, not even a failure."""


@contextlib.contextmanager
def claimed(folder: Path, configuration: str, in_sweep: bool) -> Iterator[None]:
    """Hold a folder that is empty, or that the same configuration began."""
    _require_own(folder, configuration, in_sweep)  # before the lock is created
    # The system lifts the lock when its process dies, so a killed run does not block its folder.
    lock = filelock.FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FolderTaken(
            f"A run is still going on in {folder}. Wait for it, or stop it."
        ) from None
    except (OSError, NotImplementedError):
        pass  # some clusters' disks have no locks, and must still be usable
    try:
        _require_own(folder, configuration, in_sweep)  # another run may have come and gone
        if not (folder / CONFIG_FILE).exists():
            write_whole(folder / CONFIG_FILE, configuration)
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows lets only the release delete it
            (folder / LOCK_FILE).unlink()
        lock.release()


def _require_own(folder: Path, configuration: str, in_sweep: bool) -> None:
    if (folder / CONFIG_FILE).exists():
        saved, wanted = read_config(folder), yaml.safe_load(configuration)
        if saved.keys() == wanted.keys():
            if key := next(_differences(saved, wanted), None):
                raise FolderTaken(
                    f"{folder} holds a run with a different {key}. Repeat its command to resume "
                    "it, or give hydra.run.dir a new folder."
                )
            return
    elif in_sweep or all(map(_is_leftover, folder.iterdir())):
        return  # a sweep's job that was refused has left only its metrics.json
    raise FolderTaken(f"{folder} is not empty. {ELSEWHERE}")


def _is_leftover(path: Path) -> bool:
    """Of a run that was killed before it had written its configuration."""
    return path.name in (CONFIG_FILE + PARTIAL, LOCK_FILE)


def read_config(folder: Path) -> dict[str, Any]:
    """Empty if it cannot be read."""
    try:
        return dict(yaml.safe_load((folder / CONFIG_FILE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    for key in wanted | saved:
        old, new = saved.get(key), wanted.get(key)
        # Only among a system's inputs does the order of the keys matter.
        if isinstance(old, dict) and isinstance(new, dict) and key != "inputs":
            yield from (f"{key}.{inner}" for inner in _differences(old, new))
        elif repr(old) != repr(new):  # NaN equals itself here
            yield key
