"""From Megatron 0.19, MLA without a low-rank query, as in DeepSeek-V2-Lite and Moonlight, gets a
norm before its query's projection. Those models have none, so mcore-bridge cannot fill it.
"""

import sys
from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, swapped

PATCH = Patch(
    "mcore_bridge_mla",
    "Builds DeepSeek-V2-Lite without an extra norm.",
    [
        Target(
            "mcore_bridge.model.register:ModelLoader.build_model(self, ...)",
            around(f"{__name__}:with_a_plain_query_projection"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], None),
)


def with_a_plain_query_projection(
    original: Original, loader: Any, *args: Any, **kwargs: Any
) -> Any:
    attention = sys.modules["megatron.core.transformer.multi_latent_attention"]
    resolver: Any = getattr(attention, "QKNormConfigResolver", None)
    if resolver is None or loader.config.q_lora_rank is not None:
        return original(loader, *args, **kwargs)

    class AsInTheSpec(resolver):
        def resolve(self) -> dict[str, Any]:
            return {**super().resolve(), "linear_q_proj": self.submodules.linear_q_proj}

    with swapped(attention, QKNormConfigResolver=AsInTheSpec):
        return original(loader, *args, **kwargs)
