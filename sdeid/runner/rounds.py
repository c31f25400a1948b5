"""The files of a run that works in rounds, and taking that run up again after its last round."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sdeid.errors import SdeidError
from sdeid.models.fitted import FittedSDE
from sdeid.report.view import Trace
from sdeid.result.storage import load_model, save_model
from sdeid.runner.record import CHECKPOINT_FILE, Record, log
from sdeid.sampling.loop import Position, Round
from sdeid.saving import write_whole
from sdeid.sde.base import SDE
from sdeid.sde.boxes import place

ROUNDS_FILE = "rounds.csv"
LARGE_POSTERIOR = 1e6  # bytes


class Rounds:
    def __init__(
        self, record: Record, system: SDE, errors: Callable[[SDE], dict[str, float]]
    ) -> None:
        self._record, self._system, self._errors = record, system, errors
        self._rows: list[dict[str, Any]] = []
        self._starts: list[dict[str, Any]] = []
        self._cumulative = torch.zeros(())
        self._large: FittedSDE | None = None  # the checkpoint's model, if its posterior is large

    def add(self, done: Round) -> None:
        situation, variables = done.situation, self._system.structure.variables
        self._cumulative = self._cumulative + situation.residual
        residual = float(situation.residual.square().mean().sqrt())
        row = {"round": done.number, "n_starts": done.starts, "residual": residual}
        self._rows.append(row | self._errors(situation.model))
        self._starts += [
            {"round": done.number, **dict(zip(variables, start, strict=True))}
            for start in done.added.T.tolist()
        ]
        self._save(done.number, situation.model)
        self._record.write_rows(ROUNDS_FILE, self._rows)
        self._record.write_rows("starts.csv", self._starts)

    def trace(self, last: Round) -> Trace:
        starts = place(last.situation.box, last.situation.starts)
        return Trace(self._rows, starts, last.situation.points, self._cumulative)

    def checkpoint(self, position: Position) -> None:
        """One file, written after the round's others, so that it always tells of a whole round."""
        content = {
            "picks": [picks.tolist() for picks in position.picks],
            "generator": position.generator.numpy().tobytes().hex(),
            "rounds": self._rows,
            "starts": self._starts,
            "cumulative": self._cumulative.tolist(),
            "history": self._record.history,
            "seconds": self._record.seconds,
        }
        write_whole(self._record.folder / CHECKPOINT_FILE, json.dumps(content))
        self._supersede(len(position.picks) - 1, position.model)

    def resume(self, device: torch.device, modules: dict[str, Any]) -> Position | None:
        """Go back to the checkpoint, if there is one."""
        path = self._record.folder / CHECKPOINT_FILE
        if not path.exists():
            return None
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            picks = tuple(torch.tensor(picks, dtype=torch.float64) for picks in saved["picks"])
            generator = torch.tensor(list(bytes.fromhex(saved["generator"])), dtype=torch.uint8)
            model = load_model(self._model_file(len(picks) - 1), modules).model
            self._rows, self._starts = saved["rounds"], saved["starts"]
            self._cumulative = torch.tensor(saved["cumulative"], dtype=torch.float64)
            self._record.carry_over(saved["history"], saved["seconds"], model)
        except (ValueError, KeyError, TypeError):
            raise SdeidError(
                f"{path} or its round's model is damaged. Delete {path.name} to start over."
            ) from None
        log.info("resuming after round %d", len(picks) - 1)
        self._supersede(len(picks) - 1, model)
        return Position(picks, generator, model.to(device))

    def _supersede(self, number: int, model: FittedSDE) -> None:
        """Only the checkpoint's round needs its posterior, so a large one goes from the last's."""
        if self._large:
            self._save(number - 1, replace(self._large, posterior=None))
        is_large = model.posterior is not None and model.posterior.nbytes > LARGE_POSTERIOR
        self._large = model if is_large else None

    def _save(self, number: int, model: FittedSDE) -> None:
        path = self._model_file(number)
        path.parent.mkdir(exist_ok=True)
        save_model(model, path.parent, path.name)

    def _model_file(self, number: int) -> Path:
        return self._record.folder / "rounds" / f"{number:03}.safetensors"
