"""How the folders of runs and sweeps are named."""

import hashlib
import itertools
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from sdeid.runner.conf import CONF as CONF
from sdeid.runner.escapes import restored
from sdeid.runner.fingerprints import fingerprints

ISOLATED = "SDEID_ISOLATED"  # set in the environment to give each job of a sweep its own process


def register_resolvers() -> None:
    # Cached, so that every mention of a run's folder gives the same one.
    OmegaConf.register_new_resolver("sdeid.suffix", _suffix, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("sdeid.job_name", _job_name, replace=True)


def _suffix() -> str:
    return secrets.token_hex(3)


def _job_name(_root_: DictConfig) -> str:
    """A job's overrides, and a hash of its whole configuration and of the files that it reads.

    The same job finds its folder again when a sweep is resumed, and a different one never does.
    """
    job = OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"])
    content = OmegaConf.to_yaml(job, sort_keys=True) + "".join(fingerprints(_root_).values())
    digest = hashlib.sha256(content.encode()).hexdigest()[:8]
    words = re.sub(r"[^A-Za-z0-9_.]+", "-", " ".join(sorted(_root_.hydra.overrides.task)))
    return f"{words.strip('-.')[:80]}-{digest}".lstrip("-")


def override_labels(overrides: Iterable[str]) -> dict[str, str]:
    pairs = (restored(override).lstrip("+").partition("=") for override in overrides)
    return {key: value.strip("'") for key, _, value in pairs}


def _planned_jobs(config: DictConfig) -> list[dict[str, Any]]:
    """The labels of a grid's jobs. Other sweepers choose theirs as they go."""
    hydra = config.hydra
    if not hydra.sweeper._target_.endswith(".BasicSweeper"):
        return []
    lines = [f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    try:
        grid = {
            override.get_key_element(): list(override.sweep_string_iterator())
            if override.is_sweep_override()
            else [override.get_value_element_as_str()]
            for override in parser.parse_overrides([*lines, *hydra.overrides.task])
        }
    except (HydraException, ValueError):  # the sweeper is about to report it
        return []
    jobs = itertools.product(*([f"{key}={value}" for value in grid[key]] for key in grid))
    usual = {key: hydra.runtime.choices.get(key) for key in ("system", "learner")}
    usual["seed"] = OmegaConf.select(config, "seed", throw_on_resolution_failure=False)
    return [
        {key: labels.get(key, value) for key, value in usual.items()} | {"overrides": labels}
        for labels in map(override_labels, jobs)
    ]


class NoteFolders(Callback):
    """Hydra skips its closing callback when a sweep is cut short, so note the folder up front."""

    sweep: ClassVar[Path | None] = None
    planned: ClassVar[list[dict[str, Any]]] = []  # the jobs, until the sweep reaches its end
    created: ClassVar[Path | None] = None  # a run's or a sweep's folder, unless the user made it
    named: ClassVar[str] = ""  # the sweep's own `model` and overrides, as text

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.run.dir)
        NoteFolders.created = None if folder.exists() else folder

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*")) and not (folder / "multirun.yaml").exists():
            # Hydra would only warn about an ordinary exception here, and carry on.
            raise SystemExit(f"Error: {folder} is in use, and not by a sweep. Name a new folder.")
        NoteFolders.created = None if folder.exists() else folder
        NoteFolders.named = f"{config.get('model')} {config.hydra.overrides.task}"
        NoteFolders.sweep, NoteFolders.planned = folder, _planned_jobs(config)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        NoteFolders.planned = []
