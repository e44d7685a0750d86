"""The device mesh, and the views of it that data, parameters and losses use."""

from __future__ import annotations

import math

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from npu_adapter.errors import AdapterError, UnsupportedError
from npu_adapter.torch_compat import concatenate_meshes, flatten_mesh

# Outermost first: neighbouring ranks, which share a host, get the busiest dimension.
DIMENSIONS = ("pp", "dp_replicate", "dp_shard", "cp", "tp")


def build_mesh(
    *,
    pipeline: int = 1,
    replicate: int = 1,
    shard: int | None = None,
    context: int = 1,
    tensor: int = 1,
    device_type: str = "npu",
) -> DeviceMesh:
    """Arrange all ranks as ``pp``, ``dp_replicate``, ``dp_shard``, ``cp`` and ``tp``.

    Every rank calls this. By default `shard` takes the ranks that the others leave.
    """
    sizes = {
        "pipeline": pipeline,
        "replicate": replicate,
        "shard": 1 if shard is None else shard,
        "context": context,
        "tensor": tensor,
    }
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise UnsupportedError(f"{name}={size!r} cannot size a mesh. Use an integer from 1 up.")
    if not dist.is_initialized():
        raise AdapterError(
            "build_mesh needs a process group. First call torch.npu.set_device(local_rank) and "
            "torch.distributed.init_process_group('hccl')."
        )
    world, claimed = dist.get_world_size(), math.prod(sizes.values())
    if shard is None and world % claimed == 0:
        sizes["shard"] = world // claimed
    elif claimed != world:
        product = " x ".join(f"{name} {size}" for name, size in sizes.items())
        raise UnsupportedError(
            f"{product} makes {claimed} ranks, but the job has {world}. Change the sizes or the "
            "number of processes."
        )
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=DIMENSIONS)


def data_share(mesh: DeviceMesh) -> tuple[int, int]:
    """Return which share of the data this rank reads, and how many shares there are."""
    sizes = sizes_of(mesh)
    outer, inner = mesh.get_local_rank("dp_replicate"), mesh.get_local_rank("dp_shard")
    return outer * sizes["dp_shard"] + inner, sizes["dp_replicate"] * sizes["dp_shard"]


def sizes_of(mesh: DeviceMesh) -> dict[str, int]:
    if getattr(mesh, "mesh_dim_names", None) != DIMENSIONS:
        raise UnsupportedError(
            f"{mesh!r} does not have the dimensions {', '.join(DIMENSIONS)}. Pass the whole mesh "
            "that build_mesh returned."
        )
    return dict(zip(DIMENSIONS, mesh.shape, strict=True))


def parameter_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh for ``fully_shard``. Ranks that split a sequence also split the parameters."""
    sizes = sizes_of(mesh)
    shards = mesh["dp_shard"] if sizes["cp"] == 1 else flatten_mesh(mesh["dp_shard", "cp"])
    if sizes["dp_replicate"] == 1:
        return shards
    if sizes["cp"] == 1:
        return mesh["dp_replicate", "dp_shard"]
    return concatenate_meshes(mesh["dp_replicate"], shards)
