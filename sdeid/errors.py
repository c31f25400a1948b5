"""The one exception that users see, and helpers that word it."""

import difflib
import math
import numbers
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MOST_LISTED = 30  # choices in one message


class SdeidError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy."""


class Diverged(SdeidError):
    """A fit whose equations are not finite. For one candidate among several, that is a loss."""


class FitWarning(UserWarning):
    """A model that failed its verdict."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> SdeidError:
    """The error for a name that is not among `choices`, with the nearest one if there is any."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    if close and len(choices) > MOST_LISTED:
        return SdeidError(f"Unknown {kind} '{name}'.{hint}")
    if len(choices) > MOST_LISTED:
        choices = [*sorted(difflib.get_close_matches(str(name), choices, MOST_LISTED, 0)), "..."]
    remedy = f"Choose from: {', '.join(choices)}." if choices else "There are none; leave it out."
    return SdeidError(f"Unknown {kind} '{name}'.{hint} {remedy}")


def described(error: BaseException) -> str:
    """An exception from the user's own code, on one line, with the place that raised it."""
    text = " ".join(str(error).split())
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f for f in frames if not {"site-packages", "sdeid"} & set(Path(f.filename).parts)]
    own = [f for f in own if not f.filename.startswith(("<", sys.base_prefix))]
    place = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
    return f"{type(error).__name__}{place}: {text[:300]}".rstrip(":. ")


def is_number(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and abs(value) <= sys.float_info.max


def require_positive(key: str, value: Any) -> None:
    if not is_number(value) or value <= 0:
        raise SdeidError(f"{key} is {value!r}. Set it to a positive number.")


def require_count(key: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    if (
        not is_number(value)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise SdeidError(f"{key} is {value!r}. Set it to a whole number {limits}.")
