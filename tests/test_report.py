import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import recorded
from matplotlib.ticker import FixedLocator

import sdeid
from sdeid.figures import style
from sdeid.report import analyses, history
from sdeid.report.comparison import Comparison
from sdeid.report.page import write_run_report
from sdeid.report.summary import Summary
from sdeid.report.sweep import metrics_figure, rounds_figure
from sdeid.report.view import Trace, View

LONG = "=cost in $ per $\\frac{unit <b>of a very long and winding column name</b> 温度 (µm)"


def check(figure):
    """Of a figure that has been drawn."""
    boxes = [legend.get_window_extent() for legend in figure.legends]
    for axes in figure.axes:
        if axes.get_label() != "<colorbar>":
            assert axes.get_xlabel()
            named_rows = isinstance(axes.yaxis.get_major_locator(), FixedLocator)
            assert axes.get_ylabel() or named_rows
            assert min(axes.bbox.size) > 60
        texts = (axes.xaxis.label, axes.yaxis.label, axes.title)
        boxes += [text.get_window_extent() for text in texts if text.get_text()]
    for box in boxes:
        assert figure.bbox.padded(1).count_contains(box.corners()) == 4
    assert not any(a.padded(-1).overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.fixture
def drawn(monkeypatch):
    """Every figure that is saved is checked, and kept."""
    figures, png = [], style.png

    def checked(figure):
        image = png(figure)
        check(figure)
        figures.append(figure)
        return image

    monkeypatch.setattr(style, "png", checked)
    with style.styled():
        yield figures


def test_long_names_fit_in_the_figures_of_a_file(sdeid_command, drawn, tmp_path):
    table = recorded("hopf_large", tracks=1, points=500)[1]
    table.rename(columns={"x": LONG, "y": "_" + "y" * 90}).to_csv(tmp_path / "a.csv", index=False)
    run = sdeid_command("data=a.csv", "model=sparse", "model.degree=1")
    assert run.code == 0, run.text
    assert len(drawn) == 6
    label = drawn[3].axes[0].get_xlabel().replace("\n", " ")
    assert label.startswith("=cost in $")
    assert label.endswith("(µm)")


def test_each_hamiltonian_is_shown_where_it_varies(drawn):
    true = sdeid.system("coupled")
    view = View(true.box / 2, true.box[1] / 4, 0.1, None)
    style.png(next(Comparison(true, {LONG: true}, view, 0).figures())[1])
    assert [axes.get_xlabel() for axes in drawn[0].axes[:9:3]] == ["p1", "p1", "p2"]


def test_figures_of_a_system_are_labelled_and_whole(drawn):
    true = sdeid.system("grazing")
    view = View(true.box, true.box.mean(0), 0.1, None)
    for _, figure in Comparison(true, {f"{k} {LONG}": true for k in range(6)}, view, 0).figures():
        style.png(figure)
    rounds = [{"n_starts": n, "rmse": 1 / n, "residual": 2 / n} for n in (4, 8)]
    style.png(history.sampling_figure(true, Trace(rounds, true.box.T, true.box.T, torch.ones(2))))
    style.png(history.loss_figure(["start", "drift", "refine"], [1e4, 10, 1]))
    density = SimpleNamespace(edges=[np.arange(3)] * 2, values=np.eye(2))
    findings = SimpleNamespace(
        frozen_at=None, escapes=[], scans=[], densities=[({"D": 0.1}, [density] * 2)]
    )
    style.png(dict(analyses.figures(findings, ("x", "y")))["stationary"])


def test_a_sweep_with_long_labels_keeps_room_for_its_panels(drawn):
    shared = {"system": "kubo", "seed": 0, "status": "finished", "error": None, "seconds": 1}
    jobs = [shared | {"data": f"{LONG}/{k}.csv", "folder": k, "rmse": 0.1, "m_h": 1} for k in "ab"]
    summary = Summary(pd.DataFrame(jobs), ["data"])
    style.png(metrics_figure(summary))
    style.png(rounds_figure(summary, {}))


def test_the_page_leads_with_the_finding_the_verdict_and_the_equation(tmp_path):
    kicks = np.random.default_rng(0).normal(size=3000)
    echoing = np.convolve(kicks - kicks.mean(), [1, 0, 0, 0.5]).cumsum()
    with pytest.warns(sdeid.FitWarning):
        sde = sdeid.fit(pd.DataFrame({"<b>": echoing}), 1, drift="a", diffusion="s")
    write_run_report(tmp_path, replace(sde, run=sde.run | {"data": "a.csv"}), [], "")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    parts = ["The model of ", "verdict doubt", "] = ", "D[", ", includes zero</td>", "&lt;b&gt;"]
    assert sorted(parts, key=page.index) == parts
    assert page.count("includes zero") == 1


def test_an_axis_factor_does_not_overprint_the_title():
    with style.styled():
        figure, axes = style.panels(1, 3)
        for panel in axes[0]:
            panel.set(ylim=(-1e-7, 1e-7), title="H0: |error|, a learner's name")
        style.png(figure)
        factor, title = panel.yaxis.get_offset_text(), panel.title
        assert factor.get_text()
        assert title.get_window_extent().y0 >= factor.get_window_extent().y1
