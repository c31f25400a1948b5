"""A user's data, with the structure that is declared for them or evident in them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from sdeid.chance import Z95
from sdeid.data.angles import unwrapped, wrapping_period
from sdeid.data.conserved import without_conserved
from sdeid.data.filled import without_filled
from sdeid.data.recording import Recording
from sdeid.data.shared_motion import without_shared_motion
from sdeid.data.spikes import without_spikes
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, require_count, require_positive, unknown
from sdeid.sde.clock import SECONDS
from sdeid.sde.definition import read_walls
from sdeid.sde.structure import Structure
from sdeid.sde.walls import Wall
from sdeid.validation import typed

MOST_BEHIND = 5.0  # usual steps, by which a row may lie behind a wall that the user states


@dataclass(frozen=True)
class Source:
    """The keys that say how to read the data, and what is known of them."""

    data: Any
    dt: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    layout: str | None = None
    angles: Any = None
    hamiltonian: Any = False  # whether the states are momenta and positions; or, in Python, H0
    noises: int | None = None
    periodic: Any = None
    sep: str | None = None
    decimal: str | None = None
    skiprows: int = 0
    timezone: str | None = None
    metres: bool = False
    forces: bool = False
    potential: bool = False
    filled: Any = None
    shared_motion: Any = None
    conserved: Any = None
    walls: Any = None
    interacting: bool = False

    def looks_for(self, key: str) -> bool:
        if (value := getattr(self, key)) not in (None, "auto", True, False):
            raise SdeidError(f"{key} is {value!r}. Set it to auto or false.")
        return value in (None, "auto", True)

    def reading_keys(self) -> tuple[Any, dict[str, Any]]:
        """The checked columns, and the reader's other keys."""
        from sdeid.data.reading import Columns  # late: only files need pandas

        keys = {k: getattr(self, k) for k in ("sep", "decimal", "skiprows", "timezone", "metres")}
        return typed(Columns, self.columns, "columns"), keys


@dataclass(frozen=True)
class Measurements:
    tracks: Tracks
    structure: Structure
    labels: dict[str, str]
    notes: list[str]
    undeclared: tuple[str, ...]  # what is left to the data to show: "time", "angles", "walls"
    # The G of a walk that all tracks share, by state: its value, and low and high at 95%.
    shared_motion: dict[str, dict[str, float]] = field(default_factory=dict)
    dated: bool = False  # whether the times are dates, which count from 1970

    @classmethod
    def of(
        cls, source: Source, given: Structure | None = None, for_fit: bool = True
    ) -> Measurements:
        """A `given` structure, a system's or a saved model's, takes the place of the declared."""
        recording = _recording(source, given, for_fit)
        tracks, states, notes = recording.tracks, recording.states, list(recording.notes)
        undeclared: tuple[str, ...]
        if given and source.interacting and not given.interacting:
            raise SdeidError("That system or model is of free particles. Leave out interacting.")
        if given:
            require_columns(states, recording.inputs, given)
            structure, undeclared = given, ()
            if (units := (recording.time_unit, given.time_unit))[0] != units[1] and all(units):
                tracks = _in_unit(tracks, *units)
                notes.append(f"Converted the times from {units[0]} to the model's {units[1]}.")
            if states != given.states:
                notes.append(f"Took {', '.join(states)} as the model's {', '.join(given.states)}.")
        else:
            structure = declared(source, states, recording.labels)
            usual = dict(zip(recording.inputs, tracks.inputs.mean(1).tolist(), strict=True))
            structure = replace(structure, inputs=usual, time_unit=recording.time_unit)
            is_open = source.angles is None and source.periodic in (None, "auto")
            undeclared = ("time", "angles") if is_open else ("time",)
            undeclared += ("walls",) if source.walls in (None, "auto", True) else ()
            for j, name in enumerate(states if is_open else ()):
                period = recording.periods.get(name)
                if period := period or wrapping_period(tracks, j, not source.interacting):
                    notes.append(f"{name} wraps around, so it is periodic in {period:.7g}.")
                    structure = structure.with_angle(name, period)
            for name in _listed(source.angles, states, recording.labels, "angles"):
                in_degrees = wrapping_period(tracks, states.index(name)) == 360
                structure = structure.with_angle(name, 360.0 if in_degrees else math.tau)
        if structure.gradient and structure.angles:
            raise SdeidError("A potential cannot be fitted in an angle. Leave out potential=true.")
        periods = {
            structure.states.index(name): structure.period(name) for name in structure.angles
        }
        labels = dict(
            zip(
                (*structure.states, *structure.inputs),
                map(recording.labels.get, states + recording.inputs),
                strict=True,
            )
        )
        tracks, spikes = without_spikes(unwrapped(tracks, periods))
        if spikes:
            notes.append(f"Dropped {spikes:,} row(s) that leap far out and straight back.")
        if not given:
            _require_within(tracks, structure)
        data = cls(tracks, structure, labels, notes, undeclared, dated=recording.dated)  # type: ignore[arg-type]
        # A stage displaces positions, whereas a Hamiltonian's paths may share their noise.
        if source.looks_for("shared_motion") and structure.noises and not structure.hamiltonian:
            return data._without_shared_motion()
        return data

    def _without_shared_motion(self) -> Measurements:
        names, notes, shared = self.structure.states, list(self.notes), {}
        straight = [j for j, name in enumerate(names) if name not in self.structure.angles]
        tracks, found = without_shared_motion(self.tracks, straight)
        for j, (value, error, is_removed) in found.items():
            shared[names[j]] = {
                "value": value,
                "low": value - Z95 * error,
                "high": value + Z95 * error,
            }
            outcome = "Subtracted it; shared_motion=false keeps it."
            if not is_removed:
                outcome = "The drift responds to it, so it stays in the fitted G."
            notes.append(
                f"The tracks share a random motion in {names[j]}, with its own "
                f"G = {value:.4g} ± {Z95 * error:.2g}. {outcome}"
            )
        return replace(self, tracks=tracks, notes=notes, shared_motion=shared)


