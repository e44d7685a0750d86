"""``--tp-comm-overlap`` needs TransformerEngine's user buffers. Here Megatron's own two linears,
and so the layers of both specs, run their all-gather or reduce-scatter under their matmul: on
torch_npu's fused operators within their limits, and otherwise in pieces of rows.

Retire it when Megatron's own linears overlap their collectives.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, before, given
from npu_adapter.mcore.options.declarations import CheckConfig, Condition, Flag, SpeedOnly
from npu_adapter.mcore.te.installed import decline_beside_transformer_engine
from npu_adapter.patching import Patch, Target, around, returning

_LAYERS = "megatron.core.tensor_parallel.layers"
_AS_MEGATRON = "tensor parallelism overlaps only what Megatron's own layers do"
_NOTHING_TO_GATHER = Condition(
    "without sequence parallelism",
    lambda s: not s.sequence_parallel or s.tensor_model_parallel_size == 1,
)

# These tune TransformerEngine's overlap. Each is given with its default.
_UNREAD = {
    "tp_comm_atomic_ag": False,
    "tp_comm_atomic_rs": False,
    "tp_comm_bootstrap_backend": "nccl",
    "tp_comm_bulk_dgrad": True,
    "tp_comm_bulk_wgrad": True,
    "tp_comm_overlap_cfg": None,
    "tp_comm_overlap_rs_dgrad": False,
    "tp_comm_split_ag": True,
    "tp_comm_split_rs": True,
}

PATCH = Patch(
    "tp_overlap",
    "Runs the collectives of sequence parallelism under their matmuls, for --tp-comm-overlap.",
    [
        Target(
            f"{_LAYERS}:ColumnParallelLinear._forward_impl(self, input, weight, ...)",
            around(f"{__name__}.logic:column", only_if="config.tp_comm_overlap"),
            since="0.14",
            shared=True,
        ),
        Target(
            f"{_LAYERS}:RowParallelLinear.forward(self, input_)",
            around(f"{__name__}.logic:row", only_if="config.tp_comm_overlap"),
            since="0.14",
            shared=True,
        ),
        # It allocates TransformerEngine's buffers.
        Target("megatron.training.initialize:_initialize_tp_communicators", returning(None)),
    ],
    decline=decline_beside_transformer_engine,
    options=[
        SpeedOnly(
            "tp_comm_overlap",
            f"{_AS_MEGATRON}, until --sequence-parallel is on",
            only_if=_NOTHING_TO_GATHER,
        ),
        SpeedOnly("tp_comm_overlap", _AS_MEGATRON, only_if=before("0.14")),
        *(
            SpeedOnly(
                field,
                "the overlap is tuned only by --tp-comm-overlap-pieces",
                flag=f"--no-{field}".replace("_", "-") if default is True else None,
                allowed=[default] if default else (),
                becomes=default,
                only_if=given("tp_comm_overlap"),
            )
            for field, default in _UNREAD.items()
        ),
        Flag(
            "--tp-comm-overlap-pieces",
            type=int,
            metavar="N",
            help="With --tp-comm-overlap, cut the rows into this many pieces, and never use the "
            "fused operators.",
        ),
        CheckConfig(f"{__name__}.logic:check_config"),
    ],
    operators=["npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"],
    when_off=[
        SpeedOnly("tp_comm_overlap", _AS_MEGATRON, only_if=WITHOUT_TE),
        SpeedOnly("tp_comm_overlap_pieces", _AS_MEGATRON, becomes=None),
    ],
)
