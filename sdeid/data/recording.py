"""A user's measurements, with what they call them."""

from dataclasses import dataclass, field

from sdeid.data.tracks import Tracks


@dataclass(frozen=True)
class Recording:
    tracks: Tracks
    states: tuple[str, ...]  # names that a formula can hold, such as x for the column "x (µm)"
    inputs: tuple[str, ...]
    labels: dict[str, str]  # each of those names' heading in the file, as it was written
    time_unit: str  # such as "days" or "ms"; empty if the file does not say
    notes: tuple[str, ...]  # what was taken as time, state and track, and what was dropped
    periods: dict[str, float] = field(default_factory=dict)  # of the states that the file says wrap
    dated: bool = False  # whether the times are dates, which count from 1970
