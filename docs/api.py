"""Write api.md from the signatures and the docstrings of the public calls."""

import inspect
from pathlib import Path

import sdeid
from sdeid.models.fitted import FittedSDE
from sdeid.result.result import Result
from sdeid.result.units import NetworkResult, ParticleResult

PAGE = Path(__file__).with_name("api.md")
OPENING = """# Python API

`make api` writes this page from the docstrings. [Outputs](outputs.md#python) says how states,
inputs and times are given. A system has the same calls as a fitted model, up to those
[of a fit](#of-a-fit).
"""
SECTIONS = [
    ("Functions", "sdeid", sdeid, "fit compare load save system SdeidError FitWarning"),
    (
        "The equation",
        "sde",
        Result,
        "drift covariance diffusion hamiltonians forces potential_energy simulate expressions "
        "latex plot regimes switching jumps volatility",
    ),
    (
        "Derived quantities",
        "sde",
        Result,
        "stable_states potential current barriers committor passage_time transition_rate "
        "entropy_production tipping_time tipping_chance draws",
    ),
    (
        "Of a fit",
        "sde",
        Result,
        "summary verdict finding uncertainty smooth forecast recorded per_track groups modules",
    ),
    ("Of a network", "sde", NetworkResult, "network"),
    ("Of interacting particles", "sde", ParticleResult, "pair_force pair_force_band outer_field"),
]


def arguments(call):
    if not inspect.isfunction(call):
        return ""
    signature = inspect.signature(call)
    bare = [p.replace(annotation=p.empty) for n, p in signature.parameters.items() if n != "self"]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def entry(prefix, owner, name):
    call = getattr(owner, name, None) or getattr(FittedSDE, name)
    if not (text := inspect.getdoc(call)):
        raise ValueError(f"{name} has no docstring.")
    return f"### {name}\n\n`{prefix}.{name}{arguments(call)}`\n\n{text}\n"


def page():
    parts = [OPENING]
    for title, prefix, owner, names in SECTIONS:
        parts += [f"## {title}\n", *(entry(prefix, owner, name) for name in names.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
