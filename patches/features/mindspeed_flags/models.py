"""The flags of MindSpeed-LLM's that shape the model: its specs, RoPE, routers and layers.

Each follows what its source does, which is not always what the flag's name says. A case in which
Megatron's model would differ raises a ValueError.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from npu_adapter.mcore.options.mindspeed_flags import given
from npu_adapter.patching.releases import find_megatron

Fields = dict[str, Any]

# These list the very layers that Megatron builds from the other flags.
_STANDARD_SPECS = ("qwen3_spec", "bailing_spec", "qwen2_moe_spec")
_LATENT_SPECS = ("deepseek_spec", "plm_spec")
_UNGROUPED = {"moe_router_num_groups": None, "moe_router_group_topk": None}


def spec(args: Namespace, names: list[str]) -> Fields:
    name = names[0].rpartition(".")[2]
    if name not in (*_STANDARD_SPECS, *_LATENT_SPECS) or names[1:] != ["layer_spec"]:
        raise ValueError(
            f"{name} is a model of MindSpeed-LLM's own; remove the flag and describe the model "
            "with Megatron's flags, or train it with ms-swift"
        )
    fields = {**_prediction(args), "spec": None}
    if args.multi_latent_attention != (name in _LATENT_SPECS):
        raise ValueError(f"{name} and --multi-latent-attention do not go together here")
    if name in _STANDARD_SPECS:
        return fields
    if given(args, "--rope-scaling-type") is None:
        raise ValueError("say which RoPE it has, with --rope-scaling-type yarn or plm")
    if name == "plm_spec" and (args.q_lora_rank or args.num_experts):
        raise ValueError("plm_spec has neither --q-lora-rank nor experts; remove those")
    # It always normalizes the latent keys and values.
    has_norms = args.qk_layernorm or name == "plm_spec"
    if has_norms and not args.q_lora_rank and find_megatron().release >= (0, 19):
        raise ValueError(
            "without --q-lora-rank, Megatron from 0.19 gives the query a norm that this model "
            "lacks; use Megatron 0.18 or earlier"
        )
    return {**fields, "qk_layernorm": has_norms}


def _prediction(args: Namespace) -> Fields:
    """MindSpeed-LLM also shifts its documents' ends, and may copy the MLP of an empty layer."""
    if not args.mtp_num_layers:
        return {}
    has_other_mlp = given(args, "--noop-layers") and args.moe_layer_freq not in (1, -1)
    if args.mtp_num_layers > 1 or args.reset_attention_mask or has_other_mlp:
        raise ValueError(
            "MindSpeed-LLM's multi-token prediction is mapped only for one layer, without "
            "--reset-attention-mask, and with --noop-layers only at --moe-layer-freq 1; remove "
            "this flag to train Megatron's"
        )
    if find_megatron().release < (0, 16):
        raise ValueError("with --mtp-num-layers, use Megatron 0.16 or later")
    return {"mtp_before_final_norm": True}


def rope_scaling(args: Namespace, kind: str) -> Fields:
    if not args.multi_latent_attention:
        raise ValueError(
            "it is mapped only with --multi-latent-attention; train other such models with ms-swift"
        )
    if find_megatron().release < (0, 16):
        raise ValueError("use Megatron 0.16 or later")
    if kind == "plm":  # Plain RoPE, on the heads' rotary part.
        return {"rope_type": "rope", "rotary_percent": 1.0}
    length = given(args, "--rope-scaling-original-max-position-embeddings")
    if length is None:
        raise ValueError("give --rope-scaling-original-max-position-embeddings")
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": args.rope_scaling_factor,
        "original_max_position_embeddings": length,
        "beta_fast": given(args, "--beta-fast", 32),
        "beta_slow": given(args, "--beta-slow", 1),
        "mscale": given(args, "--rope-scaling-mscale", 1.0),
        "mscale_all_dim": given(args, "--rope-scaling-mscale-all-dim", 0.0),
    }


def _balancing(args: Namespace) -> str:
    chosen = args.moe_router_load_balancing_type
    return ",".join(chosen) if isinstance(chosen, list) else chosen


def normalized_scores(args: Namespace, is_given: bool) -> Fields:
    fields = _prediction(args)
    if not args.num_experts or _balancing(args) != "aux_loss":
        return fields
    is_grouped = args.moe_router_pre_softmax and args.moe_router_group_topk
    if args.moe_router_topk == 1 or is_grouped or args.moe_expert_capacity_factor:
        raise ValueError(
            "Megatron has no such router with one expert a token, a capacity, or groups that are "
            "chosen after the softmax; remove it and --moe-router-pre-softmax for the nearest"
        )
    # It divides last, which cancels the scaling.
    return {**fields, "moe_router_pre_softmax": False, "moe_router_topk_scaling_factor": None}


