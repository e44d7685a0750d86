"""Under sequence parallelism each rank takes the deepstack features of its share of the sequence,
so their gradients must be summed. Megatron averages those of a transformers module over the ranks.
"""

from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

_VIT = "mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit"

PATCH = Patch(
    "mcore_bridge_qwen3_vl",
    "Gives Qwen3-VL's and Qwen3-Omni's deepstack features their whole gradient.",
    [
        Target(
            f"{_VIT}._get_inputs_embeds(self, inputs_embeds, ...)",
            around(f"{__name__}:with_the_whole_deepstack_gradient"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "With sequence parallelism, deepstack features get 1/TP of their gradient."),
)


def with_the_whole_deepstack_gradient(
    original: Original, vit: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    inputs = original(vit, *args, **kwargs)
    features, ranks = inputs["deepstack_visual_embeds"], vit.config.tensor_model_parallel_size
    if vit.config.sequence_parallel and features is not None and features.requires_grad:
        features.register_hook(lambda gradient: gradient * ranks)
    return inputs
