"""Save and load models as one safetensors file: arrays, and a JSON description. No pickle."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.row_scores import RowScores
from sdeid.analysis.stable_states import StableState
from sdeid.analysis.verdict import Verdict
from sdeid.errors import SdeidError
from sdeid.learners.estimate import Estimate
from sdeid.learners.omitted import OmittedTerms
from sdeid.models.effects import Effect
from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.models.forced import ForcedModel
from sdeid.models.formula import Formula
from sdeid.models.hamiltonian import HamiltonianModel
from sdeid.models.midpoint import MidpointModel
from sdeid.models.mlp import Network
from sdeid.models.module import ModuleFunction
from sdeid.models.modules import with_modules
from sdeid.models.network import NetworkModel
from sdeid.models.particles import PairForce, ParticleModel
from sdeid.models.positive import PositiveModel
from sdeid.models.smooth import Series
from sdeid.models.stepped import Stepped
from sdeid.models.terms import Terms
from sdeid.optim.selector import Trial
from sdeid.result.migration import from_summary
from sdeid.result.result import Reading, Result
from sdeid.result.units import NetworkResult, ParticleResult, result_class
from sdeid.saving import write_whole
from sdeid.sde.chains import Changes, Populations, Switching, Volatility
from sdeid.sde.latent import Jumps, Latent
from sdeid.sde.structure import Structure
from sdeid.sde.walls import Wall
from sdeid.serialising import describe, rebuild
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.individuals import Covariates, Individuals, Spread
from sdeid.statespace.observation import (
    Clipping,
    EdgeBlur,
    FieldOfView,
    MeasurementNoise,
    ModelError,
    MotionBlur,
    ObservationModel,
    Rounding,
    RowErrors,
    VaryingNoise,
)
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.present import FilterSettings

FORMAT_VERSION = 5  # earlier ones lack fields that have defaults; 1 and 2 hold a bare model
MODEL_FILE = "model.safetensors"

# The only classes that a file can name. These names and their fields are the file format.
KINDS: dict[str, type] = {
    "structure": Structure,
    "wall": Wall,
    "hamiltonian": HamiltonianModel,
    "forced": ForcedModel,
    "midpoint": MidpointModel,
    "fields": FieldModel,
    "positive": PositiveModel,
    "sparse_network": NetworkModel,
    "particles": ParticleModel,
    "pair_force": PairForce,
    "series": Series,
    "stepped": Stepped,
    "network": Network,
    "module": ModuleFunction,
    "terms": Terms,
    "formula": Formula,
    "result": Result,
    "network_result": NetworkResult,
    "particle_result": ParticleResult,
    "reading": Reading,
    "estimate": Estimate,
    "omitted_terms": OmittedTerms,
    "filter_settings": FilterSettings,
    "discretisation": Discretisation,
    "trial": Trial,
    "observation": ObservationModel,
    "measurement_noise": MeasurementNoise,
    "model_error": ModelError,
    "varying_noise": VaryingNoise,
    "row_errors": RowErrors,
    "rounding": Rounding,
    "clipping": Clipping,
    "field_of_view": FieldOfView,
    "edge_blur": EdgeBlur,
    "motion_blur": MotionBlur,
    "outliers": Outliers,
    "latent": Latent,
    "jumps": Jumps,
    "switching": Switching,
    "populations": Populations,
    "changes": Changes,
    "volatility": Volatility,
    "effect": Effect,
    "covariates": Covariates,
    "individuals": Individuals,
    "spread": Spread,
    "assessment": Assessment,
    "row_scores": RowScores,
    "stable_state": StableState,
    "verdict": Verdict,
}


def save_model(model: Result | FittedSDE, folder: Path, name: str = MODEL_FILE) -> None:
    if not isinstance(model, Result | FittedSDE):
        raise SdeidError(
            f"A {type(model).__name__} is no fitted model. Save what sdeid.fit returns."
        )
    result = model if isinstance(model, Result) else result_class(model)(model)
    arrays: dict[str, Tensor] = {}
    description = json.dumps(describe(result, "result", arrays, KINDS))
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": description,
        "sha256": _digest(description, arrays),
    }
    write_whole(folder / name, safetensors.torch.save(arrays, metadata))


def load_model(
    run: str | PathLike[str], modules: Mapping[str, Any] | None = None, evaluated: bool = True
) -> Result:
    """`modules` are the caller's own modules or classes, by role, for a model that has any.
    One that will not be `evaluated` needs none."""
    path = Path(run).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise SdeidError(
            f"There is no saved model at {path}. Give the folder of a run that fitted one, "
            "such as outputs/<date>/<time>-<suffix>."
        )
    with _damage_worded(path):
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        version = int(metadata["format_version"])
    if version > FORMAT_VERSION:
        raise SdeidError(
            f"{path} has format version {version}, and this sdeid reads up to {FORMAT_VERSION}. "
            "Upgrade sdeid."
        )
    with _damage_worded(path):
        if metadata["sha256"] != _digest(metadata["model"], arrays):
            raise ValueError("its checksum does not match")
        description = json.loads(metadata["model"])
        summary = description["fields"].pop("summary", {"mapping": {}})["mapping"]
        result = rebuild(description, arrays, KINDS)
        result = result if version >= 3 else from_summary(result, summary)
        needs_modules = any(isinstance(f, ModuleFunction) for f in result.model.functions())
    if not evaluated:
        return result
    if needs_modules or modules:
        result = dataclasses.replace(result, model=with_modules(result.model, modules or {}))
    with _damage_worded(path):
        result.model.ito_drift(result.box.T)  # shapes that do not fit fail
    return result


@contextlib.contextmanager
def _damage_worded(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SdeidError(
            f"{path} is damaged or is not an sdeid model ({error}). Restore it, or fit again."
        ) from error


def _digest(description: str, arrays: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].numpy().tobytes())
    return digest.hexdigest()
