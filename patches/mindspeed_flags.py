"""Launch scripts written for MindSpeed ask for each fused kernel with a flag that Megatron's
parser rejects. The kernels are on by default here, so the flags are accepted and change nothing.

Retire it when such scripts are no longer carried over.
"""

from npu_adapter.mcore.options.declarations import Flag
from npu_adapter.patching.patch import Patch

_KERNELS = {
    "--use-flash-attn": "attention",
    "--use-fused-rmsnorm": "RMSNorm",
    "--use-fused-swiglu": "SwiGLU",
    "--use-fused-rotary-pos-emb": "RoPE",
}
_FLAGS = [
    Flag(
        option,
        on_config=False,
        action="store_true",
        help=f"Changes nothing: fused {kernel} is on by default.",
    )
    for option, kernel in _KERNELS.items()
]

PATCH = Patch(
    "mindspeed_flags",
    "Accepts MindSpeed's flags for the fused kernels, so that launch scripts carry over.",
    options=_FLAGS,
)
