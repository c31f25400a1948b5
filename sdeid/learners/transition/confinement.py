"""Whether a fitted polynomial throws out paths that leave the data by a little."""

import torch

from sdeid.learners.transition.fit import Fit
from sdeid.models.sparse import degrees
from sdeid.models.terms import Terms
from sdeid.sde.boxes import contains
from sdeid.sde.simulation import Simulator, wiener
from sdeid.statespace.model import StateSpaceModel

PATHS = 2000
STEP, STEPS = 0.15, 80  # in the flow's usual time scale
FAR = 5.0  # widths of the data, beyond which a path has exploded


def of_lower_degree(model: StateSpaceModel) -> StateSpaceModel:
    """Without the drift's highest degree, in its terms and in its candidates."""
    structure, drift = model.sde.structure, model.sde.drift_functions
    terms = [f for f in drift if isinstance(f, Terms)]
    highest = max(k for f in terms for k in degrees(f.pruned(), structure))

    def lowered(terms: Terms) -> Terms:
        return terms.among(terms.theta.new_tensor(degrees(terms, structure)) < highest)

    functions = [lowered(f) if isinstance(f, Terms) else f for f in drift]
    return model.with_functions([*functions, *model.sde.noise_functions])


def explodes(fit: Fit) -> bool:
    """A truncated series turns outward just beyond the data, and its paths then reach infinity.

    The data reached their own edge about once. So the share of paths from that edge that explode
    is about the chance of an explosion within a record like this one. A model with a trend makes
    no claim to be confined, and neither does one of transients.
    """
    sde, tracks, rate = fit.model.pruned().sde, fit.tracks, fit.point.discretisation.rate
    structure, d, whole = sde.structure, sde.structure.dimension, fit.fitter.tracks
    terms = [f for f in sde.drift_functions if isinstance(f, Terms)]
    nonlinear = any(degree > 1 for f in terms for degree in degrees(f, structure))
    stationary = rate * whole.observations / whole.starts > STEP * STEPS
    if not (nonlinear and stationary and sde.noise_functions) or (
        structure.timed and structure.trend
    ):
        return False
    points, box = structure.wrapped(fit.support), sde.box.to(fit.support)[:, :d]
    centre, width = points[:d].median(1, keepdim=True).values, box.diff(dim=0).T
    offsets = (points[:d] - centre) / width
    offsets[[structure.states.index(name) for name in structure.angles]] = 0
    distances = offsets.norm(dim=0)
    far = torch.cat([points[:d] + width * offsets * FAR / (distances + 1e-9), points[d:]])
    if not ((sde.ito_drift(far) * offsets / width).sum(0) > 0).any():
        return False  # far away, the drift points inward all round

    edge = torch.cat([offsets.argmin(1), offsets.argmax(1), distances.topk(2 * d).indices])
    starts = points[:, edge.repeat(PATHS // len(edge))]
    step = STEP * tracks.usual_step / rate
    noise = wiener(structure.noises, starts, 0)
    *_, end = Simulator(sde.default_method, step).walk(sde, starts, [0, STEPS * step], noise)
    return not contains(box, structure.wrapped(end), slack=FAR).all()
