"""The flags of MindSpeed's whose equivalent depends on other arguments.

Each function returns the values of Megatron's fields, or raises a ValueError that names the fix.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

Fields = dict[str, Any]

_OFFLOADED = {
    "input_layernorm": ["attn_norm"],
    "self_attention": ["qkv_linear", "core_attn", "attn_proj"],
    "pre_mlp_layernorm": ["mlp_norm"],
    "mlp": ["expert_fc1", "moe_act"],
    # In MindSpeed's default, from Megatron's legacy layer. They match nothing in today's.
    "input_norm": [],
    "post_attention_norm": [],
}


def tokenizer_path(args: Namespace, path: str) -> Fields:
    # MindSpeed reads it for this type alone.
    is_read = args.tokenizer_type in ("PretrainedFromHF", "HuggingFaceTokenizer")
    return {"tokenizer_model": path} if is_read else {}


def tokenizer_type(args: Namespace, name: str) -> Fields:
    if args.tokenizer_model is None:
        raise ValueError("give the tokenizer's folder with --tokenizer-name-or-path")
    return {"tokenizer_type": "HuggingFaceTokenizer"}


def slow_tokenizer(args: Namespace, given: bool) -> Fields:
    return _first_present(args, tokenizer_hf_no_use_fast=True, tokenizer_hf_use_fast=False)


def without_gloo(args: Namespace, given: bool) -> Fields:
    if args.use_distributed_optimizer and args.ckpt_format == "torch":
        return {}  # Megatron gathers such a checkpoint over Gloo.
    return _first_present(args, use_gloo_process_groups=False, enable_gloo_process_groups=False)


def remainders(args: Namespace, given: bool) -> Fields:
    applies = args.bf16 and args.use_distributed_optimizer and args.optimizer == "adam"
    return {"use_precision_aware_optimizer": True} if applies else {}


def offloaded_modules(args: Namespace, names: str) -> Fields:
    if unknown := [name for name in names.split(",") if name not in _OFFLOADED]:
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(_OFFLOADED)}")
    return {"offload_modules": [part for name in names.split(",") for part in _OFFLOADED[name]]}


def offloaded_attention(args: Namespace, given: bool) -> Fields:
    modules = getattr(args, "offload_modules", None) or _OFFLOADED["self_attention"]
    return {"fine_grained_activation_offloading": True, "offload_modules": list(modules)}


def shared_experts(args: Namespace, count: int) -> Fields:
    width = args.moe_ffn_hidden_size or args.ffn_hidden_size
    if not count:
        return {}
    if width is None:
        raise ValueError("give an expert's width with --moe-ffn-hidden-size")
    return {"moe_shared_expert_intermediate_size": count * width}


def half_precision_moments(args: Namespace, given: bool) -> Fields:
    if not args.use_distributed_optimizer:
        raise ValueError("add --use-distributed-optimizer, with which Megatron has such moments")
    moments = {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
    return {"use_precision_aware_optimizer": True, **moments}


def ulysses_within_ring(args: Namespace, degree: int) -> Fields:
    ranks = args.context_parallel_size
    if getattr(args, "context_parallel_algo", None) != "hybrid_cp_algo":
        return {}
    args.context_parallel_algo = None
    if ranks == 1:
        return {}
    if degree < 1 or ranks % degree:
        raise ValueError(f"it must divide --context-parallel-size, which is {ranks}")
    sizes = [degree, ranks // degree]
    return {"cp_comm_type": ["a2a+p2p"], "hierarchical_context_parallel_sizes": sizes}


def _first_present(args: Namespace, **fields: Any) -> Fields:
    """Releases differ in the name."""
    return next(({name: value} for name, value in fields.items() if hasattr(args, name)), {})


def overlap_pieces(args: Namespace, count: int) -> dict[str, Any]:
    """1 is MindSpeed's default, with which it chooses for itself."""
    is_ours = hasattr(args, "tp_comm_overlap_pieces")
    return {"tp_comm_overlap_pieces": count} if is_ours and count > 1 else {}
