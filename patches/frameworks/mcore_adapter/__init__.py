"""ROLL's mcore_adapter, which is also LlamaFactory's route to Megatron, imports TransformerEngine
to choose the names of grouped experts and to cut packs for context parallelism. Its fused loss is
a kernel for NVIDIA cards, and its LoRA sizes adapters by TransformerEngine's attributes. Its models
are translated, and it gets a stand-in, Megatron's fused loss, and the sizes of each rank's shard.
Its trainer gets packs that context parallelism can cut, which LlamaFactory does not make.

Retire it when mcore_adapter asks Megatron's layers what they support.
"""

from npu_adapter.patching import Framework, Patch, StandIn, Target, around, returning

_MODELS = "mcore_adapter.models"

PATCH = Patch(
    "mcore_adapter",
    "Runs ROLL's mcore_adapter, and LlamaFactory on it, without TransformerEngine.",
    [
        Target(
            f"{_MODELS}.model_factory:McaGPTModel.compute_language_model_loss"
            "(self, labels, logits)",
            around(f"{__name__}.logic:megatrons_loss"),
        ),
        Target(
            "mcore_adapter.adapters.lora_layer:LoraParallelLinear.update_layer"
            "(self, adapter_name, ...)",
            around(f"{__name__}.logic:with_adapters_like_the_layer"),
        ),
        Target(
            "mcore_adapter.trainer.trainer:McaTrainer._packing_sequence(self, inputs)",
            around(f"{__name__}.logic:with_aligned_documents"),
        ),
        # Its copy of torch's check returns True for a sound plan, which 2.13 takes for errors.
        Target("mcore_adapter.patcher:patch_torch_validate_global_plan()", returning(None)),
    ],
    framework=Framework("mcore_adapter", "mcore-adapter", oldest="0.10", newest="0.10"),
    # The rest of it tells CUDA from the NPU by itself, and must get true answers.
    translates=[_MODELS],
    stand_ins=[
        StandIn(
            "transformer_engine",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine",
            seen_by=[f"{_MODELS}.converter", f"{_MODELS}.model_utils"],
        ),
        StandIn(
            "transformer_engine_torch",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine_torch",
            seen_by=[f"{_MODELS}.model_utils"],
        ),
    ],
    needs=["megatron_source", "te_spec"],
)
