import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import random_points
from hypothesis import given, settings
from hypothesis import strategies as st

import sdeid
from sdeid.models.build import build_model
from sdeid.models.midpoint import MidpointModel
from sdeid.models.mlp import MLP
from sdeid.models.smooth import Smooth
from sdeid.result.result import Result
from sdeid.result.storage import MODEL_FILE, save_model
from sdeid.sde.base import SDE
from sdeid.sde.matrices import clipped_cholesky, outer
from sdeid.sde.structure import Structure

STRUCTURES = {
    "hamiltonian": Structure(("p", "q"), 1, hamiltonian=True),
    "two_noises": Structure(("a", "b", "x", "y"), 2, hamiltonian=True, inputs={"u": 0.5}),
    "plain": Structure(("x", "y"), 2),
    "known": Structure(("p", "q"), 1, known={"q": "p"}),
    "no_noise": Structure(("x",), 0),
}


def random_model(family, structure):
    generator = torch.Generator().manual_seed(0)
    ones = torch.ones(len(structure.variables)).double()
    box = torch.stack([-ones, 2 * ones.cumsum(0)])
    size = ones[: len(structure.unknown)]
    model = build_model(family, structure, box, size, size / 2, generator)
    return model.with_functions([f.randomised(generator) for f in model.functions()])


@pytest.fixture(params=[(f, s) for f in (Smooth(), MLP(5)) for s in STRUCTURES], ids=str)
def model(request):
    return random_model(request.param[0], STRUCTURES[request.param[1]])


@pytest.mark.parametrize("family", [Smooth(), MLP(5)], ids=str)
def test_derivatives_match_autograd(family):
    function = random_model(family, STRUCTURES["hamiltonian"]).drift_functions[0]
    x = random_points(function.box, 7).requires_grad_()
    for order in range(3):
        lower = function.derivatives(x, (order,))
        rows = [torch.autograd.grad(row.sum(), x, retain_graph=True)[0] for row in lower]
        torch.testing.assert_close(function.derivatives(x, (order + 1,)), torch.cat(rows))


@pytest.mark.parametrize("part", ["drift", "noise", "both"])
def test_jacobian_matches_autograd_ito_correction_included(model, part):
    if not model.functions(part):
        pytest.skip("no noise")
    points = random_points(model.box, 12).view(-1, 4, 3)
    weights = torch.tensor([0.2, 0.5, 0.3]).double()
    expected = torch.autograd.functional.jacobian(
        lambda theta: (model.with_theta(theta, part).kramers_moyal(points, part) @ weights).T,
        model.theta(part),
    )
    column = 0
    for rows, values in model.jacobian(points, weights, part):
        block = torch.zeros_like(expected[..., : values.shape[2]])
        block[:, rows] = values
        torch.testing.assert_close(block, expected[..., column : column + values.shape[2]])
        column += values.shape[2]
    assert column == expected.shape[2]


def test_functions_on_different_boxes_each_keep_their_own():
    model = random_model(Smooth(), STRUCTURES["plain"])
    points = random_points(model.box, 9)
    wider = [replace(f, box=2 * f.box) for f in model.drift_functions]
    mixed = model.with_functions(wider, "drift")
    expected = [mixed.kramers_moyal(points, "drift"), model.kramers_moyal(points, "noise")]
    torch.testing.assert_close(mixed.kramers_moyal(points), torch.cat(expected))


def test_ito_correction_matches_finite_differences():
    model = random_model(Smooth(), STRUCTURES["two_noises"])
    points = random_points(model.box, 9)
    torch.testing.assert_close(SDE.stratonovich(model, points)[0], model.stratonovich(points)[0])


def test_midpoint_drift_is_the_flow_of_its_corrected_hamiltonian():
    plain = random_model(MLP(5), Structure(("p", "q"), 0, hamiltonian=True))
    model = MidpointModel(plain.structure, plain.box, plain.drift_functions, (), 0.7)
    x = random_points(model.box, 5).T.requires_grad_()
    slope = torch.autograd.grad(model.hamiltonians(x).sum(), x)[0]
    torch.testing.assert_close(model.drift(x), torch.stack([-slope[:, 1], slope[:, 0]], dim=1))


def test_clipped_cholesky_keeps_good_matrices_and_repairs_others():
    g = torch.randn(4, 4, 200, generator=torch.Generator().manual_seed(0)).double()
    for good in (outer(g), outer(g[:, :2])):
        torch.testing.assert_close(outer(clipped_cholesky(good)), good, atol=1e-5, rtol=0)
    bad = g + g.transpose(0, 1)
    repaired = outer(clipped_cholesky(bad))
    torch.testing.assert_close(repaired.diagonal(), bad.diagonal().clamp_min(0))


def test_a_series_grows_only_linearly_outside_its_box():
    model = random_model(Smooth(), STRUCTURES["no_noise"])
    far = model.drift([[10.0], [20.0], [30.0]])[:, 0]
    assert far[2] - far[1] == pytest.approx(far[1] - far[0])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([Smooth(), MLP(5)]),
    st.sampled_from(list(STRUCTURES.values())),
    st.floats(allow_nan=False, allow_infinity=False),
    st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False) | st.lists(st.booleans())),
)
def test_saved_models_come_back_exactly(tmp_path_factory, family, structure, size, summary):
    model, folder = random_model(family, structure), tmp_path_factory.mktemp("saved")
    model = model.with_theta(size * model.theta().tanh())
    save_model(Result(model, run=summary), folder)
    loaded = sdeid.load(folder)
    x = random_points(model.box, 5).T[:, : structure.dimension].numpy()
    assert (loaded.structure, loaded.run) == (structure, summary)
    np.testing.assert_array_equal(loaded.drift(x), model.drift(x))
    np.testing.assert_array_equal(loaded.covariance(x), model.covariance(x))


def test_any_damage_to_a_file_is_noticed(tmp_path):
    model = random_model(MLP(3), STRUCTURES["hamiltonian"])
    save_model(model, tmp_path)
    path = tmp_path / MODEL_FILE
    whole = path.read_bytes()
    for damaged in (whole[:-9], b"", whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:]):
        path.write_bytes(damaged)
        with pytest.raises(sdeid.SdeidError, match="damaged"):
            sdeid.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    metadata = {"format_version": "99", "model": json.dumps({})}
    safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / MODEL_FILE, metadata)
    with pytest.raises(sdeid.SdeidError, match="Upgrade"):
        sdeid.load(tmp_path)
