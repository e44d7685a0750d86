"""Refusals that follow from the config alone, and so come on every rank before any collective."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_once
from npu_adapter.parallel.tp_2d.grid import grid_sizes, require_multiple, require_product

_SPLIT_ALREADY = "the activations are already split"
_NO_LAYERS = "these layers have no 2D form"
_NO_FSDP = "FSDP cannot describe a weight that is cut both ways"

# A config field or an argument, and why it must be off.
_UNSUPPORTED = {
    "sequence_parallel": _SPLIT_ALREADY,
    "distribute_saved_activations": _SPLIT_ALREADY,
    "num_moe_experts": _NO_LAYERS,
    "multi_latent_attention": _NO_LAYERS,
    "mtp_num_layers": _NO_LAYERS,
    "experimental_attention_variant": _NO_LAYERS,
    "is_hybrid_model": _NO_LAYERS,
    "heterogeneous_block_specs": _NO_LAYERS,
    "enable_mhc_connections": _NO_LAYERS,
    "wide_residual": _NO_LAYERS,
    "use_legacy_models": _NO_LAYERS,
    "qk_clip": "it rescales whole rows of the QKV weight",
    "use_torch_fsdp2": _NO_FSDP,
    "use_megatron_fsdp": _NO_FSDP,
}
# The same for those that have other values than on and off, with the values that work.
_RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "expert_model_parallel_size": ((1,), _NO_LAYERS),
    "gtp_weight_remat_size": ((1,), "the weights are already cut both ways"),
    "softmax_type": (("vanilla", "off-by-one"), "its offsets are saved in 1D's order of heads"),
    "optimizer": (("adam", "sgd"), "it may need whole rows or columns of a weight"),
}


def check_config(config: Any) -> None:
    if not getattr(config, "tp_2d", False):
        if {getattr(config, "tp_x", 1), getattr(config, "tp_y", 1)} != {1}:
            warn_once("tp_x and tp_y have no effect without tp_2d (--tp-2d).")
        return
    x, y = grid_sizes(config)
    _check_shared(config, x, y)
    require_multiple("hidden_size", config.hidden_size, "tp_y", y)
    require_multiple("ffn_hidden_size", config.ffn_hidden_size, "tp_x", x)
    require_multiple("num_attention_heads", config.num_attention_heads, "tp_x times tp_y", x * y)
    require_multiple("num_query_groups", config.num_query_groups, "tp_x", x)


def check_arguments(args: Any) -> None:
    """What `megatron.training` knows before it starts the ranks, and the config never learns."""
    if getattr(args, "tp_2d", False):
        x, y = grid_sizes(args)
        _check_shared(args, x, y)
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


def refuse_without_patch() -> None:
    """The 2D norms alone would make a model whose shapes do not fit."""
    import npu_adapter

    patch = next(record for record in npu_adapter.status() if record.name == "tp_2d")
    if patch.state not in ("applied", "pending"):
        raise UnsupportedError(
            f"config.tp_2d asks for a whole 2D model, but the tp_2d patch is {patch.state} "
            f"({patch.reason}). Enable it with NPU_ADAPTER_ENABLE=tp_2d, or turn off config.tp_2d."
        )


def _layout(args: Any) -> str:
    if getattr(args, "tp_2d", False):
        return f"2D tensor parallelism at {args.tp_x}x{args.tp_y}"
    return "1D tensor parallelism"


def _check_shared(settings: Any, x: int, y: int) -> None:
    require_product(x, y, settings.tensor_model_parallel_size)
    for name, why in _UNSUPPORTED.items():
        if value := getattr(settings, name, None):
            raise UnsupportedError(
                f"2D tensor parallelism does not work with {name}={value!r}: {why}. "
                f"Turn off {name} or tp_2d."
            )
    for name, (allowed, why) in _RESTRICTED.items():
        if (value := getattr(settings, name, allowed[0])) not in allowed:
            raise UnsupportedError(
                f"2D tensor parallelism does not work with {name}={value!r}: {why}. "
                f"Set {name} to {' or '.join(map(repr, allowed))}, or turn off tp_2d."
            )
