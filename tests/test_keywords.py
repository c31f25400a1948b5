"""`sdeid.fit` builds what the command line does, without its machinery."""

import subprocess
import sys

import numpy as np
import pytest
import yaml

import sdeid
from sdeid.runner.choices import LEARNERS, MODELS, build_families
from sdeid.runner.conf import CONF
from sdeid.runner.schema import component

PROGRAM = """
import sys, numpy, sdeid
sdeid.fit(numpy.random.default_rng(0).normal(size=200).cumsum(), 0.5)
print(sorted({"yaml", "hydra", "omegaconf"} & set(sys.modules)))
sdeid.system("rayleigh_vdp_printed")
print("hydra._internal" in sys.modules)
"""


def test_the_python_api_leaves_hydra_alone():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "False"], done.stderr


@pytest.mark.parametrize(("group", "names"), [("learner", LEARNERS), ("model", MODELS)])
def test_a_name_means_the_same_in_python_and_in_the_printed_configuration(
    sdeid_command, group, names
):
    # The command line names a module's class, where Python takes the module itself.
    assert set(names) == {file.stem for file in (CONF / group).glob("*.yaml")} - {"torch"}
    for name in names:
        keys = yaml.safe_load(sdeid_command(f"{group}={name}", "--cfg", "job").text)[group]
        built = tuple(
            component(k, group) for k in ([keys] if "_target_" in keys else keys.values())
        )
        assert built == ((LEARNERS[name],) if group == "learner" else build_families(name, {}))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"learner": "gaus3"}, "mean 'gauss3'"),
        ({"model": "spares"}, "mean 'sparse'"),
        ({"model": "smooth", "width": 8}, "Unknown key 'model.width'"),
        ({"degree": 2.5}, "model.degree cannot be 2.5"),
        ({"degree": True}, "not a whole number"),
        ({"degree": 99}, "from 0 to 9"),
        ({"terms": "tanh(x)"}, "not a list"),
        ({"drift": abs}, "model.drift cannot be"),
        ({"exposure": "long"}, "exposure cannot be 'long'"),
        ({"learner": "likelihood", "order": 2}, "order applies only"),
        ({"columns": {"tim": 0}}, "mean 'columns.time'"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "gpu"}, "Unknown device"),
    ],
    ids=str,
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        sdeid.fit(np.random.default_rng(0).normal(size=200).cumsum(), 0.5, **keywords)
