"""The contents of the files that a job reads, so that no sweep keeps a result of older ones."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from sdeid.errors import SdeidError
from sdeid.runner.claim import read_config


def fingerprints(config: Any) -> dict[str, str]:
    """The hash of each file or glob that a configuration names, by its absolute path."""
    patterns = [config.get("data"), config.get("starts")]
    if config.get("run"):
        run = Path(str(config["run"]))
        patterns.append(run / "model.safetensors" if run.is_dir() else run)
        if config.get("mode") == "evaluate" and not config.get("data"):
            patterns.append(read_config(run if run.is_dir() else run.parent).get("data"))
    paths = [str(Path(str(pattern)).expanduser().absolute()) for pattern in patterns if pattern]
    return {path: fingerprint(path) for path in paths}


def fingerprint(pattern: str) -> str:
    """Empty if the files cannot be read, which the job that needs them will report."""
    from sdeid.data.reading.sources import matching_files  # late: --help needs no pandas

    try:
        files = [(path, path.stat()) for path in matching_files(pattern)]
        digests = [
            _digest(path, about.st_size, about.st_ctime_ns, about.st_mtime_ns)
            for path, about in files
        ]
    except (SdeidError, OSError):
        return ""
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@functools.cache
def _digest(path: Path, *version: int) -> bytes:
    """`version` keeps the cache from answering for a file that has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
