"""flash-linear-attention has a Triton-Ascend kernel that normalises queries and keys, for a user
who wants the numbers of other jobs on that package. Ours is ``npu_rms_norm``.

Retire it when torch_npu can train the gated delta net.
"""

from npu_adapter.mcore.options.conditions import absent
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, constant

PATCH = Patch(
    "fla_l2norm",
    "Normalises the delta net's queries and keys on flash-linear-attention's Ascend kernel.",
    [Target("npu_adapter.ops.ssm.switches:fla_l2norm", constant(True))],
    needs=["gated_delta_net"],
    default=False,
    options=[
        Refusal(
            "experimental_attention_variant",
            "the patch fla_l2norm needs it. Install fla-core[npu], or leave the patch off",
            values=["gated_delta_net", "gdn"],
            only_if=absent("fla", "flash-linear-attention"),
        )
    ],
    feature=["npu_adapter.ops.ssm.gated_delta_rule:_l2norm_of_fla"],
)
