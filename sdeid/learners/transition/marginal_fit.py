"""Fits by the marginal likelihood, for models that have individuals."""

from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.learners.transition.constraints import support, variance_rows
from sdeid.learners.transition.fit import Fit, Fitter
from sdeid.learners.transition.objective import Passes
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.marginal_likelihood import MarginalLikelihood
from sdeid.statespace.model import StateSpaceModel


class _WholePasses(Passes):
    """A sample of a track's rows says nothing of its marginal likelihood."""

    @property
    def sampled(self) -> bool:
        return False


class MarginalFitter(Fitter):
    def start(
        self,
        model: StateSpaceModel,
        tracks: Tracks,
        discretisation: Discretisation,
        variances: Tensor | None = None,
    ) -> Fit:
        if not model.individuals:
            return super().start(model, tracks, discretisation, variances)
        passes = _WholePasses(MarginalLikelihood.of(tracks, model, variances), self.report)
        points = support(self.tracks, self._extreme_rows, model)
        return Fit.at(self, passes, points, variance_rows(model, points), model, discretisation)
