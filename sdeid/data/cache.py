"""Observations kept on disk, so that a costly simulator is never asked for them twice."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.moments import Moments
from sdeid.data.observe import Data
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.saving import write_whole
from sdeid.serialising import describe, rebuild

KINDS: dict[str, type] = {"tracks": Tracks, "moments": Moments, "design": Design}


def cached(path: Path, starts: Tensor, design: Design, observe: Callable[[], Data]) -> Data:
    """What the file holds, if it was observed from these starts by this design; or else afresh."""
    request = json.dumps([starts.tolist(), dataclasses.asdict(design)])
    if path.exists():
        data, saved = read_observations(path, starts.device)
        if saved == request:
            return data
    data = observe()
    arrays: dict[str, Tensor] = {}
    description = json.dumps(describe(data, "data", arrays, KINDS))
    arrays["request"] = torch.frombuffer(bytearray(request.encode()), dtype=torch.uint8)
    path.parent.mkdir(exist_ok=True)
    write_whole(path, safetensors.torch.save(arrays, {"data": description}))
    return data


def read_observations(path: Path, device: Any = "cpu") -> tuple[Data, str]:
    """The data, and the request that they answer."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = json.loads(file.metadata()["data"])
        arrays = safetensors.torch.load(path.read_bytes())
        request = arrays.pop("request").numpy().tobytes().decode()
        return rebuild(description, {k: v.to(device) for k, v in arrays.items()}, KINDS), request
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise SdeidError(f"{path} is damaged. Delete it to have it simulated again.") from None
