"""With tied embeddings, multi-token prediction and a pipeline, the last stage allocates an output
weight that it never uses, and then asserts that it has none: no distributed checkpoint can be
saved or loaded. With ``overlap_grad_reduce``, the second step asserts for want of its gradient.
Learned positions are copied to that stage too and never tied, so they are refused.

Retire it when Megatron no longer allocates that weight.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "tied_head",
    "Trains, saves and loads a pipeline with tied embeddings and multi-token prediction.",
    [
        Target(
            "megatron.core.models.common.language_module.language_module:"
            "LanguageModule.tie_embeddings_and_output_weights_state_dict"
            "(self, sharded_state_dict, output_layer_weight_key, first_stage_word_emb_key, ...)",
            around(f"{__name__}.logic:tie_in_state"),
        ),
        Target(
            "megatron.core.distributed.distributed_data_parallel:"
            "DistributedDataParallel.__init__(self, config, ddp_config, module, ...)",
            around(f"{__name__}.logic:init_data_parallel"),
            shared=True,
        ),
    ],
    feature=[f"{__name__}.logic:tie_in_state"],
    fix=Fix([], None),
)
