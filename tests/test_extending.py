"""A learner or a sampler is one source file and one YAML file, in a user's own package."""

import sys

import pandas as pd
import pytest

SAMPLER = """
from dataclasses import dataclass

from sdeid.sampling.base import Sampler


@dataclass(frozen=True)
class Edge(Sampler):
    axis: int = 0

    def next(self, situation):
        scores = situation.candidates[self.axis].masked_fill(situation.taken, -1)
        return situation.candidates[:, scores.topk(self.next_count(situation)).indices]
"""
LEARNER = """
from dataclasses import dataclass

import torch

from sdeid.learners.base import Learner
from sdeid.learners.equations import Equations, Mismatch


@dataclass(frozen=True)
class Midpoint(Learner):
    share: float = 1.0

    def design(self, design, structure):
        return design.observed_at([self.share])

    def equations(self, data, structure):
        return MidpointEquations(data, structure, self.share * data.horizon)


class MidpointEquations(Equations):
    def __init__(self, data, structure, h):
        first, last = data.at([0, h]).mean(-1)
        self.structure, self.h, self.change = structure, h, last - first
        self.middle = data.with_inputs((first + last) / 2)
        self.points, self.weights = self.middle[..., None, None], first.new_tensor([h])
        self.items, self.points_an_item = data.starts, 1

    def sizes(self):
        return self.change.std(1), torch.zeros(len(self.change))

    def mismatch(self, model):
        spread = (1e-4 * self.change.std(1)).square().diag()[..., None].expand(-1, -1, self.items)
        return Mismatch(self.change - self.h * model.kramers_moyal(self.middle), spread, 1)

    def published_loss(self, model, items):
        rates = model.kramers_moyal(self.middle[:, items].float())
        return (self.change[:, items].float() / self.h - rates).square().sum()
"""
FILES = {
    "site/my_methods/__init__.py": "",
    "site/my_methods/edge.py": SAMPLER,
    "site/my_methods/midpoint.py": LEARNER,
    "my_conf/sampler/edge.yaml": "{_target_: my_methods.edge.Edge, budget: 12, axis: 0}",
    "my_conf/learner/my_midpoint.yaml": "{_target_: my_methods.midpoint.Midpoint, share: 0.1}",
}
OWN = ("--config-dir", "my_conf", "system=harmonic", "learner=my_midpoint", "plots=false")


@pytest.fixture(autouse=True)
def own_package(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    for name in [name for name in sys.modules if name.startswith("my_methods")]:
        del sys.modules[name]


def test_a_users_learner_fits_and_its_model_opens_without_the_package(sdeid_command, monkeypatch):
    run = sdeid_command(*OWN, "sampler.budget=50", "learner.share=0.05")
    assert run.code == 0, run.text
    assert run.metrics["drift_error"] < 0.01
    assert "Did you mean 'learner.share'" in sdeid_command(*OWN, "learner.shar=1").text
    monkeypatch.setitem(sys.modules, "my_methods.midpoint", None)  # importing it now fails
    again = sdeid_command("mode=evaluate", f"run={run.folder}", "plots=false")
    assert again.metrics["drift_error"] == run.metrics["drift_error"]


@pytest.mark.parametrize("learner", ["my_midpoint", "gauss3"])
def test_a_users_sampler_picks_the_starts_for_any_learner(sdeid_command, learner):
    run = sdeid_command(*OWN, f"learner={learner}", "sampler=edge", "sampler.axis=1")
    assert run.code == 0, run.text
    starts = pd.read_csv(run.folder / "starts.csv")
    assert list(starts["round"]) == [1] * 8 + [2, 2, 3, 3]
    assert list(starts.q[8:]) == [starts.q.max()] * 4
