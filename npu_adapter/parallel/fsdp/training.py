"""The context in which one step's forward and backward pass run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.context import order
from npu_adapter.parallel.context.distributed_attention import DistributedAttention
from npu_adapter.parallel.fsdp import hugging_face
from npu_adapter.parallel.fsdp.blocks import Backend
from npu_adapter.parallel.fsdp.compiled_autograd import compiled_backward
from npu_adapter.parallel.fsdp.mesh import sizes_of
from npu_adapter.parallel.fsdp.tensor_parallel import logits_stay_sharded
from npu_adapter.parallel.fsdp.token_mean import MeanOverAllTokens


@contextmanager
def training_context(
    model: nn.Module,
    mesh: DeviceMesh,
    batch: Mapping[str, Any],
    *,
    loss_parallel: bool = False,
    compiled_autograd: Backend | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield this rank's part of `batch`. Run both forward and backward inside.

    Args:
        model: From `parallelize`.
        mesh: From `build_mesh`. With ``context`` above 1, attention spans the ``cp`` ranks.
        batch: The same whole sequences on all those ranks. Each tensor that is as long in its
            second dimension as ``input_ids`` (or the first tensor) is cut there, apart from
            ``attention_mask``.
        loss_parallel: Leave the logits split by vocabulary, and compute cross-entropy on them.
        compiled_autograd: Compile the backward pass with this backend of ``torch.compile``.
    """
    sizes = sizes_of(mesh)
    if not isinstance(batch, Mapping):
        raise UnsupportedError(
            f"batch is a {type(batch).__name__}. Pass a dict, such as {{'input_ids': tokens}}."
        )
    with ExitStack() as stack:
        part = dict(batch)
        if sizes["cp"] > 1:
            part = stack.enter_context(_context_parallel(model, mesh["cp"], part))
        if loss_parallel and sizes["tp"] > 1:
            stack.enter_context(parallel.loss_parallel())
            stack.callback(logits_stay_sharded.reset, logits_stay_sharded.set(True))
        if compiled_autograd is not None:
            stack.enter_context(compiled_backward(model, compiled_autograd))
        yield part


@contextmanager
def _context_parallel(
    model: nn.Module, mesh: DeviceMesh, batch: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    sequences = {name: value for name, value in batch.items() if _is_sequence(name, value)}
    if not sequences:
        raise UnsupportedError(
            "the batch holds no tensor of shape [batch, sequence, ...] for context parallelism to "
            "cut. Pass the tokens in it."
        )
    tokens = sequences.get("input_ids", next(iter(sequences.values())))
    attentions = [m for m in model.modules() if isinstance(m, DistributedAttention)]
    orders = {attention.order for attention in attentions}
    with ExitStack() as stack:
        if len(orders) == 1:
            for attention in attentions:
                stack.callback(attention.set_context_parallel_group, attention.group)
                attention.set_context_parallel_group(mesh)
            stack.enter_context(MeanOverAllTokens(mesh.get_group()))
        elif not orders and hugging_face.is_model(model):
            batch = hugging_face.whole_sequence_inputs(model, batch, tokens, mesh.size())
            stack.enter_context(hugging_face.attention_over(model, mesh.get_group()))
        else:
            raise UnsupportedError(
                f"the attention of {type(model).__name__} would see only a part of the sequence. "
                "Wrap each in npu_adapter.parallel.DistributedAttention, all with the same order."
            )
        yield {
            name: _own_part(value, mesh, "zigzag" in orders)
            if _is_sequence(name, value) and value.shape[1] == tokens.shape[1]
            else value
            for name, value in batch.items()
        }


def _is_sequence(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and name != "attention_mask"


def _own_part(tensor: Tensor, mesh: DeviceMesh, zigzag: bool) -> Tensor:
    rank, count = mesh.get_local_rank(), mesh.size() * (2 if zigzag else 1)
    if tensor.shape[1] % count:
        raise UnsupportedError(
            f"context parallelism cannot cut {tensor.shape[1]} tokens into {count} equal parts. "
            f"Pad the sequence to a multiple of {count}."
        )
    if not zigzag:
        return tensor.chunk(count, dim=1)[rank].contiguous()
    positions = order.zigzag((tensor.shape[1],), mesh.size(), tensor.device).positions
    return tensor.index_select(1, positions.chunk(mesh.size())[rank])
