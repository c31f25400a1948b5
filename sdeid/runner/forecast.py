"""`mode=forecast`: the future of each track, as bands, paths and a fan chart."""

from typing import Any

import numpy as np

from sdeid.analysis.outlook import LEVELS, Outlook, usual_horizon
from sdeid.data.measurements import Measurements
from sdeid.errors import require_count, require_positive
from sdeid.result.result import Result
from sdeid.runner.record import Record
from sdeid.runner.reporting import Figures
from sdeid.runner.schema import Config
from sdeid.saving import write_table
from sdeid.sde import formulas
from sdeid.sde.clock import SECONDS

WRITTEN_PATHS = 1000  # over all the tracks


class Forecast:
    """It checks its keys when it is made, and so before any fit."""

    def __init__(self, config: Config, data: Measurements) -> None:
        horizon = config.horizon
        if isinstance(horizon, str):
            horizon = float(formulas.parse(horizon, {}, "horizon"))
        self.horizon = usual_horizon(data.tracks) if horizon is None else horizon
        require_positive("horizon", self.horizon)
        require_count("paths", config.paths, least=2, most=10**6)
        self.config, self.data = config, data
        self.last: Outlook | None = None

    def write(self, result: Result, record: Record) -> dict[str, Any]:
        import pandas as pd  # late: a simulation need not import it

        tracks, states, bands, paths = self.data.tracks, result.recorded.states, [], []
        assert tracks.ids is not None
        kept = min(self.config.paths, max(1, WRITTEN_PATHS // tracks.starts))
        with record.stage("forecast"):
            for k, name in enumerate(tracks.ids):
                keys = self.horizon, self.config.paths, self.config.seed + k
                self.last = outlook = Outlook.of(result.forecaster, tracks, k, *keys)
                times = outlook.times.numpy()
                columns: dict[str, Any] = {}
                for j, state in enumerate(states):
                    columns[f"{state}_mean"] = outlook.draws[..., j].nanmean(1).numpy()
                    for level, values in zip(LEVELS, outlook.quantiles[..., j], strict=True):
                        columns[f"{state}_{level:02}"] = values.numpy()
                if self.data.dated:
                    seconds = times * SECONDS[self.data.structure.time_unit]
                    columns = {"date": pd.to_datetime(seconds.round(3), unit="s")} | columns
                bands.append(pd.DataFrame({"track": name, "t": times, **columns}))
                labels = {"track": name, "path": np.arange(kept).repeat(len(times))}
                values = outlook.draws[:, :kept].transpose(0, 1).flatten(0, 1).numpy()
                frames = (
                    pd.DataFrame(labels | {"t": np.tile(times, kept)}),
                    pd.DataFrame(values, columns=states),
                )
                paths.append(pd.concat(frames, axis=1))
        with record.stage("write"):
            write_table(pd.concat(bands, ignore_index=True), record.folder / "forecast.csv")
            write_table(pd.concat(paths, ignore_index=True), record.folder / "paths.csv")
        return {"horizon": self.horizon}

    def figures(self, result: Result) -> Figures:
        from sdeid.figures.forecast import forecast_figure
        from sdeid.figures.scene import Evidence, Scene

        evidence = Evidence(self.data, result.forecaster, outlook=self.last)
        if figure := forecast_figure(Scene(result, evidence)):
            yield "forecast", figure
