"""Calls of the functions whose signature differs between the supported releases."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import signature_of


@functools.cache
def takes(function: Callable[..., Any], parameter: str) -> bool:
    """For a target that changed within one release of Megatron, or with torch's."""
    return parameter in signature_of(function).parameters


def training_flags() -> Any:
    """The parsed arguments of ``pretrain()``, or None in any other loop."""
    global_vars = sys.modules.get("megatron.training.global_vars")
    return getattr(global_vars, "_GLOBAL_ARGS", None)


def make_sharded_tensors(
    state: Any, prefix: str, axes: Any, offsets: Any, metadata: Any, tp_group: Any
) -> dict[str, Any]:
    """The global groups hold without a `tp_group`, and before 0.16, which takes none."""
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint as make

    from npu_adapter.mcore.te.base import with_replicas

    groups = {}
    if tp_group is not None and takes(make, "tp_group"):
        groups = {"tp_group": tp_group, "dp_cp_group": with_replicas(metadata)["dp_cp_group"]}
    return make(state, prefix, axes, offsets, **groups)


def gather_replaced_linear(output: Any, config: Any, tp_group: Any) -> Any:
    """Gathers a heterogeneous block's linear. It takes the group from 0.21."""
    # Not at the top: importing it applies the patch that names the caller's class.
    from megatron.core.transformer.heterogeneous import linear_replacements

    gather = linear_replacements._gather_from_tensor_parallel_region
    return gather(output, config, *([tp_group] if takes(gather, "tp_group") else []))
