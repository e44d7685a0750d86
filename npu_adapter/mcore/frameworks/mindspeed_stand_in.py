"""What translated code gets when it imports Huawei's adaptors in order to have Megatron adapted.

That job is done by the time it runs. MindSpeed's other parts are missing, and raise.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from npu_adapter.log import warn_on_rank_zero
from npu_adapter.translation.stand_in_imports import is_absent
from npu_adapter.translation.stand_ins import module


def mindspeed() -> ModuleType:
    return module("mindspeed", megatron_adaptor=_adaptor("mindspeed.megatron_adaptor"))


def mindspeed_llm() -> ModuleType:
    names = "megatron_adaptor", "megatron_adaptor_v2"
    adaptors = {name: _adaptor(f"mindspeed_llm.tasks.{name}") for name in names}
    return module("mindspeed_llm", tasks=module("mindspeed_llm.tasks", **adaptors), **adaptors)


def megatron_adaptor() -> ModuleType:
    return _adaptor("megatron_adaptor")


def _adaptor(name: str) -> ModuleType:
    return module(name, repatch=_repatch)


def _repatch(args: Mapping[str, Any]) -> None:
    from npu_adapter.mcore.options.mindspeed_flags import check_options

    check_options(args)
    warn_on_rank_zero("repatch() changes nothing: options are read from Megatron's own config.")


def decline_beside_mindspeed() -> str | None:
    return None if is_absent("mindspeed") else "MindSpeed is installed, and the framework uses it"
