"""Which entries of a large G vary with the state."""

from dataclasses import replace

from sdeid.chance import chi_squared_tail
from sdeid.learners.penalised import MOST_JOINT_ROWS
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.smooth import Series

SIGNIFICANCE = 0.01  # for each entry


def with_constant_entries(noise: Regression, model: FittedSDE) -> tuple[FittedSDE, list[int]]:
    """The model with a constant for each entry that is not shown to vary, and those entries' rows.

    A series has four settings a variable. Tuned on noise alone, they keep dozens of terms, in each
    of dozens of entries. So Rao's score test sets a constant against each first term φ of a series:
    (Σ w r φ)² / Σ w φ² is χ² with one degree of freedom, where r and φ are centred.
    It costs one evaluation of those terms.
    """
    functions = [f for f in model.noise_functions if isinstance(f, Series)]
    if len(functions) <= MOST_JOINT_ROWS or model.structure.hamiltonian:
        return model, []
    first = replace(model, noise_functions=(functions[0].restarted(),))
    terms = first.jacobian(noise.points, noise.weights, "noise")[0].values[:, 0, 1:]
    constant = []
    for row, (target, w) in enumerate(zip(noise.targets[0], 1 / noise.variances[0].T, strict=True)):
        r, phi = (values - w @ values / w.sum() for values in (target, terms))
        level = (w * r.square()).mean().clamp(1e-300, 1)  # the noise may be overrated
        scores = ((w * r) @ phi).square() / (w @ phi.square()) / level
        if chi_squared_tail(scores, 1) > SIGNIFICANCE:
            functions[row] = functions[row].constant()
            constant.append(row)
        elif len(functions[row].theta) == 1:
            functions[row] = functions[row].restarted()
    return model.with_functions(list(functions), "noise"), constant
