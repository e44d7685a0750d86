"""Llama 4 attends within chunks of 8,192 tokens, and scales its queries beyond the first.
mcore-bridge does neither, so a longer sequence is refused.
"""

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, bind

PATCH = Patch(
    "mcore_bridge_llama4",
    "Stops Llama 4 at a sequence that needs its chunked attention.",
    [
        Target(
            "mcore_bridge.model.mm_gpt_model:"
            "MultimodalGPTModel.forward(self, input_ids, position_ids, ...)",
            around(f"{__name__}:within_one_chunk"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Llama 4 attends across its chunks."),
)


def within_one_chunk(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if model.config.hf_model_type == "llama4":
        given = bind(original, (model, *args), kwargs).arguments
        positions, pack = given["position_ids"], given.get("packed_seq_params")
        share = 0 if positions is None else positions.shape[-1]
        length = pack.max_seqlen_q if pack else share * model.config.context_parallel_size
        chunk = model.config.hf_config.text_config.attention_chunk_size
        if chunk and length > chunk:
            raise UnsupportedError(
                f"This sequence has {length} tokens, and mcore-bridge lacks Llama 4's attention in "
                f"chunks of {chunk}. Set --max_length {chunk} or less."
            )
    return original(model, *args, **kwargs)
