"""Open a system's file outside a run, for the Python API, leaving Hydra's global state alone."""

from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from sdeid.errors import SdeidError, unknown
from sdeid.result.shown import TrueSystem
from sdeid.runner.conf import CONF
from sdeid.runner.schema import SystemFile
from sdeid.sde.base import SDE
from sdeid.sde.black_box import BlackBox
from sdeid.validation import typed


def open_system(source: str | PathLike[str]) -> SDE:
    definition = typed(SystemFile, _read(source), "system")
    return TrueSystem(definition) if definition.simulator is None else BlackBox(definition)


def _read(source: str | PathLike[str], beside: Path = Path()) -> dict[str, Any]:
    """The file's keys, laid over those of the systems in its `defaults` list."""
    built_in = CONF / "system"
    choices = (built_in / f"{source}.yaml", beside / f"{source}.yaml", Path(source))
    path = next((path for path in choices if path.is_file()), None)
    if path is None:
        raise unknown("system or file", source, (file.stem for file in built_in.glob("*.yaml")))
    try:
        own: Any = dict(OmegaConf.to_container(OmegaConf.load(path)))  # type: ignore[arg-type]
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise SdeidError(
            f"Cannot read {path}: {' '.join(str(error).split())}. Correct it."
        ) from None
    bases = []
    for name, _, key in (entry.partition("@") for entry in own.pop("defaults", [])):
        if name != "_self_":
            base = _read(name, path.parent)
            bases.append({key: base} if key else base)
    return OmegaConf.to_container(OmegaConf.merge(*bases, own))  # type: ignore[return-value]
