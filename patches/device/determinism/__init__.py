"""Megatron's deterministic mode knows NCCL and NVIDIA's kernels: it demands NCCL_ALGO, refuses
flash attention, and as a config field leaves the rest to TransformerEngine. On an NPU, the backward
of RMSNorm and of embeddings, and HCCL's reductions, sum in no fixed order until they are told to.

Retire it when Megatron lets a backend say what determinism takes.
"""

from npu_adapter.mcore.options.declarations import Accepts, CheckArguments, CheckConfig
from npu_adapter.patching import Patch

PATCH = Patch(
    "determinism",
    "Makes --deterministic-mode fix the order of sums in the NPU's kernels and in HCCL.",
    options=[
        # The NPU's attention is the same kernel with or without the flag, and can be deterministic.
        Accepts("use_flash_attn", checker="arguments"),
        CheckArguments(f"{__name__}.logic:before_megatrons_check", first=True),
        CheckConfig(f"{__name__}.logic:turn_on_if_asked"),
    ],
)
