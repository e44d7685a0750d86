"""Ascend's collectives are HCCL's. "nccl" stays in users' flags and scripts, and is mapped where
groups are made. HCCL cannot reduce float64, in which Megatron compares epoch timestamps.

The float64 part can retire when every supported chip reduces it.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, instead

_with_hccl = around("npu_adapter.forwarding.groups:with_hccl")

PATCH = Patch(
    "hccl",
    'Maps "nccl" and its group options to HCCL, and makes float64 reductions exact.',
    [
        Target("torch.distributed:init_process_group", _with_hccl),
        Target("torch.distributed:new_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:init_process_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:new_group", _with_hccl),
        # Not in distributed_c10d too: the coalescing manager knows its collectives by identity.
        Target("torch.distributed:all_reduce", around("npu_adapter.forwarding.float64:all_reduce")),
        Target("torch.distributed:reduce", around("npu_adapter.forwarding.float64:reduce")),
        Target(
            "torch.distributed:reduce_scatter_tensor",
            around("npu_adapter.forwarding.float64:reduce_scatter_tensor"),
        ),
        Target(
            "megatron.core.parallel_state:get_nccl_options",
            instead("npu_adapter.forwarding.groups:get_nccl_options"),
            parameters=["pg_name", "nccl_comm_cfgs"],
        ),
    ],
)
