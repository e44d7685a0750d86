"""On an NPU, ms-swift's Megatron commands import MindSpeed and patch its internals, and without
Apex they turn gradient accumulation fusion off. Their source is translated, both imports get
stand-ins, and the fixes that are meant for MindSpeed's own code are left out.

Retire it when ms-swift runs on an NPU with whichever adapter is installed.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from npu_adapter import log
from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Framework, Patch, StandIn, Target, around, returning
from npu_adapter.patching.in_call import bind, swapped
from npu_adapter.translation.stand_ins import module

_MEGATRON = "swift.megatron"
_ARGUMENTS = f"{_MEGATRON}.arguments.megatron_args"

PATCH = Patch(
    "ms_swift",
    "Runs ms-swift's Megatron commands without MindSpeed or Apex.",
    [
        # Would put a module of its own into sys.modules, under MindSpeed's name.
        Target("swift.model.npu_patch.mindspeed:prepare_mindspeed_gdn_import()", returning(None)),
        Target("swift.model.npu_patcher:patch_mindspeed_fla_gdn_implementation()", returning(None)),
        # Hands the job's options to MindSpeed. Our patches read them from Megatron's config.
        Target("swift.model.npu_patcher:apply_mindspeed_patches(megatron_args)", returning(None)),
        # Allocates TransformerEngine's buffers for tp_comm_overlap, which our layers do not use.
        Target(
            f"{_MEGATRON}.utils.megatron_lm_utils:initialize_tp_communicators(args, config)",
            returning(None),
        ),
        Target(
            f"{_ARGUMENTS}:MegatronArguments._init_attention_backend(self)",
            around(f"{__name__}:any_flash_attention"),
        ),
        Target(
            f"{_MEGATRON}.model.utils:MegatronBridgeBackend.save_weights(self, models, ...)",
            around(f"{__name__}:described_as_stored"),
        ),
    ],
    framework=Framework(_MEGATRON, "ms-swift", oldest="4.6", newest="4.6"),
    translates=[_MEGATRON],
    stand_ins=[StandIn("apex", f"{__name__}:apex", seen_by=[_ARGUMENTS])],
    needs=["megatron_source", "te_spec"],
    decline=decline_beside_mindspeed,
)


def apex() -> ModuleType:
    """ms-swift imports it only to learn whether Megatron can fuse gradient accumulation."""
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        raise ModuleNotFoundError("No module named 'apex'", name="apex")
    return module("apex")


def described_as_stored(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It takes ``--fp8_param_gather`` for FP8 weights, and would say so in config.json."""
    given = bind(original, args, kwargs).arguments
    if given.get("args") is None or given["models"][0].config.fp8_param:
        return original(*args, **kwargs)
    with swapped(given["args"], fp8_param_gather=False):
        return original(*args, **kwargs)


def any_flash_attention(original: Callable[[Any], None], arguments: Any) -> None:
    if arguments.attention_backend in ("flash_2", "flash_3", "flash_4"):
        log.warn_on_rank_zero(
            f"--attention_backend {arguments.attention_backend} names one of NVIDIA's kernels. "
            "The NPU's fused attention runs instead."
        )
        arguments.attention_backend = "flash"
    original(arguments)
