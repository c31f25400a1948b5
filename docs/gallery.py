"""Make the pictures of gallery.md and of the README: python docs/gallery.py

It simulates each file that gallery.md names, runs that page's own commands, and keeps the figure
that the page shows under each. The commands' output is printed, to check the page's numbers.
"""

import io
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import sdeid
from sdeid.figures import style
from sdeid.sde.definition import Definition
from sdeid.sde.system import System

DOCS = Path(__file__).resolve().parent
ENTRY = re.compile(r"```sh\n(sdeid .*)\n```\n\n!\[.*\]\(gallery/(\w+)-(\w+)\.png\)")
COLOURS = 48


def simulated(start, step, rows, tracks=1, seed=0, **system):
    """A table of paths of the system with these keys. `start` gives each state's first value."""
    domain = {name: [x - 2, x + 2] for name, x in start.items()}
    sde = System(Definition(states=list(start), domain=domain, **system))
    times = step * np.arange(rows)
    paths = sde.simulate([list(start.values())] * tracks, times, seed, None, "rk4_levy", step / 2)
    table = pd.DataFrame(paths.transpose(1, 0, 2).reshape(-1, len(start)), columns=list(start))
    table.insert(0, "t", np.tile(times, tracks))
    return table.assign(track=np.arange(tracks).repeat(rows)) if tracks > 1 else table


def beads(rows):
    """Each has a stiffness of its own, and the treated ones are 1.4 times as stiff."""
    treated = np.arange(24) % 2
    stiffness = 2 * 1.4**treated * np.exp(0.2 * np.random.default_rng(0).normal(size=24))
    trap = {"drift": ["-k*x"], "diffusion": [1], "inputs": {"k": 2}, "states": ["x"]}
    sde = System(Definition(domain={"x": [-2, 2], "k": [1, 5]}, **trap))
    times = 0.05 * np.arange(rows)
    paths = sde.simulate(np.zeros((24, 1)), times, u={"k": stiffness}, step=0.025)
    conditions = np.where(treated, "treated", "control").repeat(rows)
    columns = {"track": np.arange(24).repeat(rows), "t": np.tile(times, 24)}
    return pd.DataFrame(columns | {"x": paths.T.ravel(), "condition": conditions})


def write_files(folder, share=1.0):
    """With so large a share of their rows."""

    def rows(count):
        return round(share * count)

    wells = {"drift": ["x - x^3", "x - y"], "diffusion": [[0.5, 0], [0, 0.5]]}
    regimes = [{"diffusion": [0.4]}, {"diffusion": [1.5]}]
    switching = {"regimes": regimes, "switching": [[0, 0.1], [0.2, 0]]}
    swing = {"drift": ["v", "x - x^3 - 0.5*v"], "diffusion": [[0], [0.6]]}
    tables = {
        "signal": simulated({"x": 1}, 0.25, rows(6000), drift=["x - x^3"], diffusion=[0.6]),
        "wells": simulated({"x": 1, "y": 1}, 0.1, rows(4000), 8, **wells),
        "seasons": simulated(
            {"x": 0}, 1, rows(1200), drift=["-0.3*x + 0.5*sin(2*pi*t/12)"], diffusion=[0.35]
        ),
        "spells": simulated({"x": 0}, 0.1, rows(1500), 8, drift=["-0.5*x"], **switching),
        "positions": simulated({"x": 1, "v": 0}, 0.1, rows(4000), 2, **swing).drop(columns="v"),
        "decline": simulated(
            {"x": 1}, 0.1, rows(8500), drift=["1 - t/1000 - x^2"], diffusion=[0.15]
        ),
        "beads": beads(rows(1000)),
    }
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.6g")


def keep(image, name):
    """A short palette makes the file a third of its size."""
    small = image.convert("RGB").quantize(COLOURS, dither=Image.Dither.NONE)
    small.save(DOCS / "gallery" / f"{name}.png", optimize=True)


def opening_picture(folder):
    figures, halves = sdeid.fit(folder / "signal.csv").plot(), []
    for name, title in ("forecast", "The forecast"), ("landscape", "The landscape"):
        figure = figures[name]
        figure.legends.clear()
        figure.set_size_inches(4.4, 2.4)
        with style.styled():
            figure.axes[0].set_title(title)
            halves.append(np.asarray(Image.open(io.BytesIO(style.png(figure)))))
    keep(Image.fromarray(np.hstack(halves)), "opening")


def main():
    (DOCS / "gallery").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_files(folder)
        opening_picture(folder)
        for command, name, figure in ENTRY.findall((DOCS / "gallery.md").read_text("utf-8")):
            arguments = [sys.executable, "-m", *shlex.split(command), f"hydra.run.dir={name}"]
            subprocess.run(arguments, cwd=folder, check=True)
            keep(Image.open(folder / name / "plots" / f"{figure}.png"), f"{name}-{figure}")


if __name__ == "__main__":
    main()
