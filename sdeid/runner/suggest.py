"""`mode=suggest`: one round of an adaptive sampler, for someone with a rig."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.measurements import Measurements
from sdeid.errors import SdeidError, require_count, unknown
from sdeid.learners.equations import Progress
from sdeid.models.build import bounding_box
from sdeid.runner.assessing import result_of
from sdeid.runner.fitting import Fitting, fit_measurements
from sdeid.runner.plan import Subject
from sdeid.runner.record import Record
from sdeid.runner.reporting import Figures, report
from sdeid.runner.schema import Config
from sdeid.sampling.base import FixedSampler, Sampler
from sdeid.sampling.situation import Situation, candidate_set
from sdeid.sde.boxes import place
from sdeid.sde.definition import read_box
from sdeid.sde.structure import TIME
from sdeid.sde.time_scale import pace

STARTS_FILE = "next_starts.csv"
MOST_STARTS = 2000  # of those taken, that the sampler is shown
SPACED = {1: 25, 2: 144, 3: 1600}  # candidates, few enough that neighbours differ on a rig
USUAL_BATCH = 20  # at most, unless sampler.batch says otherwise


def check_sampler(sampler: Sampler, subject: Subject | None) -> None:
    if isinstance(sampler, FixedSampler):
        raise SdeidError("mode=suggest needs an adaptive sampler. Use variance, rmas, rad or rar.")
    if sampler.withheld or (sampler.residual == "truth" and not (subject and subject.has_truth)):
        raise SdeidError("With data there is no true residual. Use sampler.residual=data.")


def suggest(
    config: Config,
    fitting: Fitting,
    sampler: Sampler,
    data: Measurements,
    subject: Subject | None,
    record: Record,
) -> dict[str, Any]:
    ranges = (config.system["domain"] if subject else {}) | (config.domain or {})
    variables, seen = (
        data.structure.variables,
        data.tracks.points(slice(None), data.structure.timed),
    )
    if strays := set(ranges) - {TIME, *variables, *data.structure.with_velocities().variables}:
        raise unknown("variable in domain", min(strays), variables)
    spans = dict(zip(variables, bounding_box(seen).T.tolist(), strict=True))
    domain = read_box(spans | {k: v for k, v in ranges.items() if k in spans}, variables, "domain")
    with record.stage("fit"):
        training = replace(fitting.training, report=record.note, domain=domain)
        fit = fit_measurements(replace(fitting, training=training), data, final=False)
        record.model = result = result_of(fit, data)
        record.save()

    with record.stage("sample"):
        names = fit.model.structure.variables  # with the velocities, if the model has them
        own = dict(zip(names, fit.model.box.T.tolist(), strict=True))
        box = read_box(own | ranges, names, "domain")
        wanted = sampler.batch or (
            "sampler.budget" in record.labels["overrides"] and sampler.budget
        )
        truth = subject.system if subject and sampler.residual == "truth" else None
        situation = replace(_situation(data, fit, box, wanted or None, config.seed), truth=truth)
        picks = place(box, replace(sampler, batch=situation.room).next(situation))
    rows = [dict(zip(names, pick, strict=True)) for pick in picks.T.tolist()]
    record.write_rows(STARTS_FILE, rows)
    residual = float(situation.residual.square().mean().sqrt())
    metrics = {"next_starts": rows, "residual": residual}
    if loose := ", ".join(name for name in names if name not in ranges):
        notes = [*data.notes, f"domain has no range for {loose}; the data's is used."]
        result = result_of(fit, replace(data, notes=notes))
    record.result = result

    def figures() -> Figures:
        from sdeid.report.history import suggestion_figure

        labels = [data.labels.get(name, name) for name in names]
        yield "suggestion", suggestion_figure(situation, picks, labels)

    report(config, record, metrics, figures)
    return metrics


def _situation(
    data: Measurements, fit: Progress, box: Tensor, batch: int | None, seed: int
) -> Situation:
    """As if the tracks' distinct beginnings had been a simulated loop's starts."""
    tracks, names, timed = data.tracks, fit.model.structure.variables, fit.model.structure.timed
    starts = tracks.beginnings(timed).T.nan_to_num().unique(dim=0)
    paths, starts = tracks.starts // len(starts), starts[:: 1 + len(starts) // MOST_STARTS]
    count, points = len(starts), starts.new_zeros(len(names), len(starts))
    points[[names.index(name) for name in replace(data.structure, timed=timed).variables]] = (
        starts.T
    )
    batch = batch or min(USUAL_BATCH, max(4, count // 5))
    require_count("sampler.batch", batch, most=MOST_STARTS)
    # After about one time scale a track no longer depends on its start.
    duration = min(float(tracks.steps.sum()) / tracks.starts, 1 / pace(fit.model, points))
    generator, least = torch.Generator().manual_seed(seed + count), SPACED[min(len(names), 3)]
    candidates = candidate_set(len(names), min(count, 200) + batch, generator, least)
    taken = (points - box[0, :, None]) / box.diff(dim=0).T
    return Situation(box, Design(count + batch, paths, duration), taken, candidates, fit, generator)
