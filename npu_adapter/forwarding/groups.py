"""Maps NCCL's backend name, timeout and group options to HCCL's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.forwarding.devices import to_npu
from npu_adapter.log import warn_once
from npu_adapter.patching.in_call import signature_of

_HCCL_KEYS = ("hccl_", "qos_", "group_name")
_PRIORITY = "is_high_priority_stream"
_NCCL_TIMEOUT = timedelta(minutes=10)
_HCCL_EXEC_SECONDS = 1836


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
    if "hccl" in str(call.arguments.get("backend") or "hccl").lower():
        _pass_on_timeout(call.arguments.get("timeout") or _NCCL_TIMEOUT)
    return create_group(*call.args, **call.kwargs)


def _pass_on_timeout(timeout: timedelta) -> None:
    """HCCL keeps limits of its own, for all groups, and reads them once from the environment."""
    if not isinstance(timeout, timedelta):
        return  # torch names the mistake.
    seconds = int(timeout.total_seconds())
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, 120), 7200)))
    # Just before torch_npu's watchdog ends the process, so that HCCL can log which peer was late.
    # Never lowered: the watchdog keeps a shorter timeout, and another group's may be longer.
    if (before_watchdog := min(seconds - 30, 2**31 - 1)) > _HCCL_EXEC_SECONDS:
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(before_watchdog))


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


def get_nccl_options(pg_name: str, nccl_comm_cfgs: Mapping[str, Any] | None) -> Any:
    """In YAML, a file, a group or a value that was left empty is None, and asks for nothing."""
    groups = _given(nccl_comm_cfgs, "The communicator config")
    if pg_name not in groups:
        return None
    where = f"The group {pg_name!r} of the communicator config"
    return hccl_options(pg_name, _given(groups[pg_name], where))


def _given(entries: Any, where: str) -> dict[str, Any]:
    if not isinstance(entries, Mapping | None):
        raise AdapterError(f"{where} is {entries!r}. Write its entries as 'name: value' lines.")
    return {str(key): value for key, value in (entries or {}).items() if value is not None}


def hccl_options(group: str, config: Mapping[str, Any]) -> Any:
    """Build HCCL's options from one group's entry in Megatron's communicator config."""
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    ours = {key: value for key, value in config.items() if key.startswith(_HCCL_KEYS)}
    for key, value in ours.items():
        if not (isinstance(value, str) or (type(value) is int and -(2**31) <= value < 2**64)):
            raise AdapterError(
                f"The group {group!r} of the communicator config has {key}: {value!r}. Give a "
                "whole number or a text."
            )
    options.hccl_config = ours
    if config.get(_PRIORITY):
        options.is_high_priority_stream = True
        warn_once(
            "torch_npu ignores high-priority streams for single groups. "
            "TORCH_HCCL_HIGH_PRIORITY=1 gives them to all groups."
        )
    if unused := sorted(set(config) - set(options.hccl_config) - {_PRIORITY}):
        warn_once(f"HCCL has no {', '.join(unused)}: the group {group!r} is made without them.")
    return options
