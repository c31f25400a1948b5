"""One pass of the filter over the data: the likelihood, its score and Fisher's information."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.optim.levenberg_marquardt import Quadratic
from sdeid.resources import chunks, parallel_sum, require_memory
from sdeid.sde.matrices import lower_triangle
from sdeid.statespace.discretisation import Discretisation, Probes
from sdeid.statespace.filter import Filter
from sdeid.statespace.marginals import Marginals
from sdeid.statespace.mixture import MixtureFilter
from sdeid.statespace.mixture_passes import MixturePasses
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.sums import Summer, Sums
from sdeid.statespace.windows import Windows, scattered

CHUNK_VALUES = 3_000_000  # in the responses of one step of a chunk
FEWEST_WINDOWS, MOST_WINDOWS = 1000, 12_000
MOST_VALUES = 16_000_000  # even if that leaves fewer windows
INFORMATION_WORK = 1e9  # multiplications a pass; beyond it, the information is taken on a share
PROBES = 256
CENSORED_GAIN = 0.25  # about what a row teaches that says only that the value is unchanged
FEWEST_ROWS = 10


@dataclass(frozen=True)
class Evaluation:
    """The likelihood around a model. The mean's equations and the covariance's are kept apart."""

    model: StateSpaceModel
    discretisation: Discretisation
    loss: float  # the negative log-likelihood, up to a constant
    gradients: Tensor  # (2, parameters)
    informations: Tensor  # (2, parameters, parameters)
    dispersions: Tensor  # (2,): the residuals' variances over what Gaussian innovations would give
    count: int
    misfit: float  # the whitened innovations' mean square
    variances: Tensor  # (recorded,): the usual variance of an innovation
    strayed: float  # the share of the rows whose prediction ran off
    stiff: float  # the share of the rows over which a state forgot its past
    probes: Probes

    @functools.cached_property
    def quadratic(self) -> Quadratic:
        """With each kind of equation weighed by its dispersion."""
        weights = 1 / self.dispersions
        information = (weights[:, None, None] * self.informations).sum(0)
        return Quadratic(self.loss, weights @ self.gradients, information)

    @property
    def finite(self) -> bool:
        return bool((self.loss + self.gradients.sum() + self.informations.sum()).isfinite())

    def loss_after(self, step: Tensor) -> float:
        """By the quadratic approximation."""
        slopes = self.gradients + self.informations @ step / 2
        return self.loss + float(slopes.sum(0) @ step)

    def discretisation_for(self, model: StateSpaceModel, tolerance: float) -> Discretisation:
        """For a model with the same variables. Heavy tails hide more of the integration's error."""
        count = self.count / float(self.dispersions[1]) ** 2
        return self.discretisation.suited_to(model, self.probes, count, tolerance)


