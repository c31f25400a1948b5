"""The jobs of a sweep as one table: mean ± deviation over seeds."""

from collections.abc import Iterator

import pandas as pd

from sdeid.report.latex import tabular
from sdeid.report.tables import number

HEADLINE = (
    r"eps_h\d+|drift_error|covariance_error|rmse|\w+_rrmse|density_floor|held_out_score"
    r"|held_out_error|held_out_covariance_error|force_error|potential_error"
    r"|n_starts|n_observations|seconds"
)


class Summary:
    """`frame` has one row a job. Jobs that agree in `keys` differ only by seed."""

    def __init__(self, frame: pd.DataFrame, keys: list[str]) -> None:
        self.keys = keys
        first = list(dict.fromkeys([*keys, "seed", "status"]))
        rest = [name for name in frame if name not in (*first, "error")]
        ordered = frame.sort_values([*keys, "seed"], key=_natural_order, ignore_index=True)
        self.frame = ordered[[*first, *rest, "error"]]
        headline = frame.filter(regex=f"^({HEADLINE})$").dropna(axis=1, how="all")
        self.metrics = [str(name) for name in headline]

    def groups(self) -> Iterator[tuple[pd.Series, pd.DataFrame]]:
        """Each setting's first row, and all its jobs."""
        for _, jobs in self.frame.groupby(self.keys, sort=False, dropna=False):
            yield jobs.iloc[0], jobs

    def label(self, row: pd.Series, keys: list[str]) -> str:
        named = ("system", "learner", "sampler", "model", "preset")
        return ", ".join(str(row[k]) if k in named else f"{k}={row[k]}" for k in keys)

    def table(self) -> list[list[str]]:
        judged = ["problems"] if "problems" in self.frame else []
        rows = [[*self.keys, "finished", *self.metrics, *judged]]
        for row, jobs in self.groups():
            done = jobs[jobs["status"] == "finished"]
            current = (jobs["status"] != "outdated").sum()
            cells = [_spread(done[name].dropna()) for name in self.metrics]
            cells += ["; ".join(done[name].dropna().unique()) for name in judged]
            rows.append([*map(str, row[self.keys]), f"{len(done)}/{current}", *cells])
        return rows

    def statistics(self) -> pd.DataFrame:
        """The same as numbers: each metric's mean and its sample deviation, a row a setting."""
        rows = []
        for row, jobs in self.groups():
            done = jobs[jobs["status"] == "finished"]
            rows.append({**row[self.keys], "finished": len(done)})
            for name in self.metrics:
                rows[-1] |= {f"{name}_mean": done[name].mean(), f"{name}_sd": done[name].std()}
        return pd.DataFrame(rows)

    def latex(self) -> str:
        first = len(self.keys) + 1
        return tabular(self.table(), range(first, first + len(self.metrics)))


def _natural_order(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers if numbers.notna().all() else column.astype(str)


def _spread(values: pd.Series) -> str:
    if values.empty:
        return ""
    if values.nunique() > 1:
        return f"{values.mean():.3g} ± {values.std():.2g}"
    value = float(values.iloc[0])
    return number(int(value) if value.is_integer() else value)
