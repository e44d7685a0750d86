"""Activation checkpointing that keeps what is costly to compute again, and recomputes the rest."""

from __future__ import annotations

from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from npu_adapter import torch_compat

# By name, since torch_npu's operators exist only once it is imported, and vary with its release.
_KEPT = frozenset(
    {
        "aten::mm",
        "aten::addmm",
        "aten::bmm",
        "aten::baddbmm",
        "aten::_grouped_mm",
        "aten::_scaled_mm",
        # These two reach a dispatch mode whole on a backend that has its own kernels for them.
        "aten::matmul",
        "aten::linear",
        "aten::_scaled_dot_product_flash_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_efficient_attention",
        "aten::_scaled_dot_product_cudnn_attention",
        "aten::_scaled_dot_product_fused_attention_overrideable",
        "npu::npu_fusion_attention",
        "npu::npu_fusion_attention_v2",
        "npu::npu_fusion_attention_v3",
        "npu::npu_linear",
        "npu::npu_bmmV2",
        "npu::npu_grouped_matmul",
        "npu::npu_all_gather_base_mm",
        "npu::npu_mm_reduce_scatter_base",
        "npu::npu_mm_all_reduce_base",
    }
)


def selective_checkpoint_policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep the results of attention and matmul operators, the NPU's included.

    Attention with dropout is run again. Skipping it would leave the generator where it was, and
    every later dropout in the region would draw another mask than in the forward pass.
    """
    kept = op.name().partition(".")[0] in _KEPT and not _drops_out(op, args, kwargs)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def selective_checkpoint_context() -> tuple[Any, Any]:
    """The ``context_fn`` of ``torch.utils.checkpoint.checkpoint`` for that policy."""
    return create_selective_checkpoint_contexts(selective_checkpoint_policy)


def _drops_out(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    names = torch_compat.argument_names(op)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return given.get("dropout_p", 0) > 0 or given.get("keep_prob", 1) < 1
