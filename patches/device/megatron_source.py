"""Megatron spells its device "cuda" in hundreds of places, comparisons among them, which no
attribute patch can reach. So its source is translated as it is imported. In translated code, an
import of one of Huawei's adaptors gets a stand-in, since its job is done.

Retire it when Megatron is written against ``torch.accelerator``.
"""

from npu_adapter.patching import Patch, StandIn

PATCH = Patch(
    "megatron_source",
    "Translates Megatron's CUDA spellings to the NPU's as its modules are imported.",
    translates=["megatron"],
    stand_ins=[
        StandIn(
            "megatron_adaptor",
            "npu_adapter.mcore.frameworks.mindspeed_stand_in:megatron_adaptor",
            also="translated",
        ),
        StandIn(
            "mindspeed",
            "npu_adapter.mcore.frameworks.mindspeed_stand_in:mindspeed",
            also="translated",
        ),
        StandIn(
            "mindspeed_llm",
            "npu_adapter.mcore.frameworks.mindspeed_stand_in:mindspeed_llm",
            also="translated",
        ),
    ],
)
