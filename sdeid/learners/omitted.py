"""Terms that a fit dropped, with what the data say of them."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE
from sdeid.models.terms import Terms
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.optim.subsets import Subset

DRAWS = 200
PENALTY = 1.5  # for each term; Akaike's is 1, and most candidates are idle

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

    def merged(self, model: FittedSDE, own: Tensor, coefficients: Tensor) -> Tensor:
        """Rows for the model's own parameters and for these terms, in the order of `added_to`."""
        chosen = own.split([len(function.theta) for function in model.functions()])
        pairs = zip(chosen, coefficients.split([len(terms) for terms in self.terms]), strict=True)
        return torch.cat([piece for pair in pairs for piece in pair])

    def averaged(self) -> Tensor:
        """Draws of the coefficients, (omitted, draws), averaged over which of the terms are real.

        A set of terms has the weight exp(gain − penalty) of Akaike's weights, whose penalty suits
        prediction where the selector's suits a short equation. Gibbs's sampler visits the sets.
        """
        precision, generator = inverse(self.covariance).numpy(), np.random.default_rng(0)
        score, count = precision @ self.mean.numpy(), len(self.mean)
        subset, draws = Subset(precision, score, np.zeros(count, bool)), np.zeros((count, DRAWS))
        for draw in draws.T:
            for k, chance in enumerate(generator.logistic(size=count)):
                if subset.gains()[k] + (PENALTY if subset.chosen[k] else -PENALTY) > chance:
                    subset.toggle(k)
            chosen = subset.chosen
            factor = np.linalg.cholesky(precision[chosen][:, chosen])
            whitened = np.linalg.solve(factor, score[chosen]) + generator.normal(size=chosen.sum())
            draw[chosen] = np.linalg.solve(factor.T, whitened)
        return torch.from_numpy(draws)
