"""What this rank holds: the model's shards, and the part of each that its optimizer steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from torch import Tensor, nn

from npu_adapter.log import logger
from npu_adapter.mcore.layers.unused_heads import unused_heads
from npu_adapter.patches.features.step_audit.ranks import number_of
from npu_adapter.torch_compat import local_shard

# Each list of the model's parameters, and the list of what is stepped in their place.
_STAND_INS = [
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
]


class Part(NamedTuple):
    """A `span` of a flat parameter, for which the torch `optimizer` steps `stepped`."""

    parameter: Tensor
    span: slice
    stepped: Tensor
    group: dict[str, Any]
    optimizer: Any

    def weights(self) -> Tensor:
        return flat(self.parameter)[self.span]

    def gradient(self) -> Tensor | None:
        """Outside the span, a distributed optimizer's gradient is not reduced."""
        whole = getattr(self.parameter, "main_grad", None)
        whole = self.parameter.grad if whole is None else whole
        return None if whole is None else flat(whole)[self.span]


class Shard(NamedTuple):
    """A parameter in the sharded state dict. Its copies on other ranks have the same `number`."""

    name: str
    parameter: Tensor
    number: int
    is_main: bool
    #: Whether the dict calls it a copy of another tensor-parallel rank's, but its marks do not.
    is_disputed: bool
    #: For an expert's parameter, the rank in expert parallelism.
    expert_rank: int


def local(tensor: Any) -> Tensor:
    return local_shard(tensor) if hasattr(tensor, "placements") else tensor


def flat(tensor: Tensor) -> Tensor:
    return local(tensor).detach().reshape(-1)


def parts_of(optimizer: Any) -> Iterator[Part]:
    if hasattr(optimizer, "chained_optimizers"):
        for member in optimizer.chained_optimizers:
            yield from parts_of(member)
        return
    behind = {
        id(stepped): parameter
        for names in _STAND_INS
        for groups in zip(*(getattr(optimizer, name, ()) for name in names), strict=False)
        for parameter, stepped in zip(*groups, strict=True)
    }
    for group in getattr(optimizer.optimizer, "param_groups", ()):
        for stepped in group["params"]:
            parameter, span = behind.get(id(stepped), stepped), slice(None)
            if parameter in getattr(optimizer, "model_param_gbuf_map", ()):
                own = optimizer._get_model_param_range_map(parameter)["param"]
                span = slice(own.start, own.end)
            if local(stepped).numel():
                yield Part(parameter, span, stepped, group, optimizer.optimizer)


def names_of(chunks: Sequence[nn.Module]) -> dict[int, str]:
    return {id(p): name for chunk in chunks for name, p in _bare(chunk).named_parameters()}


def shards_of(chunks: Sequence[nn.Module]) -> Iterator[Shard]:
    """Those that train. Megatron-FSDP has no sharded state dict."""
    for chunk in chunks:
        settings = getattr(chunk, "ddp_config", None)
        if any(getattr(settings, f"use_{kind}_fsdp", False) for kind in ("megatron", "custom")):
            continue
        try:
            shards = list(_listed(_bare(chunk)))
        except Exception as error:  # A job that saves in another format never asks for it.
            logger.info("step_audit leaves out a model with no sharded state dict: %r", error)
        else:
            yield from shards


def _bare(chunk: Any) -> Any:
    while isinstance(getattr(chunk, "module", None), nn.Module):
        chunk = chunk.module
    return chunk


def _listed(model: Any) -> Iterator[Shard]:
    metadata, expert_rank = {}, 0
    if parallel_state.model_parallel_is_initialized():
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        expert_rank = parallel_state.get_expert_model_parallel_rank()
    if own := getattr(getattr(model, "pg_collection", None), "dp_cp", None):
        metadata["dp_cp_group"] = own
    entries = list(nested_values(model.sharded_state_dict(metadata=metadata)))
    trained = {id(local(p)): (name, p) for name, p in model.named_parameters() if p.requires_grad}
    for weight in unused_heads(model):  # Saved as a copy of the embedding, which it is not.
        trained.pop(id(local(weight)), None)
    for entry in entries:
        is_tensor = isinstance(entry, ShardedTensor | ShardedTensorFactory)
        if not is_tensor or id(local(entry.data)) not in trained:
            continue
        name, parameter = trained.pop(id(local(entry.data)))
        place = 0 if getattr(parameter, "allreduce", True) else expert_rank
        if place and getattr(parameter, "shared", False):
            continue  # An adapter that all experts share is saved as if each had its own.
        pieces = _pieces(entry)
        places = [(p.key, *map(int, (*p.global_offset, *p.local_shape))) for p in pieces]
        replica = pieces[0].replica_id  # By pipeline, tensor and data parallelism.
        is_copy = isinstance(replica, tuple) and len(replica) == 3 and replica[1] > 0
        yield Shard(
            name,
            parameter,
            number_of(places),
            is_main_replica(replica),
            is_copy and getattr(parameter, "tensor_model_parallel", False),
            place,
        )


def _pieces(entry: Any) -> list[Any]:
    if isinstance(entry, ShardedTensor):
        return [entry]
    # Some factories copy their data.
    shape = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
    built = nested_values([dataclasses.replace(entry, data=shape).build()])
    return [piece for piece in built if isinstance(piece, ShardedTensor)]
