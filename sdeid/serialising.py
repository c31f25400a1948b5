"""Dataclasses as a JSON description and named arrays. Only the listed kinds can be rebuilt."""

import dataclasses
from typing import Any

import torch
from torch import Tensor


def describe(value: Any, name: str, arrays: dict[str, Tensor], kinds: dict[str, type]) -> Any:
    """The description. The arrays that it names are added to `arrays`."""
    if isinstance(value, Tensor):
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        arrays[name] = value.detach().to("cpu", dtype, copy=True).contiguous()
        return {"array": name}
    if isinstance(value, tuple):
        return [describe(item, f"{name}.{i}", arrays, kinds) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {"mapping": value}
    if dataclasses.is_dataclass(value):
        kind = next(kind for kind, known in kinds.items() if type(value) is known)
        keys = [
            f.name for f in dataclasses.fields(value) if f.init and f.metadata.get("saved", True)
        ]
        parts = {key: describe(getattr(value, key), f"{name}.{key}", arrays, kinds) for key in keys}
        return {"kind": kind, "fields": parts}
    return value


def rebuild(description: Any, arrays: dict[str, Tensor], kinds: dict[str, type]) -> Any:
    match description:
        case {"array": name}:
            return arrays[name]
        case {"mapping": mapping}:
            return mapping
        case {"kind": kind, "fields": parts}:
            return kinds[kind](**{key: rebuild(part, arrays, kinds) for key, part in parts.items()})
        case list():
            return tuple(rebuild(item, arrays, kinds) for item in description)
    return description
