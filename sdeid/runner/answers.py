"""The derived quantities of a run: those that its keys ask for, and those that come cheap."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.generator import MOST_STATES
from sdeid.analysis.regions import Region
from sdeid.analysis.uncertainty import Quantity
from sdeid.errors import SdeidError, is_number, unknown
from sdeid.result.result import Result
from sdeid.runner.record import Record, log
from sdeid.runner.schema import Config
from sdeid.saving import write_table
from sdeid.sde.boxes import grid
from sdeid.sde.clock import as_times
from sdeid.sde.structure import TIME, Structure
from sdeid.sde.views import middle_time

Metrics = dict[str, Any]
NAMES = ("potential", "barriers", "stable_states", "entropy_production", "tipping_time")
SIDES = {1: 201, 2: 61, 3: 21}  # of the grid in landscape.csv
QUICK_PARAMETERS = 16  # up to which a run gives a quantity unasked


@dataclass(frozen=True)
class Questions:
    """The keys of the same names."""

    quantities: Any = None
    source: str | None = None
    target: str | None = None
    before: Any = None
    at: dict[str, Any] | None = None

    @classmethod
    def of(cls, config: Config) -> Questions:
        return cls(*(getattr(config, key) for key in QUESTION_KEYS))

    def __post_init__(self) -> None:
        for name in self.named:
            if name not in NAMES:
                raise unknown("quantity", name, (*NAMES, "all", "false"))
        if self.source and not self.target:
            raise SdeidError('source needs a target, such as target="x > 1". Add it.')
        if self.target and not self.source and self.before is None:
            raise SdeidError("target needs source=<region>, or before=<time>. Add one.")

    @property
    def named(self) -> list[str]:
        if self.quantities in (None, True, False, "all", "auto"):
            return []
        return self.quantities if isinstance(self.quantities, list) else [self.quantities]

    def check(self, structure: Structure) -> None:
        """Before the fit, which may yet add velocities and the time to this structure."""
        states = replace(structure, inputs={}, timed=False)
        for role, text in (("source", self.source), ("target", self.target)):
            with contextlib.suppress(SdeidError):
                if text is None or Region.read(text, states, role):
                    continue
            Region.read(text, states.with_velocities(), role)
        for name, value in (self.at or {}).items():
            if name not in (*structure.inputs, TIME):
                raise unknown("name in at", name, (*structure.inputs, TIME))
            if name in structure.inputs and not is_number(value):
                raise SdeidError(f"at.{name} is {value!r}. Give it one number.")
            as_times(value, structure.time_unit)
        if self.before is not None:
            as_times(self.before, structure.time_unit)

    def answered(self, result: Result, record: Record, seed: int) -> tuple[Result, Metrics]:
        """What was asked for by name must succeed. The rest is left out where it does not apply."""
        every = self.quantities in (True, "all")
        offered = NAMES if every else [] if self.quantities is False else _quick(result)
        asked = [*self.named, *(["passage_time"] if self.source else [])]
        asked += [] if self.before is None else ["tipping_time", "tipping_chance"]
        if self.at and not result.structure.timed and "stable_states" not in asked:
            offered = [*offered, "stable_states"]
        answers = _Answers(self, result, record, seed)
        metrics: Metrics = {}
        for name in dict.fromkeys([*asked, *offered]):
            try:
                with _warnings_logged(every or name in asked):
                    metrics |= getattr(answers, name)()
            except SdeidError as error:
                if name in asked:
                    again = f"Ask again with mode=evaluate run={record.folder}"
                    raise SdeidError(f"{error} {again}" if record.model else str(error)) from None
                (log.warning if every else log.debug)("No %s: %s", name, error)
        held = answers.u | ({TIME: answers.t} if answers.frozen else {})
        if held and (metrics or asked or answers.result.assessment):
            metrics["held_at"] = held
        return answers.result, metrics


QUESTION_KEYS = [field.name for field in fields(Questions)]


def answer(config: Config, record: Record) -> Metrics:
    """The metrics of the record's result, which also takes on any stable states asked for."""
    assert record.result
    record.result, metrics = Questions.of(config).answered(record.result, record, config.seed)
    return metrics


def _quick(result: Result) -> list[str]:
    structure = result.structure
    if not result.assessment or result.parameter_uncertainty.rank > QUICK_PARAMETERS:
        return []
    if structure.timed:
        return ["tipping_time"] if structure.trend else []
    if structure.dimension > 1 or result.latent:
        return []
    return ["barriers", "entropy_production"] if structure.angles else ["barriers"]


@contextlib.contextmanager
def _warnings_logged(shown: bool) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        (log.warning if shown else log.debug)("%s", message)


class _Answers:
    """One method for each quantity, which returns its metrics."""

    def __init__(self, questions: Questions, result: Result, record: Record, seed: int) -> None:
        self.questions, self.result, self.record, self.seed = questions, result, record, seed
        at, structure = dict(questions.at or {}), result.structure
        self.start = None if TIME in structure.inputs else at.pop(TIME, None)
        self.u, self.t, self.frozen = structure.inputs | at, None, False
        if structure.timed:
            given = middle_time(result) if self.start is None else self.start
            self.t = float(as_times(given, structure.time_unit))

    def _held(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        value = method(*arguments, u=self.u, t=self.t, **options)
        self.frozen = self.t is not None
        return value

    def potential(self) -> Metrics:
        import pandas as pd  # late: few runs need it

        sde, asked = self.result, self.questions
        states = sde.structure.states
        shown = states if len(states) <= MOST_STATES else states[:2]
        x = grid(sde.box[:, : len(shown)], SIDES[len(shown)]).flatten(1).T.numpy()
        columns = {"potential": self._held(sde.potential, x, states=shown)}
        if shown == states:
            with contextlib.suppress(SdeidError):  # with jumps or no grid there is none
                currents = self._held(sde.current, x).T
                columns |= {f"current_{n}": j for n, j in zip(states, currents, strict=True)}
                if asked.source:
                    columns["committor"] = self._held(sde.committor, x, asked.source, asked.target)
        table = pd.DataFrame(np.column_stack([x, *columns.values()]), columns=[*shown, *columns])
        write_table(table, self.record.folder / "landscape.csv")
        return {}

    def barriers(self) -> Metrics:
        return {"barriers": [asdict(barrier) for barrier in self._held(self.result.barriers)]}

    def stable_states(self) -> Metrics:
        result = self.result
        states = self._held(result.stable_states, seed=self.seed)
        assessment = replace(result.assessment or Assessment(), stable_states=states)
        self.result = replace(result, assessment=assessment)
        return {}

    def passage_time(self) -> Metrics:
        regions = {"source": self.questions.source, "target": self.questions.target}
        time: Quantity = self._held(self.result.passage_time, **regions, seed=self.seed)
        rate = asdict(time.reciprocal())
        return {"passage_time": asdict(time) | regions, "transition_rate": rate}

    def entropy_production(self) -> Metrics:
        rate = self._held(self.result.entropy_production, seed=self.seed)
        return {"entropy_production": asdict(rate)}

    def tipping_time(self) -> Metrics:
        if not (self.result.structure.timed or "tipping_time" in self.questions.named):
            return {}
        time = self.result.tipping_time(u=self.u, t=self.start)
        return {"tipping_time": time and asdict(time)}

    def tipping_chance(self) -> Metrics:
        asked = self.questions
        chance = self.result.tipping_chance(
            asked.before, asked.target, u=self.u, t=self.start, seed=self.seed
        )
        return {"tipping_chance": asdict(chance) | {"before": asked.before, "target": asked.target}}
