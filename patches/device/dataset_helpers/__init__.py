"""At start Megatron runs ``make`` for its dataset helper, although wheels ship the helper built
and no Makefile. Up to 0.16 it also runs nvcc. Only those two calls change: the barriers around
them, which keep other ranks from loading a half-built helper, stay.

Retire it when Megatron builds nothing at start.
"""

from npu_adapter.patching import Patch, Target, around, returning

PATCH = Patch(
    "dataset_helpers",
    "Skips nvcc at start, and make when the dataset helper is already built.",
    [
        Target(
            "megatron.core.datasets.utils:compile_helpers()",
            around(f"{__name__}.logic:compile_helpers"),
        ),
        Target("megatron.legacy.fused_kernels:load(args)", returning(None), until="0.16"),
    ],
)
