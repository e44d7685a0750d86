"""ms-swift saves the random state of one data-parallel rank, and resumes all ranks from it."""

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Fix, Framework, Patch, Target, around

_UTILS = "swift.megatron.utils.megatron_lm_utils"

PATCH = Patch(
    "ms_swift_rng_state",
    "Resumes each of ms-swift's ranks from its own random state.",
    [
        Target(
            f"{_UTILS}:_get_rng_state(fsdp_dtensor, data_parallel_random_init)",
            around(f"{__name__}.logic:random_state_of_every_rank"),
        ),
        Target(
            f"{_UTILS}:load_mcore_checkpoint(args, ddp_models, ...)",
            around(f"{__name__}.logic:resume_from_own_random_state"),
        ),
        Target(
            "swift.megatron.utils.megatron_fsdp_checkpoint:"
            "load_checkpoint(args, state_dict, model, checkpoint_dir)",
            around(f"{__name__}.logic:load_fsdp_with_own_random_state"),
        ),
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
    fix=Fix([], "A resumed job draws other dropout masks."),
)
