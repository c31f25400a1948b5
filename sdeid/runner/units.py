"""When a recording is fitted as many units, and what such a fit cannot be asked."""

from sdeid.data.measurements import Measurements
from sdeid.errors import SdeidError
from sdeid.learners.base import Method, Training
from sdeid.learners.transition.learner import Transition
from sdeid.learners.transition.stated import AUTO
from sdeid.models.sparse import Sparse
from sdeid.result.units import NOT_FOR_NETWORKS, NOT_FOR_PARTICLES
from sdeid.runner.choices import TRANSITION_KEYS
from sdeid.sde.structure import MAX_DENSE, Structure

FEW_STATES = 10  # beyond which the filter takes many times as long as a network


def is_for_units(learner: Method, training: Training, data: Measurements) -> bool:
    """An option that needs the filter keeps a fit with it, as far as that can go."""
    structure = data.structure
    is_small = structure.dimension <= FEW_STATES and len(structure.variables) <= MAX_DENSE
    if is_small and not structure.interacting:
        return False
    stated = {key: getattr(learner, key, None) for key in sorted(TRANSITION_KEYS)}
    needs = {
        "this learner": not isinstance(learner, Transition),
        "this model": not isinstance(learner.suited(training).families[0], Sparse),
        "a Hamiltonian or a potential": structure != structure.plain,
        "walls": structure.walls,
        "noises": structure.noises != structure.dimension,
        "time in the equations": structure.timed,
        "columns.error": data.tracks.errors is not None,
        "columns.group": data.tracks.groups and not structure.interacting,
        "columns.inputs": structure.inputs and structure.interacting,
    }
    for key, value in stated.items():
        needs[key] = value not in (*AUTO, 0) and not (key in ("order", "regimes") and value == 1)
    need = next((name for name, is_needed in needs.items() if is_needed), None)
    if structure.interacting and need:
        raise SdeidError(
            f"interacting=true cannot be fitted with {need}. Leave out one of the two."
        )
    if structure.interacting and structure.dimension > 3:
        raise SdeidError(
            "A particle has up to three coordinates. Name them in columns.state=[...]."
        )
    if need and len(structure.variables) > MAX_DENSE:
        raise SdeidError(
            f"Over {MAX_DENSE} states and inputs are fitted as a sparse network, which cannot have "
            f"{need}. Leave that out, or choose fewer with columns.state=[...]."
        )
    return not need


def require_mode(mode: str, structure: Structure, of_units: bool) -> None:
    if structure.interacting and mode not in ("train", "evaluate"):
        raise SdeidError(NOT_FOR_PARTICLES)
    if of_units and mode in ("smooth", "suggest"):
        raise SdeidError(NOT_FOR_NETWORKS)
