"""ms-swift saves the random state of one data-parallel rank and resumes all ranks from it, so a
resumed job draws other dropout masks. It also casts a loaded model to 16 bits together with its
routers' fp32 biases, which changes the choice of experts. And with `--lora_bias all` it trains
biases that it saves in no adapter, which is refused.

Retire it when ms-swift saves every rank's state and the trained biases, and keeps routers' in fp32.
"""

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching.patch import Framework, Patch, Target
from npu_adapter.patching.wrap import around

_UTILS = "swift.megatron.utils.megatron_lm_utils"

PATCH = Patch(
    "ms_swift_state",
    "Resumes each of ms-swift's ranks from its own random state, and keeps router biases in fp32.",
    [
        Target(
            f"{_UTILS}:_get_rng_state",
            around(f"{__name__}.logic:random_state_of_every_rank"),
            parameters=["fsdp_dtensor", "data_parallel_random_init"],
        ),
        Target(
            f"{_UTILS}:load_mcore_checkpoint",
            around(f"{__name__}.logic:resume_from_own_random_state"),
            parameters=["args", "ddp_models", ...],
        ),
        Target(
            "swift.megatron.utils.megatron_fsdp_checkpoint:load_checkpoint",
            around(f"{__name__}.logic:load_fsdp_with_own_random_state"),
            parameters=["args", "state_dict", "model", "checkpoint_dir"],
        ),
        Target(
            "swift.megatron.trainers.base:BaseMegatronTrainer._prepare_peft_model",
            around(f"{__name__}.logic:refuse_biases_that_no_adapter_saves"),
            parameters=["self", "models"],
        ),
        Target(
            f"{_UTILS}:wrap_model",
            around(f"{__name__}.logic:wrap_keeping_router_biases"),
            parameters=["args", "models", ...],
        ),
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
)