def sequence_loss(args: Namespace, is_given: bool) -> Fields:
    is_read = args.num_experts and _balancing(args) == "none"
    return {"moe_router_load_balancing_type": ["seq_aux_loss"]} if is_read else {}


def softmax_topk(args: Namespace, name: Any) -> Fields:
    is_normalized = given(args, "--norm-topk-prob", False)
    if args.num_experts and is_normalized and args.moe_router_topk == 1:
        raise ValueError("with --norm-topk-prob it needs --moe-router-topk 2 or more")
    return {
        **_plain_softmax(args),
        "moe_router_load_balancing_type": ["none"],
        "moe_router_pre_softmax": not is_normalized,
    }


def pai_loss(args: Namespace, name: Any) -> Fields:
    return {
        **_plain_softmax(args),
        "moe_router_load_balancing_type": ["aux_loss"],
        "moe_router_pre_softmax": True,
        "moe_router_topk_scaling_factor": None,
    }


def _plain_softmax(args: Namespace) -> Fields:
    """Both routers ignore groups and the score function."""
    if args.moe_router_enable_expert_bias or args.moe_expert_capacity_factor:
        raise ValueError("it is mapped only without an expert bias or a capacity; choose aux_loss")
    return {**_UNGROUPED, "moe_router_score_function": "softmax"}


def experts_over_tensor_ranks(args: Namespace, is_given: bool) -> Fields:
    ranks = args.expert_model_parallel_size * args.tensor_model_parallel_size
    return {"expert_model_parallel_size": ranks, "expert_tensor_parallel_size": 1}


def dense_layers_first(args: Namespace, count: int) -> Fields:
    if not count or not args.num_experts:
        return {}
    every, layers = args.moe_layer_freq, range(args.num_layers or 0)
    if not isinstance(every, int) or not every or count >= len(layers):
        raise ValueError(
            "it must be below --num-layers, and --moe-layer-freq a number; otherwise give the "
            "pattern of all layers with --moe-layer-freq"
        )
    return {"moe_layer_freq": [int(layer >= count and layer % every == 0) for layer in layers]}


def without_layers(args: Namespace, listed: str) -> Fields:
    """The layers that do nothing are counted in --num-layers, and in the pattern of experts."""
    layers = range(args.num_layers or 0)
    empty = set(_numbers(listed))
    if not empty < set(layers):
        raise ValueError("each must be below --num-layers, counting from 0")
    stages = args.pipeline_model_parallel_size
    size = args.num_layers_per_virtual_pipeline_stage or len(layers) // stages
    if not size or len(layers) % (size * stages):
        raise ValueError("--num-layers, which counts them, must divide evenly among the stages")
    kept = [layer for layer in layers if layer not in empty]
    fields: Fields = {"num_layers": len(kept)}
    if args.num_experts and (every := args.moe_layer_freq) not in (1, -1):
        is_listed = isinstance(every, list)
        fields["moe_layer_freq"] = [every[i] if is_listed else int(i % every == 0) for i in kept]
    counts = [len({*layers[start : start + size]} - empty) for start in layers[::size]]
    return {**fields, **_layout(args, counts)} if stages > 1 else fields


def layers_by_stage(args: Namespace, listed: str) -> Fields:
    if given(args, "--noop-layers"):
        return {}
    counts = _numbers(listed)
    if (len(counts), sum(counts)) != (args.pipeline_model_parallel_size, args.num_layers):
        raise ValueError("give one count for each pipeline stage, with --num-layers as their sum")
    if args.num_layers_per_virtual_pipeline_stage:
        raise ValueError("remove it or --num-layers-per-virtual-pipeline-stage")
    return _layout(args, counts)


def _numbers(listed: str) -> list[int]:
    words = listed.strip("\"'").split(",")
    if not all(word.strip().isdecimal() for word in words):
        raise ValueError("give whole numbers with commas between them")
    return list(map(int, words))


def _layout(args: Namespace, counts: list[int]) -> Fields:
    if getattr(args, "pipeline_model_parallel_layout", True):
        raise ValueError("it needs Megatron's --pipeline-model-parallel-layout, and that unused")
    stages = "|".join("t" * count for count in counts)
    return {
        "pipeline_model_parallel_layout": f"E{stages}{'m' * (args.mtp_num_layers or 0)}L",
        "num_layers_per_virtual_pipeline_stage": None,
    }
