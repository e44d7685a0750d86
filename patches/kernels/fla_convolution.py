"""flash-linear-attention has a causal convolution for Triton-Ascend. Its backward has been seen to
overflow an A3's on-chip buffer, so it has a switch of its own.

Retire it when torch_npu can train the gated delta net.
"""

from npu_adapter.mcore.options.conditions import absent
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, constant

PATCH = Patch(
    "fla_convolution",
    "Runs the delta net's convolution on flash-linear-attention's Ascend kernel.",
    [Target("npu_adapter.ops.ssm.switches:fla_convolution", constant(True))],
    needs=["gated_delta_net"],
    default=False,
    options=[
        Refusal(
            "experimental_attention_variant",
            "the patch fla_convolution needs it. Install fla-core[npu], or leave the patch off",
            values=["gated_delta_net", "gdn"],
            only_if=absent("fla", "flash-linear-attention"),
        )
    ],
    feature=["npu_adapter.ops.ssm.convolution:_convolution_of_fla"],
)
