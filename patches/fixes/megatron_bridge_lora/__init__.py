"""Megatron-Bridge's LoRA adapters train another model than the one that it exports:

- Where the caller sums a layer's output, as for experts under expert tensor parallelism and for
  overlapped shared experts, they communicate too little or twice, and partly outside autograd.
- The copies of an adapter that experts share start from different values, and each counts in the
  gradient norm. The shards of a per-expert adapter start from the same values.
- Without expert parallelism, an expert's adapter is reduced over the dense layers' replicas.
- Under sequence parallelism, a replicated layer's adapter mixes the tokens of different ranks.
- Under expert tensor parallelism, the export confuses the rows of the gate and up projections.

DoRA is refused where it would be wrong: on row-parallel shards, and in an export.

Retire it when tests/frameworks/verl/test_bridge.py passes without it.
"""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_UTILS = "megatron.bridge.peft.utils"
_EXPORT = "megatron.bridge.models.conversion.peft_bridge:MegatronPeftBridge"

PATCH = Patch(
    "megatron_bridge_lora",
    "Fixes Megatron-Bridge's LoRA on experts and routers under tensor and expert parallelism.",
    [
        Target(
            f"{_UTILS}:ParallelLinearAdapter.__init__(self, in_features, out_features, dim, ...)",
            around(f"{__name__}.logic:build_adapter"),
        ),
        Target(
            f"{_UTILS}:ParallelLinearAdapter.forward(self, x, ...)",
            around(f"{__name__}.logic:on_the_whole_sequence"),
        ),
        Target(
            f"{_UTILS}:GroupedExpertLinearAdapter.__init__"
            "(self, in_features, out_features, dim, ...)",
            around(f"{__name__}.logic:build_per_expert_adapter"),
        ),
        Target(
            f"{_UTILS}:GroupedExpertLinearAdapter._gather_along_last_dim(self, tensor)",
            around(f"{__name__}.logic:without_a_gather"),
        ),
        Target(f"{_UTILS}:pad_seq_to_mult(x, mult)", around(f"{__name__}.logic:unpadded")),
        Target(
            f"{_EXPORT}.build_adapter_conversion_tasks(self, megatron_model, ...)",
            around(f"{__name__}.logic:export_gates_first"),
        ),
    ],
    framework=Framework("megatron.bridge", "megatron-bridge", oldest="0.5", newest="0.5"),
    fix=Fix(
        [], "Under TP or EP, LoRA on experts and routers trains another model than it exports."
    ),
)
