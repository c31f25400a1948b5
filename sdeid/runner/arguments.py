"""Make the command line, as people type it, fit Hydra's grammar; and reword Hydra's errors."""

import re
from pathlib import Path

from sdeid.errors import SdeidError, unknown
from sdeid.runner.folders import CONF

PATH_KEYS = ("run", "hydra.run.dir", "hydra.sweep.dir")
_OVERRIDE = re.compile(r"[+~]*[\w./@]+=.*", re.DOTALL)


def prepare(arguments: list[str]) -> list[str]:
    """Put the flags first, and quote paths, which may hold any character."""
    folder = config_folder(arguments)
    if folder and not folder.is_dir():
        raise SdeidError(f"There is no folder {folder}. Give --config-dir the one with system/.")
    for file in folder.rglob("*.yaml") if folder and folder.resolve() != CONF else ():
        if folder and (CONF / file.relative_to(folder)).exists():
            raise SdeidError(f"{file} has the name of a built-in one, which would win. Rename it.")
    sweep = "-m" in arguments or "--multirun" in arguments
    flags, overrides = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if _OVERRIDE.fullmatch(argument) and previous not in ("--config-dir", "-cd"):
            overrides.append(_quoted(argument, sweep))
        else:
            flags.append(argument)
    return overrides + flags if not sweep else flags + overrides


def config_folder(arguments: list[str]) -> Path | None:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous in ("--config-dir", "-cd") or argument.startswith("--config-dir="):
            return Path(argument.removeprefix("--config-dir="))
    return None


def _quoted(override: str, sweep: bool) -> str:
    key, _, value = override.partition("=")
    if key not in PATH_KEYS or value[:1] in ("'", '"') or value in ("", "null") or "${" in value:
        return override
    several = sweep and key == "run" and not Path(value).expanduser().exists()
    paths = [str(Path(path).expanduser()) for path in (value.split(",") if several else [value])]
    return key + "=" + ",".join("'" + path.replace("'", r"\'") + "'" for path in paths)


def reword(error: Exception, arguments: list[str]) -> str:
    """Hydra's own messages list search paths, and advise adding a misspelt key with a plus."""
    text = str(error)
    if missing := re.search(r"Could not find '(hydra/\w+|\w+)/([^']*)'", text):
        options = getattr(error, "options", None) or []
        hint = " A file of your own needs --config-dir." if missing[1] == "system" else ""
        return str(unknown(missing[1], missing[2], options)) + hint
    if key := re.search(r"Could not override '([^']*)'", text):
        return str(unknown("key", key[1], _siblings(key[1], arguments)))
    if "Ambiguous value for argument" in text:
        return f"{text.splitlines()[0]}. Add -m to sweep over it, or write a list as [a,b]."
    if type(error).__name__ == "OverrideParseException":
        return (
            f"Cannot read '{getattr(error, 'override', '')}'. Write key=value, and quote a value "
            "with brackets or spaces twice: \"key='value'\"."
        )
    return " ".join(text.split("\n\n")[0].split()) + ". Check the command and your YAML files."


def _siblings(key: str, arguments: list[str]) -> list[str]:
    """The keys that exist beside a misspelt one, under the options chosen."""
    from hydra import compose, initialize_config_dir
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import DictConfig

    choices = [a.split(",")[0] for a in arguments if "=" in a and (CONF / a.split("=")[0]).is_dir()]
    if folder := config_folder(arguments):
        choices.append(f"hydra.searchpath=['file://{folder.resolve()}']")
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            node = compose("config", choices)
    except Exception:  # a second mistake on the line must not hide the first
        return []
    prefix = ""
    for name in key.split("."):
        if not isinstance(node.get(name), DictConfig):
            break
        node, prefix = node[name], f"{prefix}{name}."
    return [f"{prefix}{name!s}" for name in node if name not in ("_target_", "paper", "smoke")]
