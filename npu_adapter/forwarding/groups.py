"""Maps NCCL's backend name and group options to HCCL's."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from npu_adapter.forwarding.devices import to_npu
from npu_adapter.log import warn_once
from npu_adapter.patching.in_call import signature_of

_HCCL_KEYS = ("hccl_", "qos_", "group_name")
_PRIORITY = "is_high_priority_stream"


def hccl_backend(backend: Any) -> Any:
    """Translate ``"nccl"``, also within a list such as ``"cpu:gloo,cuda:nccl"``."""
    if not isinstance(backend, str) or "nccl" not in backend.lower():
        return backend
    return re.sub(r"\bnccl\b", "hccl", re.sub(r"\bcuda:", "npu:", backend.lower()))


def with_hccl(create_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = signature_of(create_group).bind(*args, **kwargs)
    if "backend" in call.arguments:
        call.arguments["backend"] = hccl_backend(call.arguments["backend"])
    if "device_id" in call.arguments:
        call.arguments["device_id"] = _unbound(call.arguments["device_id"])
    return create_group(*call.args, **call.kwargs)


def _unbound(device_id: Any) -> Any:
    """Select an NPU instead of binding the group to it.

    HCCL makes no use of the binding, and every later Gloo group would inherit it and fail.
    """
    import torch
    import torch_npu

    device = torch.device("npu", device_id) if isinstance(device_id, int) else to_npu(device_id)
    if getattr(device, "type", None) != "npu":
        return device_id
    if device.index is not None:
        torch_npu.npu.set_device(device)
    return None


def get_nccl_options(pg_name: str, nccl_comm_cfgs: Mapping[str, Any]) -> Any:
    return hccl_options(pg_name, nccl_comm_cfgs[pg_name]) if pg_name in nccl_comm_cfgs else None


def hccl_options(group: str, config: Mapping[str, Any]) -> Any:
    """Build HCCL's options from one group's entry in Megatron's communicator config."""
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {
        key: value for key, value in config.items() if key.startswith(_HCCL_KEYS)
    }
    if config.get(_PRIORITY):
        options.is_high_priority_stream = True
        warn_once(
            "torch_npu ignores high-priority streams for single groups. "
            "TORCH_HCCL_HIGH_PRIORITY=1 gives them to all groups."
        )
    if unused := sorted(set(config) - set(options.hccl_config) - {_PRIORITY}):
        warn_once(f"HCCL has no {', '.join(unused)}: the group {group!r} is made without them.")
    return options