@dataclass(frozen=True)
class Likelihood:
    """½ Σ (log det S + vᵀ S⁻¹ v) over the innovations v, whose covariances are S.

    Its score is linear in v and in v vᵀ − S, so it is unbiased whenever the first two moments are
    right, Gaussian or not. docs/methods.md writes it out.
    """

    tracks: Tracks
    marginals: Marginals
    lead: int  # the rows in which the filter forgets its start; 0 if it has nothing to remember
    windows: Windows

    @classmethod
    def of(
        cls, tracks: Tracks, model: StateSpaceModel, variances: Tensor | None = None
    ) -> Likelihood:
        """For models like this one, whose innovations have about these `variances`."""
        marginals, lead = Marginals.of(tracks, model), 0
        hidden = model.sde.structure.dimension > len(tracks.states)
        if hidden or model.observation.hides_state or tracks.states.isnan().any():
            variances = tracks.changes().square().nanmean(1) if variances is None else variances
            errors = model.observation.variance(tracks.some(1000).states).nanmean(1)
            # The filter forgets its start by a factor of about 1 − gain in each step.
            gain = float((1 - errors / variances).clamp(0.08, 1).min())
            lead = 2 + math.ceil(
                4 / (min(gain, CENSORED_GAIN) if model.observation.censors else gain)
            )
            lead = max(lead, marginals.memory)
        return cls(tracks, marginals, lead, _windows(tracks, lead))

    @property
    def count(self) -> int:
        return self.windows.count

    @functools.cached_property
    def gaps(self) -> Tensor:
        """The steps that a model is followed across only if they are within its horizon."""
        steps = self.tracks.steps
        return steps[steps > self.marginals.long_step]

    def on(self, tracks: Tracks) -> Likelihood:
        """The same for some of the rows, or for others like them."""
        if tracks is self.tracks:
            return self
        return replace(self, tracks=tracks, windows=_windows(tracks, self.lead))

    def sample(self, share: float, skipped: float = 0) -> Likelihood:
        """For the sums over a share of the windows."""
        return self._among(scattered(self.windows.begin, share, skipped))

    def conditioned(self, model: StateSpaceModel) -> tuple[Likelihood, StateSpaceModel]:
        """What the filter is run on. For individuals, that has their deviations as more inputs."""
        return self, model

    def filter(self, model: StateSpaceModel, discretisation: Discretisation) -> Filter:
        return Filter(self.tracks, model, discretisation, self.marginals, self.lead > 0)

    def chunks(self, values: int) -> list[Windows]:
        """Of the windows, for work that holds so many values for each."""
        return _chunks(self.windows, values)

    def mixture(self, model: StateSpaceModel, discretisation: Discretisation) -> MixturePasses:
        filter = MixtureFilter(self.filter(model, discretisation))
        return MixturePasses(filter, self.windows, _chunks)

    def at(self, model: StateSpaceModel, discretisation: Discretisation) -> Evaluation:
        size, recorded = len(model.theta()), len(self.tracks.states)
        what, remedy = f"A fit of {size:,} parameters", "Use a smaller model."
        require_memory(400 * size**2, self.tracks.times.device, what, remedy)
        summer = Summer(self.filter(model, discretisation), "information", PROBES / self.count)
        # The information only scales the steps, so a share of the data gives it well enough.
        enough = max(2000, 25 * max(len(f.theta) for f in model.sde.functions()))
        stride = min(int(self.count * recorded * size**2 / INFORMATION_WORK), self.count // enough)
        cheaper = replace(summer, wanted="score")
        if stride < 2 or cheaper.responds:
            total = self._total(summer)
        else:
            information = self._sampled_information(summer, 1 / stride)
            total = self._total(cheaper)._replace(information=information)
        return self.evaluation(total, model, discretisation)

    def evaluation(
        self, total: Sums, model: StateSpaceModel, discretisation: Discretisation
    ) -> Evaluation:
        recorded, counts = len(self.tracks.states), total.sizes[0].clamp_min(1)
        first = total.squares[:recorded] / counts
        second = total.squares[recorded:] / lower_triangle(counts.minimum(counts[:, None]))
        dispersions = torch.stack([first.max(), second.max()]).clamp_min(1)
        if model.mixing_parts:  # its information is the score's observed variance already
            dispersions.fill_(1)
        return Evaluation(
            model=model,
            discretisation=discretisation,
            loss=float(total.loss),
            gradients=total.gradient,
            informations=total.information,
            dispersions=dispersions,
            count=self.count,
            misfit=float(first.mean()),
            variances=total.variances,
            strayed=float(total.strayed) / self.count,
            stiff=float(total.stiff) / self.count,
            probes=self._probes(total),
        )

    def probes(
        self, model: StateSpaceModel, discretisation: Discretisation
    ) -> tuple[Probes, Tensor]:
        """With the usual variances of the innovations, from a pass that needs no score."""
        total = self._total(Summer(self.filter(model, discretisation), "loss", PROBES / self.count))
        return self._probes(total), total.variances

    def gradients(self, model: StateSpaceModel, discretisation: Discretisation) -> Tensor:
        """Of each kind of equation: (2, parameters)."""
        return self._total(Summer(self.filter(model, discretisation), "score")).gradient

    def sandwich(
        self, model: StateSpaceModel, discretisation: Discretisation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The information and the score's observed covariance, for equations with these weights."""
        total = self._total(Summer(self.filter(model, discretisation), "responses", 0, weights))
        return (weights[:, None, None] * total.information).sum(0), total.score_covariance

    def _probes(self, total: Sums) -> Probes:
        probes = torch.cat(total.probes, dim=1)
        return Probes(probes[:-1], probes[-1], self.marginals.precision)

    def _sampled_information(self, summer: Summer, share: float) -> Tensor:
        """The remotest rows are all taken, since terms of high degree are felt nowhere else. With a
        score but no information, such terms would seem both needed and free."""
        remoteness = self._remoteness[self.windows.begin]
        limit = remoteness[:: 1 + len(remoteness) // 100_000].quantile(1 - share / 2)
        remote = remoteness > limit
        others = ~remote & scattered(self.windows.begin, share)
        total = self._among(others)._total(summer).information * (~remote).sum() / others.sum()
        return total + self._among(remote)._total(summer).information if remote.any() else total

    @functools.cached_property
    def _remoteness(self) -> Tensor:
        return remoteness([*self.tracks.states, *self.tracks.inputs])

    def _among(self, chosen: Tensor) -> Likelihood:
        return replace(self, windows=self.windows.among(chosen))

    def _total(self, summer: Summer) -> Sums:
        model = summer.filter.model
        if model.mixing_parts:
            return self.mixture(model, summer.filter.discretisation).sums(summer)
        d, size = model.sde.structure.dimension, len(model.theta())
        # The responses or the slopes, and what the sigma points hold.
        values = (d * (d + 3) // 2 if summer.responds else 4) * size + 10 * d**3
        return Sums(*parallel_sum(summer, self.chunks(values), self.tracks.times.device))


def _chunks(windows: Windows, values: int) -> list[Windows]:
    size = max(FEWEST_WINDOWS, min(MOST_WINDOWS, CHUNK_VALUES // values))
    parts = chunks(len(windows), min(size, MOST_VALUES // values), windows.begin.device)
    return [windows.among(part) for part in parts]


def remoteness(variables: list[Tensor]) -> Tensor:
    """Of each row, the sum of its standard scores' fourth powers."""
    scores = (((x - x.mean()) / (x.std() + 1e-300)).float().square_().square_() for x in variables)
    return functools.reduce(torch.add, scores)


def _windows(tracks: Tracks, lead: int) -> Windows:
    if tracks.observations < FEWEST_ROWS:
        raise SdeidError("The tracks are too short for this model. Record longer ones.")
    if not lead:
        return Windows.of(tracks, 1, 1)
    # With few rows, short windows save more steps in sequence than their overlap costs.
    return Windows.of(
        tracks, min(3 * lead, max(4, math.isqrt(lead * tracks.observations // 500))), lead
    )
