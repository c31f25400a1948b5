"""Build a dataclass from a user's keys, with each value checked against its field's type."""

import dataclasses
import numbers
import types
import typing
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeVar

from sdeid.errors import SdeidError, unknown

T = TypeVar("T")

EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    tuple: "a list",
    dict: "a mapping",
}


def typed(kind: type[T], values: Any, where: str) -> T:
    """An instance of a dataclass. Hydra lets `+typo=1` through, so every key is checked again."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    names, prefix = [entry.name for entry in fields], f"{where}." if where else ""
    if not isinstance(values, dict):
        raise SdeidError(f"{where} is {values!r}. Give it keys from: {', '.join(names)}.")
    hints, checked = typing.get_type_hints(kind), {}
    for key, value in values.items():
        if key not in names:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in names])
        try:
            checked[key] = _converted(value, hints[key])
        except TypeError as error:
            raise SdeidError(f"{prefix}{key} cannot be {value!r}: {error}. Correct it.") from None
    for entry in fields:
        if entry.name not in values and entry.default is entry.default_factory:  # both are MISSING
            raise SdeidError(f"{prefix}{entry.name} is missing. Give it a value.")
    return kind(**checked)


def _converted(value: Any, hint: Any) -> Any:
    """The value as the first type in the hint that can hold it. Otherwise a TypeError."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    options = typing.get_args(hint) if is_union else (hint,)
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's values
    if Any in options:
        return _plain(value)
    if value is None and types.NoneType in options:
        return None
    kinds = {
        typing.get_origin(o) or o: typing.get_args(o) for o in options if o is not types.NoneType
    }
    for kind, arguments in kinds.items():
        if kind in (list, tuple) and isinstance(value, list | tuple):
            return kind(_converted(item, arguments[0] if arguments else Any) for item in value)
        if kind is dict and isinstance(value, Mapping):
            keys, items = arguments or (Any, Any)
            return {_converted(k, keys): _converted(v, items) for k, v in value.items()}
        if kind not in EXPECTED:  # a type of a user's own class, which checks it itself
            return value
        if (scalar := _scalar(value, kind)) is not None:
            return scalar
    raise TypeError(f"{value!r} is not {' or '.join(EXPECTED[kind] for kind in kinds)}")


def _scalar(value: Any, kind: type) -> Any:
    """None if the value cannot stand for that kind. Text may spell a number, and the reverse."""
    if kind is bool:
        spellings = dict.fromkeys(["true", "yes", "on", "1"], True)
        spellings |= dict.fromkeys(["false", "no", "off", "0"], False)
        return spellings.get(str(value).lower())
    if kind is str:
        return str(value) if isinstance(value, str | numbers.Real | PathLike) else None
    wanted: Any = numbers.Integral if kind is int else numbers.Real
    if kind not in (int, float) or isinstance(value, bool) or not isinstance(value, wanted | str):
        return None
    try:
        return kind(value)
    except (ValueError, OverflowError):
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return _converted(value, dict if isinstance(value, Mapping) else list)
    if value is None or isinstance(value, str | numbers.Real):
        return value
    raise TypeError(f"{value!r} is not a number, text, a list or a mapping")
