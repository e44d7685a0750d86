"""In the larger Gemma 4 models an image's tokens see each other, in the sliding layers alone.
mcore-bridge lets them do so in all layers with the unfused backend. With any other it lets them in
none, and takes the setting out of the config that it exports. In the smaller models, sequence
parallelism multiplies one norm's gradient by the number of ranks, and images train the padding's
embedding.

It also fails on the config and the images' features as transformers 5.16 gives them.
"""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_GEMMA = "mcore_bridge.model.mm_gpts.gemma4"

PATCH = Patch(
    "mcore_bridge_gemma4",
    "Trains Gemma 4 as transformers does.",
    [
        Target(
            "mcore_bridge.config.parser:hf_to_mcore_config(hf_config)",
            around(f"{__name__}.logic:with_the_published_sizes"),
        ),
        Target(
            f"{_GEMMA}:Gemma4TextGPTModel.__init__(self, config, ...)",
            around(f"{__name__}.logic:build_the_text_model"),
        ),
        Target(
            f"{_GEMMA}:Gemma4TextGPTModel._update_attention_mask"
            "(self, attention_mask, mm_token_type_ids)",
            around(f"{__name__}.logic:bidirectional_in_the_window"),
        ),
        Target(
            f"{_GEMMA}:Gemma4Vit.get_inputs_embeds(self, inputs_embeds, kwargs)",
            around(f"{__name__}.logic:embed_images"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Gemma 4's images get wrong masks, and its per-layer inputs wrong gradients."),
)
