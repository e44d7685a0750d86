"""What a framework gets when it imports Huawei's adaptors in order to have Megatron adapted.

That job is done by the time a framework runs. MindSpeed's other parts are missing, and raise.
"""

from __future__ import annotations

from types import ModuleType

from npu_adapter.translation.stand_in_imports import is_absent
from npu_adapter.translation.stand_ins import module


def mindspeed() -> ModuleType:
    return module("mindspeed", megatron_adaptor=module("mindspeed.megatron_adaptor"))


def megatron_adaptor() -> ModuleType:
    return module("megatron_adaptor")


def decline_beside_mindspeed() -> str | None:
    return None if is_absent("mindspeed") else "MindSpeed is installed, and the framework uses it"
