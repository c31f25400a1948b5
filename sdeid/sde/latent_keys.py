"""The keys of a system's file that give it jumps, regimes or a volatility: read, and written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from sdeid.errors import SdeidError, require_positive, unknown
from sdeid.sde import formulas
from sdeid.sde.chains import Chain, Changes, Populations, Switching, Volatility
from sdeid.sde.definition import Definition, Names, by_state
from sdeid.sde.latent import Jumps, Latent

MOST_REGIMES = 16
CHAIN_KEYS = ("switching", "shares", "changes", "volatility")
LATENT_KEYS = ("jumps", "regimes", *CHAIN_KEYS)
FORMULA_KEYS = (
    *("drift", "potential", "diffusion", "covariance"),
    *("hamiltonian", "noise_hamiltonians", "forces"),
)


def regime_definitions(definition: Definition) -> list[Definition]:
    """Each entry of `regimes`, laid over the rest of the file."""
    if not 2 <= len(definition.regimes) <= MOST_REGIMES:
        raise SdeidError(f"List from 2 to {MOST_REGIMES} entries in system.regimes.")
    alone, found = replace(definition, regimes=[], switching=None, shares=None, changes=None), []
    for k, entry in enumerate(definition.regimes):
        own = dict(_mapping(entry, f"system.regimes[{k}]", ("parameters", *FORMULA_KEYS)))
        where = f"system.regimes[{k}].parameters"
        values = _mapping(own.pop("parameters", {}), where, tuple(definition.parameters))
        found.append(replace(alone, **own, parameters=definition.parameters | dict(values)))
    return found


def read_latent(definition: Definition, constants: Names) -> Latent:
    chains = {k: getattr(definition, k) for k in CHAIN_KEYS}
    given = [key for key, value in chains.items() if value is not None]
    if len(given) > 1 or bool(definition.regimes) != (given not in ([], ["volatility"])):
        raise SdeidError(
            "Give system.regimes with one of switching, shares and changes; or else, and with none "
            "of those, system.volatility."
        )
    chain = (
        _chain(given[0], chains[given[0]], len(definition.regimes), constants) if given else None
    )
    return Latent(chain, None if definition.jumps is None else _jumps(definition, constants))


def written(latent: Latent, states: tuple[str, ...]) -> dict[str, Any]:
    """The inverse of `read_latent`."""
    keys: dict[str, Any] = {}
    match latent.chain:
        case Switching() as chain:
            keys["switching"] = chain.generator().fill_diagonal_(0).tolist()
        case Populations() as chain:
            keys["shares"] = chain.shares().tolist()
        case Changes(times):
            keys["changes"] = list(times)
        case Volatility(rate, deviation):
            keys["volatility"] = {"rate": rate, "sd": deviation}
    if jumps := latent.jumps:
        names = [states[j] for j in jumps.states]
        keys["jumps"] = {
            "rate": jumps.rate,
            "mean": dict(zip(names, jumps.means, strict=True)),
            "sd": {name: v**0.5 for name, v in zip(names, jumps.variances, strict=True)},
        }
    return keys


def _chain(key: str, entry: Any, count: int, constants: Names) -> Chain:
    where = f"system.{key}"

    def numbers(values: Any, length: int) -> list[float]:
        if not isinstance(values, list) or len(values) != length:
            raise SdeidError(f"{where} needs a list of {length} here, for {count} regimes.")
        return [float(formulas.parse(value, constants, where)) for value in values]

    if key == "volatility":
        entry = _mapping(entry, where, ("rate", "sd"))
        return Volatility(*(_positive(entry, name, where, constants) for name in ("rate", "sd")))
    if key == "changes":
        times = numbers(entry, count - 1)
        if times != sorted(set(times)):
            raise SdeidError(f"List the times in {where} in increasing order.")
        return Changes(tuple(times))
    if key == "shares":
        for share in (shares := numbers(entry, count)):
            require_positive(f"Each of {where}", share)
        return Populations.of(torch.tensor(shares, dtype=torch.float64))
    rows = entry if isinstance(entry, list) and len(entry) == count else [None]
    rates = torch.tensor([numbers(row, count) for row in rows], dtype=torch.float64)
    reachable = (rates.fill_diagonal_(1) > 0).double().matrix_power(count) > 0
    if (rates < 0).any() or not reachable.all():
        raise SdeidError(
            f"The rates in {where} must not be negative, and must lead from each regime to every "
            "other. For regimes that are never left, give shares or changes."
        )
    return Switching.of(rates)


def _jumps(definition: Definition, constants: Names) -> Jumps:
    entry, states = (
        _mapping(definition.jumps, "system.jumps", ("rate", "mean", "sd")),
        definition.states,
    )
    means, deviations = (
        {
            name: float(formulas.parse(value, constants, f"system.jumps.{key}"))
            for name, value in by_state(entry.get(key), states, f"system.jumps.{key}").items()
        }
        for key in ("mean", "sd")
    )
    if not (names := [name for name in states if means.get(name) or deviations.get(name)]):
        raise SdeidError("Give system.jumps a mean or an sd, such as sd: {x: 0.5}.")
    return Jumps(
        _positive(entry, "rate", "system.jumps", constants),
        tuple(map(states.index, names)),
        tuple(means.get(name, 0.0) for name in names),
        tuple(deviations.get(name, 0.0) ** 2 for name in names),
    )


def _positive(entry: Mapping[str, Any], key: str, where: str, constants: Names) -> float:
    if key not in entry:
        raise SdeidError(f"{where} has no {key}. Add it.")
    value = float(formulas.parse(entry[key], constants, f"{where}.{key}"))
    require_positive(f"{where}.{key}", value)
    return value


def _mapping(entry: Any, where: str, keys: tuple[str, ...]) -> Mapping[str, Any]:
    if not isinstance(entry, Mapping):
        raise SdeidError(f"Give {where} as a mapping, with keys among {', '.join(keys)}.")
    for key in entry:
        if key not in keys:
            raise unknown(f"key in {where}", key, keys)
    return entry
