"""Without Apex, Megatron takes the gradient norm with a sync for each tensor, and clips and
copies tensor by tensor. These passes move to the foreach kernels, where torch's Adam already runs.

Adam is not switched to ``fused=True``: the NPU's kernel for that launches twice for each tensor,
and ignores the loss scale and the overflow flag.

Retire it when Megatron's fallbacks use foreach operators.
"""

from typing import Any

from npu_adapter.patch import Patch, Target


def _l2_norm(chunk_size: int, noop_flag: Any, tensor_lists: Any, per_tensor: bool, *_: Any) -> Any:
    from npu_adapter.ops.multi_tensor import l2_norm

    return l2_norm([tensor for tensors in tensor_lists for tensor in tensors]), None


def _scale(chunk_size: int, noop_flag: Any, tensor_lists: Any, scale: Any) -> None:
    from npu_adapter.ops.multi_tensor import scale_into

    # The NPU multiplies a list by a number, but not by a tensor.
    scale_into(tensor_lists[0], tensor_lists[1], float(scale))


def _copy(this: Any, that: Any, overflow_buf: Any = None) -> None:
    from npu_adapter.ops.multi_tensor import scale_into

    if overflow_buf is not None:
        overflow_buf.zero_()
    scale_into(this, that, 1)


PATCH = Patch(
    "optimizer_step",
    "Takes the gradient norm, clips and copies weights on foreach kernels, with one sync.",
    [
        Target(
            "megatron.core.utils:local_multi_tensor_l2_norm",
            lambda _: _l2_norm,
            parameters=["chunk_size", "noop_flag", "tensor_lists", "per_tensor", "args"],
        ),
        Target(
            "megatron.core.utils:local_multi_tensor_scale",
            lambda _: _scale,
            parameters=["chunk_size", "noop_flag", "tensor_lists", "scale"],
        ),
        Target(
            "megatron.core.optimizer.optimizer:_multi_tensor_copy_this_to_that",
            lambda _: _copy,
            parameters=["this", "that", "overflow_buf"],
        ),
    ],
)
