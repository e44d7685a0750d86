"""Under sequence parallelism each rank takes the deepstack features of its share of the sequence,
so their gradients must be summed. Megatron averages those of a transformers module over the ranks.

A Qwen3-VL-MoE that transformers has saved is also read wrongly: its experts are not transposed as
the published ones are, and its text config has a `tie_word_embeddings` that transformers ignores.
"""

from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, bind, swapped

_VIT = "mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit"

PATCH = Patch(
    "mcore_bridge_qwen3_vl",
    "Gives deepstack features their whole gradient, and reads any Qwen3-VL-MoE.",
    [
        Target(
            f"{_VIT}._get_inputs_embeds(self, inputs_embeds, ...)",
            around(f"{__name__}:with_the_whole_deepstack_gradient"),
        ),
        Target(
            "mcore_bridge.config.parser:_get_tie_word_embeddings(config_dict)",
            around(f"{__name__}:is_tied"),
        ),
        Target(
            "mcore_bridge.bridge.gpt_bridge:GPTBridge._set_mlp_state"
            "(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, ...)",
            around(f"{__name__}:with_experts_as_they_are_stored"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix(
        [],
        "With sequence parallelism, deepstack features get 1/TP of their gradient. "
        "Experts that transformers saved load scrambled.",
    ),
)


def with_the_whole_deepstack_gradient(
    original: Original, vit: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    inputs = original(vit, *args, **kwargs)
    features, ranks = inputs["deepstack_visual_embeds"], vit.config.tensor_model_parallel_size
    if vit.config.sequence_parallel and features is not None and features.requires_grad:
        features.register_hook(lambda gradient: gradient * ranks)
    return inputs


def is_tied(original: Original, config_dict: dict[str, Any]) -> bool | None:
    if config_dict.get("model_type") == "qwen3_vl_moe" and "tie_word_embeddings" in config_dict:
        return config_dict["tie_word_embeddings"]
    return original(config_dict)


def with_experts_as_they_are_stored(
    original: Original, bridge: Any, *args: Any, **kwargs: Any
) -> Any:
    if bridge.model_type == "qwen3_vl_moe":
        given = bind(original, (bridge, *args), kwargs).arguments
        stored = given["to_mcore"] and given["hf_state_dict"].get(f"{given['hf_prefix']}down_proj")
        # As in transformers, a weight that fits the model is not transposed.
        _, rows, columns = stored.load_slice(slice(1)).shape if stored else (0, 0, 0)
        if rows == bridge.config.hidden_size != columns:
            with swapped(bridge, _get_need_transpose=lambda: False):
                return original(bridge, *args, **kwargs)
    return original(bridge, *args, **kwargs)
