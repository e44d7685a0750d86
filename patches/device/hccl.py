"""Ascend's collectives are HCCL's. "nccl" stays in users' flags and scripts, and is mapped where
groups are made, with the group's timeout. HCCL cannot reduce float64, in which Megatron compares
epoch timestamps. On CANN 9, torch_npu's batched transfers abort unless a rank's card is its global
rank modulo the visible cards.

The float64 part can retire when every supported chip reduces it, and the transfers when
``ProcessGroupHCCL::startCoalescing`` stops guessing the card.
"""

from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, around, instead

_with_hccl = around("npu_adapter.forwarding.groups:with_hccl")
_from_any_card = around("npu_adapter.forwarding.transfers:batch_isend_irecv")

PATCH = Patch(
    "hccl",
    'Maps "nccl", timeouts and group options to HCCL, makes float64 reductions exact, and lets '
    "batched transfers start from any card.",
    [
        Target("torch.distributed:init_process_group", _with_hccl),
        Target("torch.distributed:new_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:init_process_group", _with_hccl),
        Target("torch.distributed.distributed_c10d:new_group", _with_hccl),
        Target("torch.distributed:batch_isend_irecv", _from_any_card),
        Target("torch.distributed.distributed_c10d:batch_isend_irecv", _from_any_card),
        # Not in distributed_c10d too: the coalescing manager knows its collectives by identity.
        Target("torch.distributed:all_reduce", around("npu_adapter.forwarding.float64:all_reduce")),
        Target("torch.distributed:reduce", around("npu_adapter.forwarding.float64:reduce")),
        Target(
            "torch.distributed:reduce_scatter_tensor",
            around("npu_adapter.forwarding.float64:reduce_scatter_tensor"),
        ),
        Target(
            "megatron.core.parallel_state:get_nccl_options(pg_name, nccl_comm_cfgs)",
            instead("npu_adapter.forwarding.groups:get_nccl_options"),
        ),
    ],
    when_off=[Refusal("distributed_backend", values=["nccl"])],
)
