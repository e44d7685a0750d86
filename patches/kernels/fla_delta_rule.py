"""flash-linear-attention trains the gated delta rule on Triton-Ascend, in far fewer passes than
plain torch. It is not part of the wheel, so it is the user's choice.

Retire it when torch_npu can train the gated delta net.
"""

from npu_adapter.mcore.options.conditions import absent
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, constant

PATCH = Patch(
    "fla_delta_rule",
    "Trains the gated delta rule on flash-linear-attention's Ascend kernels.",
    [Target("npu_adapter.ops.ssm.switches:fla_delta_rule", constant(True))],
    needs=["gated_delta_net"],
    default=False,
    options=[
        Refusal(
            "experimental_attention_variant",
            "the patch fla_delta_rule needs it. Install fla-core[npu], or leave the patch off",
            values=["gated_delta_net", "gdn"],
            only_if=absent("fla", "flash-linear-attention"),
        )
    ],
    feature=["npu_adapter.ops.ssm.gated_delta_rule:_rule_of_fla"],
)
