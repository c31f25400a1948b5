"""Every command and Python example in the manual runs, at smoke size."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import api
import gallery
import numpy as np
import pandas as pd
import pytest
from cases import Crowd, network
from helpers import recorded

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN = re.compile(r"outputs/<date>/<run>")


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.stem, block) for page in PAGES for block in pattern.findall(page.read_text())]


def commands():
    for page, block in blocks("sh"):
        for line in block.replace("\\\n", " ").splitlines():
            # Sweeps on a cluster and the experiments have tests of their own.
            if line.startswith("sdeid ") and not re.search("slurm|experiment=", line):
                yield pytest.param(shlex.split(line, comments=True)[1:], id=f"{page}: {line[6:60]}")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("manual")
    gallery.write_files(folder, share=0.05)
    well, orbits = (
        recorded("well_coarse", tracks=3)[1],
        recorded("hopf_large", tracks=2, points=500)[1],
    )
    well.to_csv(folder / "tracks.csv", index=False)
    orbits.to_csv(folder / "orbits.csv", index=False)
    spots = orbits.rename(columns={"track": "particle"}).assign(frame=np.tile(np.arange(500), 2))
    spots.drop(columns="t").to_csv(folder / "spots.csv", index=False)
    (1 + recorded("square_root", tracks=1)[1].x).rename("Price").to_csv(
        folder / "prices.csv", index=False
    )
    pd.DataFrame({"x": [3.0, 4.0], "D": [0.01, 0.1]}).to_csv(
        folder / "next_starts.csv", index=False
    )
    replace(network(13), tracks=1, points=300).simulate(0).write(folder / "network.csv")
    Crowd(size=10, frames=100).simulate(0).write(folder / "crowd.csv")
    (folder / "cells").mkdir()
    np.savetxt(folder / "cells/a.txt", well.x.to_numpy().reshape(30, -1))
    (folder / "my_conf/system").mkdir(parents=True)
    own = next(block for page, block in blocks("yaml") if page == "systems")
    for name in ("duffing", "my_system"):
        (folder / f"my_conf/system/{name}.yaml").write_text(own)
    toggle = next(block for _, block in blocks("yaml") if "simulator:" in block)
    (folder / "my_conf/system/toggle.yaml").write_text(toggle)
    for page, block in blocks("py"):
        (folder / {"systems": "my_rig.py", "learners": "my_nets.py"}[page]).write_text(block)
    samples = np.random.default_rng(0).normal([[2], [1.3], [1.1], [1]], 0.2, (4, 50)).ravel()
    snapshots = pd.DataFrame({"t": np.repeat([0, 0.2, 0.5, 1], 50), "x": samples})
    snapshots.to_csv(folder / "samples.csv", index=False)
    return folder


@pytest.fixture
def manual(examples, sdeid_command, tmp_path):
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)

    def with_run(text):
        if RUN.search(text) and not text.startswith("hydra.run.dir"):
            sdeid_command("data=tracks.csv", "plots=false", "hydra.run.dir=run")
        return RUN.sub("run", text)

    return with_run


@pytest.mark.parametrize("arguments", list(commands()))
def test_a_command_runs(manual, sdeid_command, arguments):
    arguments = [re.sub(r"range\(\d+\)", "range(1)", manual(argument)) for argument in arguments]
    run = sdeid_command(*arguments, "preset=smoke", "plots=false")
    assert run.code == 0, run.text


@pytest.mark.parametrize(("page", "code"), blocks("python"), ids=lambda text: text[:12])
def test_an_example_runs(manual, page, code):
    names = {}
    exec(manual(code), names)
    assert names["sde"].structure.states


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{target}#{anchor}"


def test_the_api_reference_is_that_of_the_docstrings():
    assert api.PAGE.read_text() == api.page(), "Run make api."
