"""On A2 and A3, torch_npu computes the tanh form of GELU whatever ``approximate`` says. A model
that asks for the exact form, as Megatron's default does, gets other values and gradients than on a
GPU. ``npu_gelu`` has both forms, and takes over for every caller in the process.

Retire it when torch_npu heeds the argument. TORCH_NPU_USE_COMPATIBLE_IMPL=1 makes it do so, but
changes matmuls and collectives too.
"""

from npu_adapter.patching import Patch, Target, while_on

PATCH = Patch(
    "gelu",
    "Computes GELU in the form that is asked for, where torch_npu always takes the tanh form.",
    [Target("torch.nn.functional:gelu", while_on("npu_adapter.ops.gelu:as_torchs_kernels"))],
    operators=["npu_gelu", "npu_gelu_backward"],
    feature=["npu_adapter.ops.gelu:gelu"],
)
