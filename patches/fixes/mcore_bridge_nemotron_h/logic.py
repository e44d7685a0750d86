"""The weights of Nemotron-H's MLPs."""

from typing import Any

import torch

from npu_adapter.patching import Original


def convert_nemotrons_dense_layer(
    original: Original,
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
    original: Original,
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
