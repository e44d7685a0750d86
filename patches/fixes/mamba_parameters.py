"""The Mamba mixer reads its decay, its step's bias and its skip weights, and from 0.19 its
convolution, through references that it takes when it is built. FSDP2, and a load that assigns new
parameters, leave those behind: the layer runs on its first values, and the real ones never train.

Retire it when ``MambaContextParallel`` reads the parameters from the mixer.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_MIXER = "megatron.core.ssm.mamba_mixer:MambaMixer"

PATCH = Patch(
    "mamba_parameters",
    "Makes Mamba read its present parameters after FSDP2 or a load has replaced them.",
    [
        Target(f"{_MIXER}.{method}(self, ...)", around(f"{__name__}:run"), since=since, shared=True)
        for method, since in (("forward", "0.13"), ("forward_pre_attn_and_core_attn", "0.20"))
    ],
    fix=Fix([], "Under FSDP2, or with replaced parameters, Mamba's decay keeps its first values."),
)


def run(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    held = vars(self.cp)
    for name in held:
        if name.endswith("_cp1"):
            held[name] = getattr(self, name.removesuffix("_cp1"))
    return original(self, *args, **kwargs)
