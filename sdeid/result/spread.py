"""What differs between the tracks, as sentences and as metrics."""

import itertools
from typing import Any

from torch import Tensor

from sdeid.statespace.individuals import Spread

SHOWN_GROUPS = 8


def sentences(spread: Spread) -> list[str]:
    lines, groups = [], spread.individuals.covariates.groups
    for k, (name, effect) in enumerate(zip(spread.names, spread.individuals.effects, strict=True)):
        if effect.equation and not name.startswith("G"):
            name = f"The {name}" if name.startswith("factor") else f"The coefficient of {name}"
        low, high = spread.track_values[:, k, 0].aminmax()
        differs = "differs" if spread.deviations[k, 1] > 0 else "may differ"
        lines.append(
            f"{name} {differs} between the tracks{' of a group' if groups else ''}: "
            f"{'it' if effect.signed else 'its logarithm'} has a standard deviation of "
            f"{_interval(spread.deviations[k])}. The tracks' own values run from {low:.4g} to "
            f"{high:.4g}."
        )
        for group, contrast in zip(
            groups[1:SHOWN_GROUPS], spread.group_contrasts[1:], strict=False
        ):
            relation = "more than" if effect.signed else "times that"
            lines.append(f"In {group} it is {_interval(contrast[k])} {relation} in {groups[0]}.")
    for a, b in itertools.combinations(range(len(spread.names)), 2):
        if (spread.deviations[[a, b], 1] > 0).all():
            lines.append(
                f"Over the tracks, {spread.names[a]} and {spread.names[b]} correlate by "
                f"{spread.correlations[a, b]:+.2f}."
            )
    if spread.track_groups and not groups:
        lines.append("The groups are not compared: that needs two, and more tracks than groups.")
    return [*lines, "The equation is the median track's. Its intervals allow for the spread."]


def metrics(spread: Spread) -> dict[str, Any]:
    rows = zip(spread.names, spread.individuals.effects, spread.deviations.tolist(), strict=True)
    return {
        name: {"value": value, "low": low, "high": high, "of_logarithm": not effect.signed}
        for name, effect, (value, low, high) in rows
    }


def _interval(ends: Tensor) -> str:
    return "{:.3g} ({:.3g} to {:.3g})".format(*ends.tolist())
