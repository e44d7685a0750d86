"""The scans of hybrid models recompute their intermediate results in backward, as the CUDA kernels
do. In plain torch that costs more, so a job with memory to spare can keep them.

Retire it when torch_npu can train the gated delta rule and Mamba-2's scan.
"""

from npu_adapter.patching import Patch, Target, constant

PATCH = Patch(
    "keep_scans",
    "Keeps the intermediate results of the delta rule and Mamba-2: faster, for more memory.",
    [Target("npu_adapter.ops.ssm.switches:keep_scans", constant(True))],
    default=False,
    feature=["npu_adapter.ops.ssm.chunks:_keep"],
)
