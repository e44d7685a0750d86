"""What mcore-bridge leaves out of some models, and of multi-token prediction."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching.in_call import bind, swapped

# As published, and under the name that transformers gives it in memory.
_ERNIE_BIAS = ("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias")
# What these models always do. The published configs say it, but transformers' own do not.
_IMPLIED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"moe_router_score_function": "sigmoid"},
    "minimax_m2": {"moe_router_score_function": "sigmoid", "qk_layernorm": True},
}
_NORMALIZED = ("deepseek_v3", "dots1", "glm4_moe", "glm4_moe_lite")


def with_implied_settings(
    original: Callable[..., dict[str, Any]], config: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    kind = getattr(config, "model_type", "")
    if kind in _NORMALIZED and not config.norm_topk_prob and config.num_experts_per_tok > 1:
        raise UnsupportedError(
            f"This {kind} has norm_topk_prob=false, but Megatron's sigmoid router always "
            "normalises the experts' weights. Use ms-swift's transformers backend."
        )
    return {**_IMPLIED.get(kind, {}), **original(config, *args, **kwargs)}


def _is_ernie(config: Any) -> bool:
    return config.llm_model_type == "ernie4_5_moe"


def router_with_ernies_bias(
    original: Callable[..., None], router: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    """Under Megatron's name for it, which keeps it in fp32. Nothing updates it."""
    original(router, config, *args, **kwargs)
    if _is_ernie(config):
        del router.expert_bias
        zeros = torch.zeros(config.num_moe_experts, dtype=torch.float32, device="npu")
        router.register_buffer("expert_bias", zeros)


