"""When a design grades its horizons or pairs its starts, and the record of what was chosen."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.observe import horizons
from sdeid.errors import SdeidError
from sdeid.optim.adam import Adam
from sdeid.runner.fitting import Fitting
from sdeid.sampling.base import Sampler
from sdeid.sampling.graded import Graded
from sdeid.sampling.uniform import Uniform
from sdeid.sde.base import SDE
from sdeid.sde.black_box import BlackBox
from sdeid.sde.boxes import free_variables, place, volume_points
from sdeid.sde.noise_rank import noises_are_confounded
from sdeid.sde.time_scale import local_rates

STIFF = 3.0  # so many time scales of some point within the horizon are beyond a rule of few nodes
PROBES = 1024


def with_options(
    design: Design,
    chosen: dict[str, Any],
    system: SDE,
    natural: bool,
    fitting: Fitting,
    sampler: Sampler,
) -> Design:
    """Switch on what the system calls for, unless the user has chosen or something is in the way.

    A horizon is `natural` if nobody gave one. Only then is it graded unasked.
    """
    if isinstance(system, BlackBox):
        return design
    graded = natural and _is_stiff(system, design.horizon)
    wanted = {"common_noise": noises_are_confounded(system), "graded": graded}
    for option in wanted:
        trial = replace(design, **{option: True})  # type: ignore[arg-type]
        if wanted[option] and option not in chosen:
            design = design if _obstacle(trial, system, fitting, sampler) else trial
    return design


def suited_sampler(sampler: Sampler, design: Design, system: SDE) -> Sampler:
    """Uniform starts in rounds stay uniform, since they are the adaptive samplers' baseline."""
    if not design.graded or type(sampler) is not Uniform or sampler.initial or sampler.threshold:
        return sampler
    return Graded(
        **vars(sampler), horizons=lambda unit: horizons(system, place(system.box, unit), design)
    )


def check_options(
    design: Design, system: SDE, fitting: Fitting, sampler: Sampler, mode: str
) -> None:
    for option in _options(design):
        need = "mode=train" if mode != "train" else _obstacle(design, system, fitting, sampler)
        if need:
            raise SdeidError(f"design.{option} needs {need}. Change that, or leave it out.")


def design_metrics(design: Design, system: SDE, starts: Tensor) -> dict[str, Any]:
    counts = sorted(Counter(horizons(system, starts, design).tolist()).items(), reverse=True)
    return {
        "paths": design.paths,
        "horizons": [{"horizon": horizon, "starts": count} for horizon, count in counts],
        "fractions": sorted(set(design.fractions)),
        "common_noise": design.common_noise,
    }


def _is_stiff(system: SDE, horizon: float) -> bool:
    rates = local_rates(system, volume_points(system.box, PROBES)).nan_to_num(0, 0)
    return bool(rates.max() * horizon > STIFF)


def _options(design: Design) -> list[str]:
    return [option for option in ("common_noise", "graded") if getattr(design, option)]


def _obstacle(design: Design, system: SDE, fitting: Fitting, sampler: Sampler) -> str | None:
    """What the design's options need, and do not have."""
    if isinstance(system, BlackBox):
        return "a system of formulas"
    if not fitting.learner.uses.issuperset(_options(design)):
        return "a quadrature learner, such as gauss3"
    if isinstance(fitting.training.optimizer, Adam):
        return "optimizer=lm"
    if not design.common_noise:
        return None
    structure, variables = fitting.learner.assumed(system.structure), free_variables(system.box)
    if not (structure.hamiltonian and structure.noises):
        return "noise Hamiltonians to fit"
    if design.graded:
        return "design.graded=false"
    if design.noise or design.perturbation:
        return "data without design.noise and design.perturbation"
    if sampler.first_count(variables, design.starts) < design.starts:
        return "all the starts in one round, as from sampler=uniform"
    count = sampler.first(variables, design.starts, torch.Generator()).shape[1]
    return "an even number of starts, and at least 8" if count % 2 or count < 8 else None
