"""Refusals that follow from the config alone, and so come on every rank before any collective."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_once
from npu_adapter.mcore.options.refusals import refuse_unsupported
from npu_adapter.mcore.tp_2d.grid import grid_sizes, require_multiple, require_product


def check_config(config: Any) -> None:
    if not getattr(config, "tp_2d", False):
        if {getattr(config, "tp_x", 1), getattr(config, "tp_y", 1)} != {1}:
            warn_once("tp_x and tp_y have no effect without tp_2d (--tp-2d).")
        return
    x, y = grid_sizes(config)
    require_product(x, y, config.tensor_model_parallel_size)
    refuse_unsupported(config)
    require_multiple("hidden_size", config.hidden_size, "tp_y", y)
    require_multiple("ffn_hidden_size", config.ffn_hidden_size, "tp_x", x)
    require_multiple("num_attention_heads", config.num_attention_heads, "tp_x times tp_y", x * y)
    require_multiple("num_query_groups", config.num_query_groups, "tp_x", x)


def check_arguments(args: Any) -> None:
    """What `megatron.training` knows before it starts the ranks, and the config never learns."""
    if getattr(args, "tp_2d", False):
        x, y = grid_sizes(args)
        require_product(x, y, args.tensor_model_parallel_size)
        check_sequence(args.seq_length // args.context_parallel_size, x, y)


def check_sequence(length: int, x: int, y: int) -> None:
    for axis, size in ("tp_x", x), ("tp_y", y):
        require_multiple("the sequence length per context-parallel rank", length, axis, size)


def check_saved_layout(saved: Any, args: Any) -> None:
    """Megatron takes equal tensor-parallel sizes for equal layouts, and would load flat optimizer
    state into other parameters than it came from."""
    flat = getattr(saved, "use_distributed_optimizer", False) and not getattr(
        saved, "dist_ckpt_optim_fully_reshardable", False
    )
    before, now = _layout(saved), _layout(args)
    if flat and before != now:
        raise UnsupportedError(
            f"The checkpoint's optimizer state is laid out for {before}, but this run is {now}. "
            "Save it in its own layout with --dist-ckpt-optim-fully-reshardable, or load only the "
            "weights with --no-load-optim."
        )


def _layout(args: Any) -> str:
    if getattr(args, "tp_2d", False):
        return f"2D tensor parallelism at {args.tp_x}x{args.tp_y}"
    return "1D tensor parallelism"
