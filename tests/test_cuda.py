import numpy as np
import pytest
import torch

import sdeid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("system=kubo learner=gauss3", 0.01),
        ("system=rational learner=gauss3", 0.02),
        ("system=coupled learner=simpson", 0.01),
        ("system=harmonic learner=shnn", 0.01),
        ("system=pendulum learner=kramers_moyal", 0.02),
        ("system=pendulum learner=likelihood", 0.05),
        ("system=grazing learner=spinode sampler=rmas", 0.05),
        ("system=rayleigh_vdp learner=spinode sampler=variance", 0.005),
        ("system=grazing learner=spinode preset=paper sampler=rad sampler.budget=12", 2),
        ("system=kubo learner=gauss2 preset=paper optimizer.epochs=20", 1.1),
        ("system=kubo learner=likelihood preset=paper optimizer.epochs=1", 1.1),
    ],
)
def test_a_fit_on_the_gpu_is_accurate_and_serves_both_devices(sdeid_command, options, limit):
    run = sdeid_command(*options.split(), "device=cuda")
    assert run.code == 0, run.text
    assert run.metrics["drift_error"] < limit
    sde = sdeid.load(run.folder)
    x = sde.box[:, : sde.structure.dimension] / 2
    np.testing.assert_allclose(sde.drift(x.cuda()).cpu(), sde.drift(x), atol=1e-9)
    assert sde.simulate(x.cuda(), [0, 0.1]).is_cuda
