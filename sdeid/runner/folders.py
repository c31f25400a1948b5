"""Where the configuration lives, and how the folders of runs and sweeps are named."""

import hashlib
import re
import secrets
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; in a checkout it lies beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def register_resolvers() -> None:
    # Cached, so that every mention of a run's folder gives the same one.
    OmegaConf.register_new_resolver("sdeid.suffix", _suffix, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("sdeid.job_name", _job_name, replace=True)


def _suffix() -> str:
    return secrets.token_hex(3)


def _job_name(_root_: DictConfig) -> str:
    """A job's overrides and a hash of its whole configuration. The same job finds its folder
    again when a sweep is resumed or extended, and a different one never does."""
    job = OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"])
    digest = hashlib.sha256(OmegaConf.to_yaml(job, sort_keys=True).encode()).hexdigest()[:8]
    words = re.sub(r"[^A-Za-z0-9_.]+", "-", " ".join(sorted(_root_.hydra.overrides.task)))
    return f"{words.strip('-.')[:80]}-{digest}".lstrip("-")


class NoteSweepFolder(Callback):
    """Hydra skips its closing callback when a sweep is cut short, so note the folder up front."""

    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*")) and not (folder / "multirun.yaml").exists():
            # Hydra would only warn about an ordinary exception here, and carry on.
            raise SystemExit(f"Error: {folder} is in use, and not by a sweep. Name a new folder.")
        NoteSweepFolder.folder = folder
