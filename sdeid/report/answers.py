"""The derived quantities of a run, in sentences."""

import math
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from sdeid.analysis.stable_states import StableState
from sdeid.analysis.uncertainty import Quantity
from sdeid.result.result import Result
from sdeid.sde.clock import SECONDS

SHOWN_BARRIERS = 8
YEAR = 365.2425 * SECONDS["days"]


def heading(title: str, result: Result) -> str:
    """With the values at which the inputs and the time were held."""
    held = result.run.get("held_at") or result.structure.inputs
    values = ", ".join(f"{name} = {value:.6g}" for name, value in held.items())
    return f"{title}, with {values}" if held else title


def stable_state(stable: StableState) -> str:
    where = [f"{x:.12g}" for x in stable.state]
    if stable.low and stable.high and stable.low != stable.high:
        ends = zip(where, stable.low, stable.high, strict=True)
        where = [f"{x} ± {(high - low) / 2:.2g}" for x, low, high in ends]
    if stable.escape_time is None:
        return f"({', '.join(where)})"
    time = f"{stable.escape_time:.3g}" if stable.escape_low is None else stable.escape
    return f"({', '.join(where)}), left for another after a mean time of {time}"


def sentences(result: Result) -> Iterator[str]:
    run = result.run
    for barrier in run.get("barriers", [])[:SHOWN_BARRIERS]:
        start, saddle, end = (_place(barrier[key], result) for key in ("start", "saddle", "end"))
        way = f"{end} over {saddle}" if end != start else f"its next turn over {saddle}"
        yield f"The barrier from {start} to {way} is {_quantity(barrier['height'])}."
    if passage := run.get("passage_time"):
        yield (
            f"The passage from {passage['source']} to {passage['target']} takes "
            f"{_quantity(passage)} on average: a rate of {_quantity(passage).reciprocal()}."
        )
    if rate := run.get("entropy_production"):
        yield f"The entropy production is {_quantity(rate)} k_B for each unit of time."
    if "tipping_time" in run and not run["tipping_time"]:
        yield "The occupied stable state does not tip, as far as the model's trend shows."
    elif "tipping_time" in run:
        yield tipping(result)
    if chance := run.get("tipping_chance"):
        event = f"reaching {chance['target']}" if chance["target"] else "tipping"
        yield f"The chance of {event} before {chance['before']} is {_quantity(chance)}."


def tipping(result: Result) -> str:
    time = _quantity(result.run["tipping_time"])
    dates = _dates(time, result.structure.time_unit)
    return f"If the trend goes on, the occupied stable state is lost at t = {time}.{dates}"


def _quantity(entry: dict[str, Any]) -> Quantity:
    """JSON has null for infinity."""
    return Quantity(*(math.inf if entry[k] is None else entry[k] for k in ("value", "low", "high")))


def _place(state: Iterable[float], result: Result) -> str:
    widths = result.box.diff(dim=0)[0].tolist()
    pairs = zip(state, widths, strict=False)
    rounded = (round(x, 2 - math.floor(math.log10(width))) + 0.0 for x, width in pairs)
    return f"({', '.join(f'{x:.12g}' for x in rounded)})"


def _dates(time: Quantity, unit: str) -> str:
    """A clock that counts from 1970 has passed many years; one that counts from a start has not."""
    if unit not in SECONDS or not 20 * YEAR < time.value * SECONDS[unit] < 8000 * YEAR:
        return ""

    def date(value: float) -> str:
        if not abs(value * SECONDS[unit]) < 8000 * YEAR:
            return "never"
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=value * SECONDS[unit])
        return (
            f"{moment:%Y-%m-%d}"
            if SECONDS[unit] >= SECONDS["days"]
            else f"{moment:%Y-%m-%d %H:%M} UTC"
        )

    return (
        f" Counted from 1970, that is {date(time.value)} ({date(time.low)} to {date(time.high)})."
    )
