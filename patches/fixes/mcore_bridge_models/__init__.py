"""Parts of mcore-bridge's models are missing, or depend on the layout of ranks:

- ERNIE 4.5 chooses its experts without the router's bias, and is exported without it.
- DeepSeek-V3 and MiniMax-M2 route by a softmax when their config names no `scoring_func`, and
  the second loses the norms of its queries and keys without `use_qk_norm`.
- A sigmoid router ignores `norm_topk_prob=false`. That is refused.
- Nemotron-H's dense layers are never converted, nor are the adapters of its MLPs and experts.
- Under sequence parallelism, Qwen3-VL's and Qwen3-Omni's deepstack features get 1/TP of their
  gradient.
- Multi-token prediction divides by each context-parallel rank's own count of tokens.

Retire each part when mcore-bridge has it.
"""

from npu_adapter.patching.patch import Framework, Patch, Target
from npu_adapter.patching.wrap import around

_ROUTER = "mcore_bridge.model.modules.topk_router:TopKRouter"
_NEMOTRON = "mcore_bridge.model.gpts.nemotron_h:NemotronHBridge"

PATCH = Patch(
    "mcore_bridge_models",
    "Fixes mcore-bridge's routers, Nemotron-H, Qwen3-VL and multi-token prediction.",
    [
        Target(
            "mcore_bridge.config.parser:_convert_config",
            around(f"{__name__}.logic:with_implied_settings"),
            parameters=["config", ...],
        ),
        Target(
            f"{_ROUTER}.__init__",
            around(f"{__name__}.logic:router_with_ernies_bias"),
            parameters=["self", "config", ...],
        ),
        Target(
            f"{_ROUTER}.routing",
            around(f"{__name__}.logic:route_with_ernies_bias"),
            parameters=["self", "logits", ...],
        ),
        Target(
            "mcore_bridge.bridge.gpt_bridge:GPTBridge._set_router",
            around(f"{__name__}.logic:convert_ernies_bias"),
            parameters=["self", "mg_mlp", "hf_state_dict", "to_mcore", "kwargs"],
        ),
        Target(
            f"{_NEMOTRON}._set_layer_mlp",
            around(f"{__name__}.logic:convert_nemotrons_dense_layer"),
            parameters=["self", "mg_layer", "hf_state_dict", "layer_idx", "to_mcore", "is_mtp"],
        ),
        Target(
            f"{_NEMOTRON}._set_mlp_state",
            around(f"{__name__}.logic:convert_nemotrons_adapters"),
            parameters=["self", "mg_mlp", "hf_state_dict", "hf_prefix", "layer_idx", ...],
        ),
        Target(
            "mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit._get_inputs_embeds",
            around(f"{__name__}.logic:with_the_whole_deepstack_gradient"),
            parameters=["self", "inputs_embeds", ...],
        ),
        Target(
            "mcore_bridge.model.gpt_model:GPTModel._postprocess",
            around(f"{__name__}.logic:mtp_over_whole_sequences"),
            parameters=["self", "hidden_states", "input_ids", "position_ids", "labels", ...],
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
)
