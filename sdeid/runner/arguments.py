"""Make the command line, as people type it, fit Hydra's grammar; and reword Hydra's errors."""

import re
from pathlib import Path

from sdeid.errors import SdeidError, unknown
from sdeid.runner.escapes import escaped
from sdeid.runner.folders import CONF

FORMULA_KEYS = ("drift", "diffusion", "potential", "hamiltonian", "noise_hamiltonians", "forces")
# Keys that no file of conf/ can list ahead: a module's arguments, and a saved run's simulator.
OPEN_KEY = re.compile(rf"model\.({'|'.join(FORMULA_KEYS)})\..+|system\.simulator")
TEXT_KEY = re.compile(rf"columns\.\w+|angles|model\.(sparse\.)?(terms|{'|'.join(FORMULA_KEYS)})")
PATH_KEYS = ("run", "data", "starts", "hydra.run.dir", "hydra.sweep.dir")
_CHOICE = re.compile(r"choice\((.*)\)", re.DOTALL)
_OTHER_SWEEP = re.compile(r"(range|interval|tag|glob|sort|shuffle)\(.*\)", re.DOTALL)
_OVERRIDE = re.compile(r"[+~]*[\w./@]+=.*", re.DOTALL)


def prepare(arguments: list[str]) -> list[str]:
    """Put the flags first, add what the keys imply, and quote paths, names and formulas."""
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
    if re.search(r"(--cfg|-c)[ =]job", " ".join(flags)):
        flags.append("--resolve")  # to print the values in force, not ${default:}
    overrides += _implied(dict(override.partition("=")[::2] for override in overrides))
    overrides = [f"++{o}" if OPEN_KEY.fullmatch(o.partition("=")[0]) else o for o in overrides]
    overrides = [entry if entry.startswith("hydra") else escaped(entry) for entry in overrides]
    return overrides + flags if not sweep else flags + overrides


def config_folder(arguments: list[str]) -> Path | None:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous in ("--config-dir", "-cd") or argument.startswith("--config-dir="):
            return Path(argument.removeprefix("--config-dir="))
    return None


def _implied(typed: dict[str, str]) -> list[str]:
    """Defaults that depend on other keys, which Hydra's defaults list cannot express."""
    implied = {}
    parts = tuple(f"model.{key}" for key in FORMULA_KEYS)
    if any(k.lstrip("+").startswith(parts) and "_target_" in k + v for k, v in typed.items()):
        implied["model"] = "torch"
    elif any(part in typed for part in parts):
        implied["model"] = "formula"
    elif any(f"model.{key}" in typed for key in ("terms", "degree", "noise_degree", "harmonics")):
        implied["model"] = "sparse"
    if typed.get("data", "null") != "null" or (implied | typed).get("model") in (
        "sparse",
        "formula",
    ):
        implied["learner"] = "transition"
    if typed.get("layout") == "snapshots":
        implied["learner"] = "spinode"
    if typed.get("mode") == "suggest":
        implied["sampler"] = "variance"
    return [f"{key}={value}" for key, value in implied.items() if key not in typed]


def _quoted(override: str, sweep: bool) -> str:
    key, _, value = override.partition("=")
    if value in ("", "null") or "${" in value or "_target_" in value or value[0] in "'\"":
        return override
    if key in ("sep", "decimal") and (len(value) == 1 or value == r"\t"):
        return f"{key}='{value}'"
    if key in ("source", "target") and "'" not in value and not (sweep and "," in value):
        return f"{key}='{value}'"
    if not TEXT_KEY.fullmatch(key) and key not in PATH_KEYS:
        return override
    if sweep and _OTHER_SWEEP.fullmatch(value):
        return override
    if sweep and (choice := _CHOICE.fullmatch(value)):  # which is the same as a bare list
        return _quoted(f"{key}={re.sub(', +', ',', choice[1].strip())}", sweep)
    if key not in PATH_KEYS:
        is_quoted = "'" in value or '"' in value
        return override if is_quoted else f"{key}={_with_quoted_leaves(value, sweep)}"
    if key == "run" and not sweep and "," in value and not Path(value).expanduser().exists():
        runs = (_quoted(f"run={run.strip()}", sweep) for run in value.strip("[]").split(","))
        return f"run=[{','.join(run.removeprefix('run=') for run in runs)}]"
    several = sweep and key in ("run", "data", "starts") and not Path(value).expanduser().exists()
    paths = [str(Path(path).expanduser()) for path in (value.split(",") if several else [value])]
    return key + "=" + ",".join("'" + path.replace("'", r"\'") + "'" for path in paths)


def _with_quoted_leaves(value: str, sweep: bool) -> str:
    """Quote each name or formula in a list or a mapping. Commas within round brackets stay."""
    if value[0] not in "[{" and not sweep and "," not in re.sub(r"\(.*\)", "", value):
        return value if value.isdecimal() else f"'{value}'"
    pieces, depth = [""], 0
    for character in value:
        depth += (character == "(") - (character == ")")
        if character in "[]{},:" and not depth:
            pieces += [character, ""]
        else:
            pieces[-1] += character
    for k in range(0, len(pieces), 2):
        leaf = pieces[k].strip()
        pieces[k] = (
            leaf if not leaf or leaf.isdecimal() or pieces[k + 1 : k + 2] == [":"] else f"'{leaf}'"
        )
    text = "".join(pieces)
    return text if sweep or value[0] in "[{" else f"[{text}]"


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
