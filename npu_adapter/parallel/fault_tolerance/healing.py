"""The state that one rank hands to its counterpart in a replica that has fallen behind."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError

_SHARD = "shard_of_dtensor"


class ReplicaState:
    """Only local shards travel: a DTensor's mesh names process groups of the other replica."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, others: Mapping[str, Any]
    ) -> None:
        self._model, self._optimizer, self._others = model, optimizer, others

    def state_dict(self) -> dict[str, Any]:
        state = {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}
        others = {name: other.state_dict() for name, other in self._others.items()}
        return {**torch_compat.map_only(DTensor, _packed, state), "others": others}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, theirs = self._model.state_dict(), state["model"]
        if different := sorted(own.keys() ^ theirs.keys()):
            raise _unlike(different[0])
        self._model.load_state_dict({n: _unpacked(theirs[n], own[n], n) for n in own})

        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        moments = {
            index: {name: _unpacked(v, parameters[index], name) for name, v in entry.items()}
            for index, entry in state["optimizer"]["state"].items()
        }
        self._optimizer.load_state_dict({**state["optimizer"], "state": moments})
        for name, other in self._others.items():
            other.load_state_dict(state["others"][name])


def _packed(tensor: DTensor) -> dict[str, Any]:
    return {
        _SHARD: torch_compat.local_shard(tensor).detach(),
        "placements": tensor.placements,
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        "mesh": tuple(tensor.device_mesh.shape),
    }


def _unpacked(value: Any, neighbour: Tensor, name: str) -> Any:
    """Put a shard on the mesh and the device of `neighbour`."""
    if not isinstance(value, dict) or _SHARD not in value:
        return value
    if not isinstance(neighbour, DTensor) or tuple(neighbour.device_mesh.shape) != value["mesh"]:
        raise _unlike(name)
    local = value[_SHARD].to(torch_compat.local_shard(neighbour).device)
    return torch_compat.dtensor_around(
        local, neighbour.device_mesh, value["placements"], value["shape"], value["stride"]
    )


def _unlike(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"this replica cannot heal from its peer, where {name} is absent or sharded differently. "
        "Give all replicas the same model and the same mesh."
    )
