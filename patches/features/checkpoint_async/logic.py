"""Chooses the writer of an asynchronous save."""

from __future__ import annotations

import functools
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.saving import async_writer
from npu_adapter.patching import Original
from npu_adapter.translation.packages import is_usable


def get_async_strategy(
    original: Original, async_strategy: str = "nvrx", module: str | None = None
) -> Any:
    return original("mcore" if async_strategy == "nvrx" else async_strategy, module)


def strategy_for_dtensors(original: Original, *args: Any, **kwargs: Any) -> Any:
    """For torch_dcp and fsdp_dtensor, Megatron passes arguments that its own writer lacks."""
    name, parts = original(*args, **kwargs)
    return name, {
        **parts,
        "FileSystemWriterAsync": async_writer.FileSystemWriterAsync,
        "save_state_dict_async_plan": async_writer.save_state_dict_async_plan,
    }


def request_for_dtensors(
    original: Original, writer: Any, pending: Any, *args: Any, **kw: Any
) -> Any:
    request = original(writer, pending, *args, **kw)
    if not isinstance(writer, async_writer.FileSystemWriterAsync):
        return request
    finalize = functools.partial(async_writer.save_state_dict_async_finalize, pending)
    return request._replace(finalize_fns=[finalize])


def unless_nvidias_is_installed(original: Original, *args: Any, **kwargs: Any) -> Any:
    if is_usable("nvidia_resiliency_ext"):
        raise UnsupportedError(
            "Megatron would save asynchronously through nvidia-resiliency-ext, which does not run "
            "on an NPU. Uninstall that package, and npu_adapter's own writer is used."
        )
    return original(*args, **kwargs)
