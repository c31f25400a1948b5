"""Hydra's grammar takes only ASCII outside quotes, so names such as θ pass through it escaped."""

import re
from typing import Any

from sdeid.errors import unknown

_OUTSIDE_QUOTES = re.compile(r"""('[^']*'|"[^"]*")|[^\x00-\x7f]""")
_ESCAPE = re.compile(r"_[uU]([0-9a-f]{4,6})_")


def escaped(override: str) -> str:
    """An escaped key is new to Hydra, so it is forced in. A capital U marks one that must exist."""
    key, _, value = override.partition("=")

    def escape(text: str, mark: str) -> str:
        return _OUTSIDE_QUOTES.sub(lambda found: found[1] or f"_{mark}{ord(found[0]):04x}_", text)

    is_added, spelt = key.startswith("+"), escape(value, "u")
    if not key.isascii() or (spelt != value and value.startswith("{")):
        key = "++" + escape(key.lstrip("+"), "u" if is_added else "U")
    return f"{key}={spelt}"


def restored(value: Any) -> Any:
    """A configuration, or any part of one, with its names as they were typed."""
    if isinstance(value, list):
        return list(map(restored, value))
    if not isinstance(value, dict):
        return _ESCAPE.sub(lambda m: chr(int(m[1], 16)), value) if isinstance(value, str) else value
    plain = {key: restored(item) for key, item in value.items() if restored(key) == key}
    for key in value:
        if key not in plain:
            if "_U" in key and restored(key) not in plain:
                raise unknown("key", restored(key), map(str, plain))
            plain[restored(key)] = restored(value[key])
    return plain
