"""mcore-bridge undoes a merge by subtracting, which rounds the base weights each time."""

from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

_LORA = "mcore_bridge.tuners.lora:LoraParallelLinear"

PATCH = Patch(
    "mcore_bridge_lora_merge",
    "Keeps base weights exact over a LoRA merge, by a copy in host memory.",
    [
        Target(f"{_LORA}.merge(self, ...)", around(f"{__name__}:merge_keeping_a_copy")),
        Target(f"{_LORA}.unmerge(self)", around(f"{__name__}:unmerge_from_the_copy")),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Each merged save and each rollout rounds LoRA's base weights."),
)


def merge_keeping_a_copy(original: Original, lora: Any, *args: Any, **kwargs: Any) -> None:
    if not lora.merged:
        lora._unmerged = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in lora.get_base_layer().named_parameters(recurse=False)
            if name.startswith("weight")
        }
    original(lora, *args, **kwargs)


def unmerge_from_the_copy(original: Original, lora: Any) -> None:
    kept, was_merged = vars(lora).pop("_unmerged", {}), lora.merged
    original(lora)
    for name, values in kept.items() if was_merged else ():
        getattr(lora.get_base_layer(), name).detach().copy_(values)
