"""Ascend's collectives are HCCL's. "nccl" stays in users' flags and scripts, and is mapped where
groups are made. HCCL cannot reduce float64, in which Megatron compares epoch timestamps.

The float64 part can retire when every supported chip reduces it.
"""

from typing import Any

from npu_adapter.patch import Patch, Target, deferred

_with_hccl = deferred("npu_adapter.forwarding.groups:with_hccl")


def _group_options(original: Any) -> Any:
    def get_nccl_options(pg_name: str, nccl_comm_cfgs: dict[str, Any]) -> Any:
        from npu_adapter.forwarding.groups import hccl_options

        if pg_name not in nccl_comm_cfgs:
            return None
        return hccl_options(pg_name, nccl_comm_cfgs[pg_name])

    return get_nccl_options


def _exact(collective: str, wrapper: str) -> Target:
    # Not in distributed_c10d too: the coalescing manager knows its collectives by identity.
    wrap = deferred(f"npu_adapter.forwarding.float64:{wrapper}")
    return Target(f"torch.distributed:{collective}", wrap)


PATCH = Patch(
    "hccl",
    'Maps "nccl" and its group options to HCCL, and makes float64 reductions exact.',
    [
        Target("torch.distributed:init_process_group", _with_hccl),
        Target("torch.distributed:new_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:init_process_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:new_group", _with_hccl),
        _exact("all_reduce", "exact_all_reduce"),
        _exact("reduce", "exact_reduce"),
        _exact("reduce_scatter_tensor", "exact_reduce_scatter"),
        Target(
            "megatron.core.parallel_state:get_nccl_options",
            _group_options,
            parameters=["pg_name", "nccl_comm_cfgs"],
        ),
    ],
)
