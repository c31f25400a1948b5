"""A user's data, with the structure that is declared for them or evident in them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sdeid.data.angles import TURN, unwrapped, wraps_at
from sdeid.data.spikes import without_spikes
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, require_count, unknown
from sdeid.runner.schema import typed
from sdeid.sde.structure import Structure


@dataclass(frozen=True)
class Source:
    """The keys that say how to read the data, and what is known of them."""

    data: Any
    dt: Any
    columns: dict[str, Any]
    layout: str | None
    angles: Any
    hamiltonian: bool
    noises: int | None
    sep: str | None = None
    decimal: str | None = None
    skiprows: int = 0
    timezone: str | None = None
    metres: bool = False


@dataclass(frozen=True)
class Measurements:
    tracks: Tracks
    structure: Structure
    labels: dict[str, str]
    time_unit: str
    notes: list[str]

    @classmethod
    def of(cls, source: Source, given: Structure | None = None) -> Measurements:
        """A `given` structure, a system's or a saved model's, takes the place of the declared."""
        from sdeid.data.reading import Columns, read  # late: only files need pandas

        columns = typed(Columns, source.columns, "columns")
        keys = {k: getattr(source, k) for k in ("sep", "decimal", "skiprows", "timezone", "metres")}
        recording = read(source.data, source.dt, columns, source.layout, **keys)
        tracks, states, notes = recording.tracks, recording.states, list(recording.notes)
        if given:
            for kind, found, own in (
                ("state", states, given.states),
                ("inputs", recording.inputs, tuple(given.inputs)),
            ):
                if len(found) != len(own) or (found != own and set(found) & set(own)):
                    raise SdeidError(
                        f"The data give [{','.join(found)}] as columns.{kind}, where the model has "
                        f"[{','.join(own)}]. Set columns.{kind} to match, in that order."
                    )
            structure = given
            if states != given.states:
                notes.append(f"Took {', '.join(states)} as the model's {', '.join(given.states)}.")
        else:
            structure = _declared(source, states, recording.labels)
            usual = dict(zip(recording.inputs, tracks.inputs.mean(1).tolist(), strict=True))
            structure = replace(structure, inputs=usual)
            for j, name in enumerate(states):
                if source.angles is None and wraps_at(tracks, j, 360):
                    raise SdeidError(
                        f"{name} wraps around at 360, like an angle in degrees. Convert it to "
                        "radians, or set angles=[] if it is none."
                    )
                if source.angles is None and wraps_at(tracks, j, TURN):
                    notes.append(f"{name} wraps around at 2π, so it is taken as an angle.")
                    structure = replace(structure, angles=(*structure.angles, name))
        angles = {name: structure.states.index(name) for name in structure.angles}
        labels = dict(
            zip(
                structure.variables,
                map(recording.labels.get, states + recording.inputs),
                strict=True,
            )
        )
        tracks, spikes = without_spikes(unwrapped(tracks, angles))
        if spikes:
            notes.append(f"Dropped {spikes:,} row(s) that leap far out and straight back.")
        return cls(tracks, structure, labels, recording.time_unit, notes)  # type: ignore[arg-type]


def _declared(source: Source, states: tuple[str, ...], labels: dict[str, str]) -> Structure:
    wanted = source.angles if isinstance(source.angles, list | tuple) else [source.angles]
    names = {key: name for name in states for key in (labels[name], name)}
    for angle in wanted:
        if angle is not None and angle not in names:
            raise unknown("state in angles", angle, states)
    if source.hamiltonian and len(states) % 2:
        raise SdeidError(
            f"hamiltonian=true needs an even number of states, not {len(states)}. "
            "List the momenta and then the positions in columns.state."
        )
    noises = (
        source.noises if source.noises is not None else 1 if source.hamiltonian else len(states)
    )
    require_count("noises", noises, least=0, most=len(states))
    angles = tuple(dict.fromkeys(names[angle] for angle in wanted if angle is not None))
    return Structure(states, noises, source.hamiltonian, angles=angles)
