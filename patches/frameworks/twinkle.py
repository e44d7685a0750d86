"""On an NPU, twinkle's Megatron model demands MindSpeed, hands it the job's options, and patches
its context parallelism. Both steps are left out: our patches read Megatron's config.

Retire it when twinkle runs on an NPU with whichever adapter is installed.
"""

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Framework, Patch, Target, returning

_MEGATRON = "twinkle.model.megatron"
_RUNTIME = f"{_MEGATRON}._mindspeed_runtime"

PATCH = Patch(
    "twinkle",
    "Runs twinkle's Megatron model without MindSpeed.",
    [
        Target(f"{_RUNTIME}:ensure_mindspeed_adaptor_patched()", returning(None)),
        Target(f"{_RUNTIME}:configure_mindspeed_runtime_args(config)", returning(None)),
    ],
    framework=Framework(_MEGATRON, "twinkle-kit", oldest="0.5", newest="0.5"),
    needs=["mcore_bridge"],
    decline=decline_beside_mindspeed,
)
