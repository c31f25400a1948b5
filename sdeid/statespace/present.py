"""The filter's distribution at a track's last row, from which a forecast sets out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.sde.chains import Changes
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.marginals import Marginals
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.windows import Windows

CHAIN_ROWS = 20_000  # the most recent, from which the chain's state is judged
LEAD_AFTER_GAPS = 6


@dataclass(frozen=True, eq=False)
class FilterSettings:
    """What a fit's filter took from all its data. A short past could not give it."""

    discretisation: Discretisation
    marginals: tuple[Any, ...]
    lead: int

    @classmethod
    def of(cls, likelihood: Likelihood, discretisation: Discretisation) -> FilterSettings:
        marginals = (v.cpu() if isinstance(v, Tensor) else v for v in likelihood.marginals)
        return cls(discretisation, tuple(marginals), likelihood.lead)


class Present(NamedTuple):
    mean: Tensor  # (states, 1)
    covariance: Tensor  # (states, states, 1)
    chain: Tensor | None  # the probability of each of its states

    @classmethod
    def of(cls, model: StateSpaceModel, past: Tracks, settings: FilterSettings) -> Present:
        """`past` is one track. The states need only the rows that the filter still remembers."""
        count, chain = len(past.times), model.sde.latent.chain
        lead, complete = settings.lead, past.states.isfinite().all(0).nonzero()[:, 0]
        if len(complete) < count:
            lead = max(lead, LEAD_AFTER_GAPS)
        # The window reaches back to a row that shows every state.
        begin = int(complete[complete <= max(0, count - 1 - lead)][-1:].sum())
        ends = torch.tensor([[begin], [min(begin + 1, count)], [count]])
        likelihood = Likelihood(past, Marginals(*settings.marginals), lead, Windows(*ends))
        filter, chances = likelihood.filter(model, settings.discretisation), None
        if chain:
            chances = chain.occupancy(past.origin + past.times[-1])
        if chain and count > 1 and not isinstance(chain, Changes):
            rows = torch.arange(max(0, count - CHAIN_ROWS), count)
            recent = past.among(rows, rows == rows[0])
            windows = Windows.of(recent, 1, max(1, lead))
            whole = Likelihood(recent, likelihood.marginals, lead, windows)
            chances = whole.mixture(model, settings.discretisation).last()
        if not lead or begin == count - 1:
            return cls(*filter.first(torch.tensor([count - 1])), chances)
        passes = likelihood.mixture(model, settings.discretisation)
        steps = (passes.filter if model.mixing_parts else filter).steps(likelihood.windows)
        *_, last = steps
        mean, covariance = filter.within_reach(last.updated())
        return cls(mean, covariance, chances)
