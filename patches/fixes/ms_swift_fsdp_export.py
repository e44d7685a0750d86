"""Under Megatron-FSDP, ms-swift exports whatever the parameters hold at that moment: it fails on
shards, and reads experts from memory that nothing has been gathered into.
"""

import sys
from typing import Any

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, swapped

_BASE = "swift.megatron.trainers.base"

PATCH = Patch(
    "ms_swift_fsdp_export",
    "Gathers Megatron-FSDP's weights for an export.",
    [
        Target(
            f"{_BASE}:BaseMegatronTrainer.save_checkpoint(self)",
            around(f"{__name__}:export_whole_weights", only_if="args.use_megatron_fsdp"),
        )
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
    fix=Fix([], "Under Megatron-FSDP, experts are exported from unset memory."),
)


def export_whole_weights(original: Original, trainer: Any) -> Any:
    if not trainer.args.save_safetensors:
        return original(trainer)
    base = sys.modules[_BASE]
    save_shards, models = base.save_mcore_checkpoint, [m.module for m in trainer.wrapped_models]

    def save_and_gather(*args: Any, **kwargs: Any) -> Any:
        result = save_shards(*args, **kwargs)
        for model in models:
            model.start_param_sync(force_sync=True)
            model._replace_param_with_raw_if_needed()
        return result

    with swapped(base, save_mcore_checkpoint=save_and_gather):
        result = original(trainer)
    for model in models:
        model.synchronize_param_gather()  # Frees what was gathered.
    return result
