"""Megatron spells its device "cuda" in hundreds of places, comparisons among them, which no
attribute patch can reach. So its source is translated as it is imported.

Retire it when Megatron is written against ``torch.accelerator``.
"""

from npu_adapter.patching import Patch

PATCH = Patch(
    "megatron_source",
    "Translates Megatron's CUDA spellings to the NPU's as its modules are imported.",
    translates=["megatron"],
)
