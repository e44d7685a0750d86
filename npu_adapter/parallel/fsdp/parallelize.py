"""One call that takes a model from whole to sharded."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.fsdp import hugging_face
from npu_adapter.parallel.fsdp.blocks import (
    CHECKPOINT_OPTIONS,
    Backend,
    check_backend,
    compile_block,
    find_blocks,
    recompute,
)
from npu_adapter.parallel.fsdp.mesh import parameter_mesh, sizes_of
from npu_adapter.parallel.fsdp.plan import Plan, resolve_plan
from npu_adapter.parallel.fsdp.tensor_parallel import apply_plan

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    plan: Plan | None = None,
    sequence_parallel: bool = False,
    activation_checkpointing: Literal["full", "selective"] | None = None,
    compile_backend: Backend | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype = torch.float32,
    cpu_offload: bool = False,
    blocks: Iterable[nn.Module] | None = None,
) -> Model:
    """Shard `model` over `mesh`, in place. Build the optimizer afterwards.

    Args:
        model: On the CPU, an NPU or ``meta``. Under pipelining, this rank's stage.
        mesh: From `build_mesh`.
        plan: Module names, with ``*`` for one level, and their tensor-parallel styles. The default
            is a Hugging Face model's own plan.
        sequence_parallel: Split the activations between sublayers among the tensor ranks.
        activation_checkpointing: Recompute each block wholly, or all but attention and matmuls.
        compile_backend: Compile each block with this backend of ``torch.compile``.
        param_dtype: The dtype to compute in. The shards keep their own.
        reduce_dtype: The dtype in which gradients are averaged.
        cpu_offload: Keep shards, their gradients and so the optimizer on the host.
        blocks: The units of sharding, in the order in which they run. The default is the members
            of the model's outermost ``ModuleList`` and ``ModuleDict`` containers.
    """
    sizes = sizes_of(mesh)
    _check_options(model, activation_checkpointing, param_dtype, reduce_dtype)
    if compile_backend is not None:
        check_backend(compile_backend, "compile_backend")
    blocks = find_blocks(model, blocks)

    if sizes["tp"] > 1:
        styles = resolve_plan(model, plan, sizes["tp"])
        apply_plan(model, mesh["tp"], styles, blocks if sequence_parallel else [])
        model.register_forward_pre_hook(functools.partial(_draw_alike, mesh["tp"]))
    for block in blocks:
        if activation_checkpointing:
            recompute(block, activation_checkpointing)
        if compile_backend is not None:
            compile_block(block, compile_backend)
    if activation_checkpointing and hugging_face.is_model(model):
        hugging_face.train_without_cache(model)

    options: dict[str, Any] = {
        "mesh": parameter_mesh(mesh),
        "mp_policy": MixedPrecisionPolicy(param_dtype, reduce_dtype),
        "offload_policy": CPUOffloadPolicy() if cpu_offload else OffloadPolicy(),
    }
    for block in blocks:
        # The last block is needed again at once; a pipeline would gather for each micro-batch.
        reshard = sizes["pp"] == 1 and block is not blocks[-1]
        fully_shard(block, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False if sizes["pp"] > 1 else None, **options)
    _make_copies_equal(model, mesh)
    return model


def _check_options(
    model: nn.Module, checkpointing: str | None, param_dtype: Any, reduce_dtype: Any
) -> None:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise UnsupportedError("the model is sharded already. Call parallelize once, on all of it.")
    if checkpointing is not None and checkpointing not in CHECKPOINT_OPTIONS:
        raise UnsupportedError(
            f"activation_checkpointing={checkpointing!r} is unknown. Use 'full', 'selective' or "
            "None."
        )
    floats = (torch.float32, torch.bfloat16, torch.float16)
    if param_dtype not in (None, *floats) or reduce_dtype not in floats:
        raise UnsupportedError(
            f"an NPU cannot train with param_dtype={param_dtype!r} and "
            f"reduce_dtype={reduce_dtype!r}. Use torch.float32, torch.bfloat16 or torch.float16."
        )


@torch.compiler.disable
def _draw_alike(mesh: DeviceMesh, model: nn.Module, _: Any) -> None:
    """The tensor ranks each hold a copy of the activations, so they must drop the same ones.

    Before each pass, since a script may seed, load or draw on its own at any time.
    """
    if not any(module.training for module in model.modules()):
        return
    generator: Any = (
        torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
    )
    group, state = mesh.get_group(), generator.get_rng_state().to(mesh.device_type)
    dist.broadcast(state, dist.get_global_rank(group, 0), group)
    generator.set_rng_state(state.cpu())


@torch.no_grad()
def _make_copies_equal(model: nn.Module, mesh: DeviceMesh) -> None:
    """FSDP2 keeps each rank's own values, so replicas that were seeded apart would stay apart."""
    sizes = sizes_of(mesh)
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor)
        local = parameter.to_local()
        if local.is_meta or not local.numel():
            continue
        split_by_tp = "tp" in (parameter.device_mesh.mesh_dim_names or ()) and (
            not parameter.placements[-1].is_replicate()
        )
        for name in ("dp_replicate",) if split_by_tp else ("dp_replicate", "tp"):
            if sizes[name] > 1:
                group, on_device = mesh.get_group(name), local.to(mesh.device_type)
                dist.broadcast(on_device, dist.get_global_rank(group, 0), group)
                local.copy_(on_device)
