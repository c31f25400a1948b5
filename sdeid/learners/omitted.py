"""Terms that a fit dropped, with what the data say of them."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE
from sdeid.models.terms import Terms

Model = TypeVar("Model", bound=FittedSDE)


@dataclass(frozen=True, eq=False)
class OmittedTerms:
    """Selection sets a small term to zero, and with it its uncertainty. That would leave a weak
    rotation or a slight tilt out of every interval, so drawn models get these terms back.

    Their coefficients are Gaussian, and independent of the chosen terms' own errors.
    """

    terms: tuple[tuple[str, ...], ...]  # for each of the model's functions
    mean: Tensor  # (omitted,)
    covariance: Tensor
    links: Tensor  # (parameters, omitted): how the model's parameters make up for each term

    def added_to(self, model: Model, coefficients: Tensor) -> Model:
        moved = model.with_theta(model.theta() + self.links @ coefficients)
        pieces = coefficients.split([len(terms) for terms in self.terms])
        functions = [
            replace(f, library=f.library + terms, theta=torch.cat([f.theta, piece]))
            if isinstance(f, Terms)
            else f
            for f, terms, piece in zip(moved.functions(), self.terms, pieces, strict=True)
        ]
        return moved.with_functions(functions)
