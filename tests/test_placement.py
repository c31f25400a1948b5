"""`device=cuda` without a GPU: CPU tensors are labelled as being on one, and mixing is refused."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from cases import Crowd, network
from helpers import recorded
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import sdeid

GPU = torch.device("cuda", 0)
MAY_MIX = {"to", "copy_", "expand_as", "view_as"}


def is_gpu(value):
    if isinstance(value, torch.Tensor):
        return getattr(value, "labelled", False)
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PretendedGPU(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu") and is_gpu(args[0]):
            return GPU if func.__self__.__name__ == "device" else False
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        there = any(map(is_gpu, tensors))
        if name in ("__getitem__", "__setitem__") and is_gpu(args[0]):
            tensors = [args[0]]  # indices, and values to store, may come from the CPU
        if there and name not in MAY_MIX and any(t.ndim and not is_gpu(t) for t in tensors):
            raise RuntimeError(f"{name} mixes devices")
        if there and name in ("numpy", "__array__"):
            raise RuntimeError("a GPU tensor goes to NumPy")
        places = [
            a
            for a in (*args[1:], kwargs.get("device"))
            if name == "to" or a is kwargs.get("device")
        ]
        places = [place for place in places if isinstance(place, str | torch.device | torch.Tensor)]
        if places or name == "cpu":
            there = any(map(is_gpu, places))
            args = [a if torch.is_tensor(a) or not is_gpu(a) else "cpu" for a in args]
            kwargs |= {"device": "cpu"} if kwargs.get("device") else {}
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and there != is_gpu(args[0]):
            result = result.clone()
        for value in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
            if torch.is_tensor(value):
                value.labelled = there
        return result


@pytest.fixture
def pretended(monkeypatch):
    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1e10, 1e10))
    with PretendedGPU():
        yield


def test_the_pretence_refuses_a_mix(pretended):
    with pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert (torch.ones(2).to("cuda") * 2).cpu().numpy().sum() == 4


@pytest.mark.parametrize(
    "options",
    [
        "system=pendulum learner=likelihood",
        "system=grazing learner=spinode sampler=variance sampler.budget=10",
        "system=pendulum learner=transition sampler.budget=30",
        "data=well_noisy.csv model=smooth",
    ],
)
def test_every_tensor_is_where_it_should_be(sdeid_command, tmp_path, pretended, options):
    if options.startswith("data="):
        file = options.split()[0][5:]
        recorded(file[:-4], tracks=2, points=600)[1].to_csv(tmp_path / file, index=False)
    run = sdeid_command(*options.split(), "device=cuda", "preset=smoke", "plots=false")
    assert run.code == 0, run.text
    assert run.metrics["misfit"] < 5


@pytest.mark.parametrize("interacting", [False, True])
def test_many_units_are_fitted_where_they_should_be(pretended, interacting):
    case = Crowd(size=10, frames=200) if interacting else replace(network(13), tracks=4, points=300)
    table = pd.DataFrame(case.simulate(0).table)
    table.iloc[50, -1] = None
    assert sdeid.fit(table, interacting=interacting, device="cuda").summary["misfit"] < 1.1
