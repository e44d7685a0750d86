"""The conditions that several options share."""

from __future__ import annotations

from typing import Any

from npu_adapter.mcore.options.declarations import Condition
from npu_adapter.patching.releases import find_megatron, parse_release


def given(field: str) -> Condition:
    return Condition(f"with `{_flag(field)}`", lambda s: getattr(s, field, False))


def not_given(field: str) -> Condition:
    return Condition(f"without `{_flag(field)}`", lambda s: not getattr(s, field, False))


def absent(package: str, name: str) -> Condition:
    def is_absent(settings: object) -> bool:
        from npu_adapter.translation.packages import is_usable

        return not is_usable(package)

    return Condition(f"on a host without {name}", is_absent)


def before(release: str) -> Condition:
    return Condition(
        f"before Megatron {release}", lambda _: find_megatron().release < parse_release(release)
    )


def since(release: str) -> Condition:
    return Condition(f"from Megatron {release}", lambda settings: not before(release)(settings))


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _lacks_masks(args: Any) -> bool:
    chunks = getattr(args, "virtual_pipeline_model_parallel_size", None)  # validate_args sets it.
    stages = args.pipeline_model_parallel_size * (chunks or 1)
    return stages > 2 or not getattr(args, "create_attention_mask_in_dataloader", True)


WITHOUT_MASKS = Condition("where a pipeline stage is given no mask", _lacks_masks)
WITHOUT_TE = absent("transformer_engine", "TransformerEngine")