def _recording(source: Source, given: Structure | None, for_fit: bool) -> Recording:
    """What was read, without the rows and states that only follow from others."""
    from sdeid.data.reading import read  # late: only files need pandas

    columns, keys = source.reading_keys()
    recording = read(source.data, source.dt, columns, source.layout, for_fit=for_fit, **keys)
    # A path with no noise may well be straight.
    if source.looks_for("filled") and for_fit and (given or source).noises != 0:
        tracks, rows, values = without_filled(recording.tracks)
        if rows or values:
            note = (
                f"Dropped {rows:,} row(s) and {values:,} other value(s) that were filled in, by "
                "straight lines or by holding a value; filled=false keeps them."
            )
            recording = replace(recording, tracks=tracks, notes=(*recording.notes, note))
    # A structure that is declared speaks of all the states.
    is_declared = source.hamiltonian or source.potential or source.noises is not None
    is_declared = is_declared or source.angles or isinstance(source.periodic, dict)
    may_reduce = len(recording.states) > len(given.states) if given else not is_declared
    return (
        without_conserved(recording) if source.looks_for("conserved") and may_reduce else recording
    )


def _in_unit(tracks: Tracks, own: str, wanted: str) -> Tracks:
    if not {own, wanted} <= set(SECONDS):
        raise SdeidError(
            f"The data's times are in {own}, and the model's in {wanted}. Convert the column."
        )
    factor = SECONDS[own] / SECONDS[wanted]
    return replace(tracks, times=factor * tracks.times, origin=factor * tracks.origin)


def require_columns(states: tuple[str, ...], inputs: tuple[str, ...], given: Structure) -> None:
    for kind, found, own in (
        ("state", states, given.states),
        ("inputs", inputs, tuple(given.inputs)),
    ):
        if len(found) != len(own) or (found != own and set(found) & set(own)):
            raise SdeidError(
                f"The data give [{','.join(found)}] as columns.{kind}, where the model has "
                f"[{','.join(own)}]. Set columns.{kind} to match, in that order."
            )


def _listed(wanted: Any, states: tuple[str, ...], labels: dict[str, str], key: str) -> list[str]:
    """The states that a key names, by their names or by their headings."""
    names = {word: name for name in states for word in (labels[name], name)}
    words = wanted if isinstance(wanted, list | tuple) else [] if wanted is None else [wanted]
    for word in words:
        if word not in names:
            raise unknown(f"state in {key}", word, states)
    return [names[word] for word in words]


def _stated_walls(stated: Any, states: tuple[str, ...], labels: dict[str, str]) -> tuple[Wall, ...]:
    if stated in (None, "auto", True, False):
        return ()
    if not isinstance(stated, dict):
        raise SdeidError("Give walls as {x: {low: 0, high: 1}}, or set it to auto or false.")
    names = _listed(list(stated), states, labels, "walls")
    return read_walls(dict(zip(names, stated.values(), strict=True)), states, {}, "walls")


def _require_within(tracks: Tracks, structure: Structure) -> None:
    """Measurement noise can put a row behind a wall, but not by many steps."""
    for wall in structure.walls:
        depths = wall.side * (wall.position - tracks.states[wall.state])
        step = tracks.changes()[wall.state].square().nanmean().sqrt()
        if (depths > MOST_BEHIND * step).any():
            raise SdeidError(
                f"{structure.states[wall.state]} goes {depths.nan_to_num().max():.3g} behind its "
                f"wall at {wall.position:g}. Give walls in the data's units, or leave it out."
            )


def declared(source: Source, states: tuple[str, ...], labels: dict[str, str]) -> Structure:
    if source.hamiltonian and len(states) % 2:
        raise SdeidError(
            f"hamiltonian=true needs an even number of states, not {len(states)}. "
            "List the momenta and then the positions in columns.state."
        )
    noises = (
        source.noises if source.noises is not None else 1 if source.hamiltonian else len(states)
    )
    require_count("noises", noises, least=0, most=len(states))
    if source.forces and not source.hamiltonian:
        raise SdeidError("forces act on a Hamiltonian's momenta. Add hamiltonian=true.")
    if source.potential and source.hamiltonian:
        raise SdeidError("A drift has a potential or a Hamiltonian. Leave out one of the two.")
    if source.interacting not in (True, False):
        raise SdeidError(f"interacting is {source.interacting!r}. Set it to true or false.")
    structure = Structure(states, noises, source.hamiltonian, gradient=source.potential)
    structure = replace(structure, interacting=bool(source.interacting))
    if source.forces:  # any dependence on time is then the forces'
        structure = replace(structure, forces=True, autonomous=("hamiltonians",))
    structure = replace(structure, walls=_stated_walls(source.walls, states, labels))
    if source.periodic in (None, "auto", False):
        return structure
    if not isinstance(source.periodic, dict):
        raise SdeidError("Give periodic as {state: period}, or set it to auto or false.")
    names = _listed(list(source.periodic), states, labels, "periodic")
    for name, period in zip(names, source.periodic.values(), strict=True):
        require_positive(f"periodic.{name}", period)
        structure = structure.with_angle(name, float(period))
    return structure
