"""A sweep's summary, built from its jobs' files so that it survives failures and interruptions."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from sdeid.report.summary import Summary
from sdeid.report.tables import print_table
from sdeid.result.storage import MODEL_FILE, load_model
from sdeid.runner.fingerprints import fingerprint
from sdeid.runner.folders import NoteFolders
from sdeid.runner.modules import TorchModel, targets
from sdeid.runner.plan import Subject, saved_config
from sdeid.runner.record import METRICS_FILE, read_metrics
from sdeid.runner.reporting import vector_formats
from sdeid.runner.rounds import ROUNDS_FILE
from sdeid.saving import write_table, write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_OVERLAID = 6
MAX_SYSTEMS = 6
NOT_STARTED = "not started"
OUTDATED = "outdated"


def summarise(folder: Path) -> int:
    """Write summary.csv, the tables and the plots. Return the number of unfinished jobs."""
    jobs = [
        read_metrics(path.parent) | {"folder": path.parent.name}
        for path in sorted(folder.glob(f"*/{METRICS_FILE}"))
    ]
    if not jobs:
        return 0
    jobs = [_without_results(job) if _is_outdated(job) else job for job in jobs]
    jobs += _never_started([job for job in jobs if job["status"] != OUTDATED])
    settings = pd.DataFrame([metrics.get("overrides", {}) for metrics in jobs])
    frame = pd.DataFrame(map(_row, jobs))
    settings = settings.drop(columns=frame.columns, errors="ignore")
    frame = pd.concat([settings, frame], axis=1)
    labels = ["system", "learner", "data", *settings.columns]
    varied = [key for key in labels if key in frame and frame[key].nunique(dropna=False) > 1]
    summary = Summary(frame, varied or ["learner"])
    write_table(summary.frame, folder / "summary.csv")
    write_table(summary.statistics(), folder / "table.csv")
    write_whole(folder / "table.tex", summary.latex())
    print_table(summary.table())
    if waiting := (frame["status"] == NOT_STARTED).sum():
        print(f"{waiting} job(s) never started.")

    finished = summary.frame[summary.frame["status"] == "finished"]
    names: Iterable[str] = finished.get("folder", [])  # a job that was skipped has none
    finished = finished.loc[[(folder / name / MODEL_FILE).exists() for name in names]]
    configs = [saved_config(folder / name) for name in finished.get("folder", [])]
    if configs and configs[0].get("sweep_plots"):
        from sdeid.report.page import write_report

        formats = sorted({kind for c in configs for kind in vector_formats(c.get("plot_formats"))})
        write_report(folder, "Sweep", summary.table(), _figures(folder, summary, finished), formats)
    print(folder.resolve())
    return int((~frame["status"].isin(["finished", OUTDATED])).sum())


def _is_outdated(job: dict[str, Any]) -> bool:
    """Files that have since been moved do not make a result wrong. Changed ones do."""
    return any(
        fingerprint(path) not in ("", old) for path, old in job.get("fingerprints", {}).items()
    )


def _without_results(job: dict[str, Any]) -> dict[str, Any]:
    labels = [
        key for key in ("system", "learner", "seed", "data", "overrides", "folder") if key in job
    ]
    return {key: job[key] for key in labels} | {
        "status": OUTDATED,
        "error": "Its files have changed.",
    }


def _never_started(jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    begun = {frozenset(job.get("overrides", {}).items()) for job in jobs}
    return [
        job | {"status": NOT_STARTED, "error": "The sweep stopped first.", "folder": None}
        for job in NoteFolders.planned
        if frozenset(job["overrides"].items()) not in begun
    ]


def _row(metrics: dict[str, Any]) -> dict[str, Any]:
    if metrics["status"] in ("running", "unknown"):
        metrics |= {"status": "unfinished", "error": "The job was stopped, or is still running."}
    figures = {key: value for key, value in metrics.items() if not isinstance(value, dict | list)}
    if "problems" in metrics:
        figures["problems"] = " ".join(metrics["problems"]) or "none"
    seconds = sum(metrics.get("seconds", {}).values())
    folder = figures.pop("folder")
    blank = {"learner": None, "seed": None, "error": None}
    return blank | figures | {"seconds": seconds, "folder": folder}


def _may_build(model: dict[str, Any]) -> bool:
    """Whether this command itself names every module in a job's saved configuration."""
    needed = targets([*TorchModel.named_in(model).specifications.values()])
    return set(needed) <= set(re.findall(r"[\w.]+", NoteFolders.named))


def _figures(
    folder: Path, summary: Summary, finished: pd.DataFrame
) -> Iterator[tuple[str, "Figure"]]:
    """The metrics; then, for each true system, the first seed of each setting laid over it."""
    from sdeid.report.comparison import Comparison
    from sdeid.report.sweep import metrics_figure, rounds_figure

    yield "metrics", metrics_figure(summary)
    if "n_rounds" in finished and (finished["n_rounds"] > 1).any():
        files = {name: folder / name / ROUNDS_FILE for name in finished["folder"]}
        rounds = {name: pd.read_csv(file) for name, file in files.items() if file.exists()}
        yield "rounds", rounds_figure(summary, rounds)
    groups: dict[str, list[Any]] = {}
    firsts = finished.drop_duplicates(summary.keys)
    configs = {index: saved_config(folder / name) for index, name in firsts["folder"].items()}
    for index, config in configs.items():
        has_truth = config["system"] and config["system"].get("simulator") is None
        if not has_truth or config.get("data") or not _may_build(config["model"]):
            continue
        truth = config["system"], config["evaluation"], config["design"].get("horizon")
        groups.setdefault(repr(truth), []).append(index)
    for number, indices in enumerate(list(groups.values())[:MAX_SYSTEMS], start=1):
        rows, config = firsts.loc[indices[:MAX_OVERLAID]], configs[indices[0]]
        differing = [key for key in summary.keys if rows[key].nunique(dropna=False) > 1]
        models = {
            summary.label(row, differing or ["learner"]): load_model(
                folder / row["folder"], TorchModel.named_in(configs[index]["model"]).for_loading()
            )
            for index, row in rows.iterrows()
        }
        subject = Subject.of(config["system"], config["evaluation"])
        shared = summary.label(rows.iloc[0], [key for key in summary.keys if key not in differing])
        comparison = Comparison(subject.system, dict(models), subject.view, config["seed"])
        for name, figure in comparison.figures():
            if len(groups) > 1:
                figure.supxlabel(shared)
            yield f"{name}-{number}" if len(groups) > 1 else name, figure