class _BiasedChoice(NamedTuple):
    """Takes the place of a router's replay, through which Megatron asks for the top k."""

    bias: Tensor
    replay: Any

    def get_replay_topk(
        self, logits: Tensor, topk: int, groups: Any, group_topk: Any, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        scores = logits.detach().float().softmax(-1) + self.bias
        if self.replay is None:
            _, experts = choose(scores, topk, groups, group_topk)
        else:
            _, experts = self.replay.get_replay_topk(scores, topk, groups, group_topk, choose)
        return logits.gather(1, experts), experts


def route_with_ernies_bias(
    original: Callable[..., Any], router: Any, *args: Any, **kwargs: Any
) -> Any:
    """ERNIE adds a bias to the softmax to choose experts. Megatron does so only to a sigmoid."""
    if not _is_ernie(router.config):
        return original(router, *args, **kwargs)
    with swapped(router, router_replay=_BiasedChoice(router.expert_bias, router.router_replay)):
        return original(router, *args, **kwargs)


def convert_ernies_bias(
    original: Callable[..., None],
    bridge: Any,
    mg_mlp: Any,
    hf_state_dict: dict[str, Any],
    to_mcore: bool,
    **kwargs: Any,
) -> None:
    original(bridge, mg_mlp, hf_state_dict, to_mcore, **kwargs)
    if _is_ernie(bridge.config):
        key = next((key for key in _ERNIE_BIAS if key in hf_state_dict), _ERNIE_BIAS[0])
        bridge._set_state_dict(mg_mlp, "router.expert_bias", hf_state_dict, key, to_mcore)
        if not to_mcore and key in hf_state_dict:
            hf_state_dict[key] = hf_state_dict[key].view(1, -1)


def convert_nemotrons_dense_layer(
    original: Callable[..., Any],
    bridge: Any,
    mg_layer: Any,
    hf_state_dict: dict[str, Any],
    layer_idx: int,
    to_mcore: bool,
    is_mtp: bool = False,
) -> Any:
    if bridge._get_layer_type(layer_idx) != "mlp":
        return original(bridge, mg_layer, hf_state_dict, layer_idx, to_mcore, is_mtp)
    mlp, prefix = getattr(mg_layer, "mlp", None), f"{bridge.hf_mlp_prefix}."
    hf_state_dict.update(bridge._set_mlp_state(mlp, hf_state_dict, prefix, layer_idx, to_mcore))
    norm, hf_norm = "mlp.linear_fc1.layer_norm_weight", bridge.hf_input_layernorm_key
    bridge._set_state_dict(mg_layer, norm, hf_state_dict, hf_norm, to_mcore)
    return hf_state_dict


# Each factor of an MLP's adapters, and a key that upstream splits along the same axis.
_NEMOTRON_FACTORS = [
    ("linear_fc1", "up_proj", "lora_A", "replicated"),
    ("linear_fc1", "up_proj", "lora_B", "linear_fc1_up.weight"),
    ("linear_fc2", "down_proj", "lora_A", "linear_fc2.weight"),
    ("linear_fc2", "down_proj", "lora_B", "replicated"),
]


def convert_nemotrons_adapters(
    original: Callable[..., Any],
    bridge: Any,
    mg_mlp: Any,
    hf_state_dict: dict[str, Any],
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
    ep_rank: int | None = None,
    is_mtp: bool = False,
) -> Any:
    """Upstream saves and loads an adapter without its MLPs and experts."""
    result = original(
        bridge, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, ep_rank, is_mtp
    )
    if not bridge._peft_format:
        return result
    is_expert, places = ep_rank is not None, {"weight": hf_prefix}
    if ep_rank is not None:
        count = bridge.config.num_moe_experts // bridge.ep_size
        places = {f"weight{i}": f"{hf_prefix}{ep_rank * count + i}." for i in range(count)}
    for linear, hf_linear, factor, split in _NEMOTRON_FACTORS:
        adapters = getattr(getattr(mg_mlp, linear, None), factor, None)
        weights = adapters and [getattr(adapters[bridge._adapter_name], name) for name in places]
        keys = [f"{place}{hf_linear}.{factor}.weight" for place in places.values()]
        if to_mcore and weights:
            values = torch.cat([hf_state_dict[key].load() for key in keys])
            bridge._set_weight(weights, values, split, is_expert=is_expert)
        elif not to_mcore and _any(weights, bridge.ep_pp_group if is_expert else bridge.pp_group):
            values, _ = bridge._get_weight(weights, split, is_expert=is_expert)
            if values is not None:
                bridge._peft_target_modules.add(hf_linear)
                parts = values if is_expert else [values]
                result.update({key: part.clone() for key, part in zip(keys, parts, strict=True)})
    return result


def _any(held: Any, group: Any) -> bool:
    holders = torch.tensor([bool(held)], dtype=torch.int32, device="npu")
    torch.distributed.all_reduce(holders, group=group)
    return bool(holders)


def with_the_whole_deepstack_gradient(
    original: Callable[..., dict[str, Any]], vit: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Each rank takes the features of its share of the sequence, so their gradients must be summed.
    Megatron averages those of a transformers module over the ranks."""
    inputs = original(vit, *args, **kwargs)
    features, ranks = inputs["deepstack_visual_embeds"], vit.config.tensor_model_parallel_size
    if vit.config.sequence_parallel and features is not None and features.requires_grad:
        features.register_hook(lambda gradient: gradient * ranks)
    return inputs


def mtp_over_whole_sequences(
    original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Upstream weighs the loss of multi-token prediction by each context-parallel rank's own counts
    of targets, one of which may be zero. So the loss is weighed anew as it is attached."""
    config = model.config
    if not config.mtp_num_layers or config.context_parallel_size == 1:
        return original(model, *args, **kwargs)
    given, module = (
        bind(original, (model, *args), kwargs).arguments,
        sys.modules[original.__module__],
    )
    roll, scaler = module.roll_tensor, module.MTPLossAutoScaler
    cross_entropy, last = model.compute_language_model_loss, SimpleNamespace()

    def roll_and_note(*args: Any, **kwargs: Any) -> Any:
        last.mask, count = roll(*args, **kwargs)  # The mask is rolled after the labels.
        return last.mask, count

    def note_losses(labels: Tensor, logits: Tensor) -> Tensor:
        last.labels, last.losses = labels, cross_entropy(labels, logits)
        return last.losses

    def attach(hidden_states: Tensor, by_own_counts: Tensor) -> Tensor:
        targets = _targets(last.labels, last.mask)
        counts = torch.stack([_targets(given["labels"], given["loss_mask"]).sum(), targets.sum()])
        torch.distributed.all_reduce(counts, group=model.cp_group)
        # What the gradients will be divided by.
        divisor = counts[0] if config.calculate_per_token_loss else config.context_parallel_size
        weight = config.mtp_loss_scaling_factor / config.mtp_unroll_steps * divisor
        return scaler.apply(hidden_states, last.losses * targets * weight / counts[1].clamp(min=1))

    with (
        swapped(module, roll_tensor=roll_and_note, MTPLossAutoScaler=SimpleNamespace(apply=attach)),
        swapped(model, compute_language_model_loss=note_losses),
    ):
        return original(model, *args, **kwargs)


def _targets(labels: Tensor, mask: Tensor | None) -> Tensor:
    return ((labels != -100) if mask is None else (labels != -100) & mask.bool()).float()
