"""A kernel that is wrong for some shape, on some chip or release of CANN, raises no error: the job
trains on wrong numbers. So each kernel is compared with plain torch when it first meets a kind of
input, and a wrong one is replaced. docs/guards.md has the details.

It is not to be retired.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import while_on

PATCH = Patch(
    "kernel_guard",
    "Checks each fused kernel at its first call with a kind of input, and replaces a wrong one.",
    [Target("torch:ops", while_on("npu_adapter.ops.guard:switched_on"))],
    feature=["npu_adapter.ops.guard.limits:compare_all"],
)
