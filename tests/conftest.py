import json
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

from sdeid.runner.cli import main

torch.set_num_threads(1)  # the tests themselves run side by side


class Outcome(NamedTuple):
    code: object
    text: str
    folder: object

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())


@pytest.fixture
def sdeid_command(tmp_path, monkeypatch, capsys):
    """Run the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sdeid", *map(str, arguments)])
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        last = out.strip().splitlines()[-1:] or [""]
        message = code if isinstance(code, str) else ""
        return Outcome(code, out + err + message, tmp_path / last[0])

    return run


@pytest.fixture(scope="session")
def kubo_run(tmp_path_factory):
    """The headline command at full size, as a user runs it."""
    folder = tmp_path_factory.mktemp("kubo") / "run"
    command = [sys.executable, "-m", "sdeid", "system=kubo", "learner=gauss3"]
    done = subprocess.run([*command, f"hydra.run.dir={folder}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Outcome(0, done.stdout, folder)
