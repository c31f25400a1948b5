"""The parts of a run that differ for a simulator: its paths are kept, and there is no truth."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sdeid.analysis.held_out import HeldOut
from sdeid.data.cache import cached, read_observations
from sdeid.data.design import Design
from sdeid.data.moments import Moments
from sdeid.data.observe import Data, observe
from sdeid.runner.plan import Subject
from sdeid.runner.schema import Config
from sdeid.sampling.chebyshev import Chebyshev
from sdeid.sampling.situation import sobol_points
from sdeid.sampling.uniform import Uniform
from sdeid.sde.base import SDE
from sdeid.sde.black_box import BlackBox
from sdeid.sde.boxes import place

OBSERVATIONS = "observations"
HELD_OUT = "held_out"


def for_few_starts(sampler: dict[str, Any]) -> dict[str, Any]:
    """A simulator's starts are costly, so the default sampler gives way to one that wastes none."""
    usual, better = (f"{kind.__module__}.{kind.__name__}" for kind in (Uniform, Chebyshev))
    is_default = sampler.get("_target_") == usual and not sampler.get("initial")
    return sampler | {"_target_": better} if is_default else sampler


def observe_once(
    system: SDE, starts: Tensor, design: Design, seed: tuple[int, ...], folder: Path, name: str
) -> Data:
    def call() -> Data:
        return observe(system, starts, design, system.integrator(None, None), seed)

    return cached(_file(folder, name), starts, design, call)


class Judge:
    """Scores models of a simulator, all on the same held-out starts."""

    def __init__(self, config: Config, subject: Subject, folder: Path) -> None:
        """A saved run is scored on the paths that it kept, unless the command names a simulator."""
        system, self._seed, self._observed = subject.system, config.seed, None
        assert isinstance(system, BlackBox)
        self._box = system.box
        if not system.name:
            run = Path(str(config.run))
            if (path := _file(run if run.is_dir() else run.parent, HELD_OUT)).exists():
                self._observed = read_observations(path)[0]
        elif subject.held_out:
            paths = subject.design.paths if system.structure.noises else 1
            design = Design(subject.held_out, paths, subject.design.horizon, reduced=True)
            # Not the sampler's stream, or these would be its own first starts.
            generator = torch.Generator().manual_seed(config.seed + 2**31)
            starts = place(system.box, sobol_points(system.box.shape[1], design.starts, generator))
            seed = (config.seed, 0, 2)
            self._observed = observe_once(system, starts, design, seed, folder, HELD_OUT)

    def compare(self, model: SDE) -> HeldOut | None:
        if not isinstance(self._observed, Moments):
            return None
        return HeldOut.of(self._observed, model, self._box, self._seed)

    def errors(self, model: SDE) -> dict[str, Any]:
        return held_out.metrics() if (held_out := self.compare(model)) else {}


def _file(folder: Path, name: str) -> Path:
    return folder / OBSERVATIONS / f"{name}.safetensors"
