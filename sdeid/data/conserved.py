"""Exact linear relations among the states, such as shares that add up to one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sdeid.data.digits import last_digit
from sdeid.data.recording import Recording
from sdeid.data.spikes import without_spikes

LOOKED_AT = 20_000  # rows
SPARE_ROWS = 15  # beyond those that a relation's own constants would fit


class Relation(NamedTuple):
    """The sum of the states times these weights is constant within each track."""

    state: int  # the last one in it, whose weight is one
    weights: np.ndarray
    rounding: float  # of that sum, at most


def without_conserved(recording: Recording) -> Recording:
    """Leave out each state that the ones before it fix, and note the relation.

    G would be singular with it. A sum that differs between tracks becomes an input.
    """
    while relation := _first_relation(recording):
        recording = _reduced(recording, relation)
    return recording


def _first_relation(recording: Recording) -> Relation | None:
    """Regress each state on those before it, within tracks, until only rounding is left."""
    if len(recording.states) < 2:
        return None
    tracks, _ = without_spikes(recording.tracks.some(LOOKED_AT))
    rows = tracks.states.isfinite().all(0).nonzero()[:, 0]
    tracks = tracks.among(rows, tracks.first[rows])
    if tracks.observations < len(recording.states) + SPARE_ROWS:
        return None
    values, sizes = tracks.states.numpy(), tracks.changes().abs().mean(1).numpy()
    if not sizes.all():
        return None
    heads = np.flatnonzero(tracks.first)[tracks.first.cumsum(0).numpy() - 1]
    moved = values - values[:, heads]
    grains = np.stack(list(map(last_digit, values, sizes)))
    scaled = moved / sizes[:, None]
    products = scaled @ scaled.T
    for j in range(1, len(values)):
        fitted = np.zeros(len(values))
        fitted[:j], fitted[j] = -np.linalg.lstsq(products[:j, :j], products[:j, j], None)[0], 1
        if np.abs(fitted @ scaled).mean() > 1 / 4:
            continue  # coarsely rounded states are within their rounding of any relation
        # The weights get as few digits as the relation allows, and none if they are idle.
        for digits in range(1, 15):
            weights = np.where(np.abs(fitted) < 10.0**-digits, 0, fitted * sizes[j] / sizes)
            weights = np.char.mod(f"%.{digits}g", weights).astype(float)
            rest, rounding = weights @ moved, np.abs(weights) @ (grains + grains[:, heads])
            # An error of rounding has a variance of grain² / 12. Twice that is a state's own noise.
            scatter = rest - (np.bincount(heads, rest) / np.bincount(heads).clip(1))[heads]
            is_quiet = (scatter**2).sum() <= 2 * (weights**2 @ grains**2).sum() / 12
            if is_quiet and (np.abs(rest) <= rounding).all():
                return Relation(j, weights, float(rounding.max()))
    return None


def _reduced(recording: Recording, relation: Relation) -> Recording:
    tracks, name = recording.tracks, recording.states[relation.state]
    used = np.flatnonzero(relation.weights)
    sums = torch.from_numpy(relation.weights[used]) @ tracks.states[used]
    owners = tracks.first.cumsum(0) - 1
    # A track's median, of its complete rows, is proof against spikes.
    totals = torch.stack([part.nanmedian() for part in sums.split(owners.bincount().tolist())])
    usual = float(totals.nanmedian())
    terms = " + ".join(f"{relation.weights[j]:.4g}*{recording.states[j]}" for j in used)
    terms = f" {terms}".replace("+ -", "- ").replace(" 1*", " ").replace(" -1*", " -").strip()
    inputs, labels = recording.inputs, recording.labels
    if ((totals - usual).abs() > 2 * relation.rounding).any():
        total = f"{name}_total"
        said = f"{terms} is constant within each track, and is the input {total}"
        inputs, labels = (*inputs, total), labels | {total: terms}
        levels = totals.nan_to_num(usual)[None, owners]
        tracks = replace(tracks, inputs=torch.cat([tracks.inputs, levels]))
    else:
        said = f"{terms} = {usual if abs(usual) > relation.rounding else 0:.4g} in every row"
    kept = [j for j in range(len(recording.states)) if j != relation.state]
    errors = None if tracks.errors is None else tracks.errors[kept]
    tracks = replace(tracks, states=tracks.states[kept], errors=errors)
    rows = tracks.states.isfinite().any(0).nonzero()[:, 0]
    return replace(
        recording,
        tracks=tracks.among(rows, tracks.first[rows]),
        states=tuple(recording.states[j] for j in kept),
        inputs=inputs,
        labels=labels,
        notes=(*recording.notes, f"Conserved: {said}. Left out {name}; conserved=false keeps it."),
    )
