"""An SDE with its time held fixed, or set on a range of times that it shares with another."""

import bisect
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.sde.base import SDE
from sdeid.sde.boxes import free_variables
from sdeid.sde.chains import Changes
from sdeid.sde.clock import as_times
from sdeid.sde.dynamics import Dynamics


class _View(SDE):
    """Evaluates another SDE, after dropping or appending the row of the time."""

    def __init__(self, sde: Dynamics, box: Tensor, time: float | None = None) -> None:
        self._sde, self._time, self.box = sde, time, box
        self.structure = replace(sde.structure, timed=time is None)
        self.default_method, self.latent = sde.default_method, sde.latent
        if isinstance(chain := sde.latent.chain, Changes) and time is not None:
            self._sde = sde.regimes[bisect.bisect_left(chain.times, time)]
            self.latent = self._sde.latent

    @property
    def regimes(self) -> tuple[Dynamics, ...]:
        if self.latent.regimes == 1:
            return (self,)
        return tuple(_View(regime, self.box, self._time) for regime in self._sde.regimes)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._sde.coefficients(self._own(points))

    def ito_drift(self, points: Tensor) -> Tensor:
        return self._sde.ito_drift(self._own(points))

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._sde.stratonovich(self._own(points))

    def energies(self, points: Tensor) -> Tensor:
        return self._sde.energies(self._own(points))

    def force_field(self, points: Tensor) -> Tensor:
        return self._sde.force_field(self._own(points))

    def potential_field(self, points: Tensor) -> Tensor:
        return self._sde.potential_field(self._own(points))

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        return self._sde.increment(x, self._own(u), h, dw, ito)

    def _own(self, rows: Tensor) -> Tensor:
        if self._time is not None:
            return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), self._time)])
        return rows if self._sde.structure.timed else rows[:-1]


def middle_time(sde: SDE) -> float:
    """The middle of a timed SDE's range of times."""
    return float(sde.box[:, -1].mean())


def analysis_time(sde: SDE, t: Any) -> Tensor | None:
    """The one time at which an analysis holds the SDE."""
    structure = sde.structure
    varies = structure.trend or structure.forcing or isinstance(sde.latent.chain, Changes)
    if t is None and structure.timed and not varies:
        t = middle_time(sde)
    elif t is None and structure.timed:
        t = middle_time(sde)
        message = (
            f"This SDE depends on time, and is frozen at t = {t:.10g}. Choose another with t=."
        )
        warnings.warn(message, stacklevel=4)
    time = None if t is None else as_times(t, sde.structure.time_unit)
    if time is not None and time.numel() != 1:
        raise SdeidError("An analysis holds the SDE at one time. Give a single t.")
    return time


def frozen(sde: SDE, t: Any = None) -> SDE:
    """The SDE with f and g held at their values at time `t`; an untimed one as it is."""
    if not sde.structure.timed:
        return sde
    time = analysis_time(sde, t)
    assert time is not None
    view = _View(sde, sde.box[:, :-1], float(time))
    scheduled = {name: float(formula(time)) for name, formula in sde.schedule.items()}
    view.structure = replace(view.structure, inputs=sde.structure.inputs | scheduled)
    return view


def comparable(true: SDE, *models: SDE) -> list[SDE]:
    """The same SDEs, all timed if any is, so that they take the same points.

    A true system with no range of times gets the one that the first timed model's data covered.
    """
    sdes = [true, *models]
    timed = [sde for sde in sdes if sde.structure.timed]
    if not timed:
        return sdes
    times = next((sde for sde in timed if _has_times(sde)), timed[0]).box[:, -1:]

    def over_times(sde: SDE) -> SDE:
        untimed = sde.box[:, :-1] if sde.structure.timed else sde.box
        return _View(sde, torch.cat([untimed, times], dim=1))

    return [sde if _has_times(sde) else over_times(sde) for sde in sdes]


def completed(region: Tensor, box: Tensor) -> Tensor:
    """The region, with the box's range of times if it has none of its own."""
    free = free_variables(region)
    return torch.cat([region[:, :free], box[:, free:]], dim=1)


def _has_times(sde: SDE) -> bool:
    return sde.structure.timed and bool(sde.box[1, -1] > sde.box[0, -1])
