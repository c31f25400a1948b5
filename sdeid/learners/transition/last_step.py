"""A check of the step that a fit takes after its last evaluation."""

import functools
from dataclasses import fields

from torch import Tensor

from sdeid.learners.transition.fit import Fit
from sdeid.statespace.innovations import Innovations

CHECKED_ROWS = 10_000


class _Stayed(Fit):
    @functools.cached_property
    def step(self) -> Tensor:
        return 0 * self.point.model.theta()


def with_checked_step(fit: Fit) -> Fit:
    """A step that gains next to nothing is still long in a constant that the data hardly determine.
    If the model is not linear in that constant it lands anywhere, and is then not taken."""
    if all(function.linear for function in fit.model.sde.functions()):
        return fit
    some = fit.likelihood.on(fit.tracks.some(CHECKED_ROWS, 500))
    before, after = (
        Innovations.of(some, model, fit.point.discretisation)
        for model in (fit.prior.model, fit.model)
    )
    rise = (after.loss - before.loss)[before.counted & after.counted].sum()
    slack = (1 + fit.effective_dof) * fit.point.dispersions.max()
    if rise <= slack and after.counted.sum() >= 0.99 * before.counted.sum():
        return fit
    return _Stayed(*(getattr(fit, field.name) for field in fields(fit)))
