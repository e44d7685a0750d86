"""Megatron leaves context parallelism to TransformerEngine: its own attention refuses it, and so
does the code that cuts packed batches. This supplies Ulysses and ring attention, and that cutter.

Retire it when Megatron's core attention can span ranks by itself.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, before, since
from npu_adapter.mcore.options.declarations import (
    CheckArguments,
    CheckConfig,
    Condition,
    Flag,
    Refusal,
)
from npu_adapter.patches.features.context_parallel.choice import spans_ranks
from npu_adapter.patching import Patch, Target, around, deferred

_tex = deferred("npu_adapter.mcore.attention.partition:tex_stand_in")

PATCH = Patch(
    "context_parallel",
    "Supports context_parallel_size > 1 with Ulysses or ring attention, packed sequences included.",
    [
        Target(
            "megatron.core.transformer.dot_product_attention:DotProductAttention.__init__",
            around(f"{__name__}.across_ranks:init"),
            shared=True,
        ),
        Target(
            "<TransformerLayer>.__init__(self, config, ...)",
            around(f"{__name__}.choice:init_layer"),
            until="0.16",
            shared=True,
        ),
        Target(
            "megatron.core.utils:get_thd_batch_on_this_cp_rank"
            "(batch, cu_seqlens, cu_seqlens_padded, max_seqlen, cp_size, cp_rank)",
            around("npu_adapter.mcore.attention.partition:get_thd_batch_on_this_cp_rank"),
            since="0.16",
            until="0.17",
        ),
        Target("megatron.core.utils:tex", _tex, since="0.18"),
        Target("megatron.core.datasets.data_schedule:tex", _tex, since="0.20"),
        Target(
            "megatron.training.arguments:_add_distributed_args(parser)",
            around(f"{__name__}.choice:without_default_algorithm"),
        ),
    ],
    # That patch hides the context-parallel size from the function that it wraps.
    needs=["attention"],
    options=[
        Flag(
            "--context-parallel-algo",
            help="MindSpeed's name for --cp-comm-type: ulysses_cp_algo (a2a) or megatron_cp_algo "
            "(p2p).",
        ),
        CheckArguments(f"{__name__}.choice:check_arguments", first=True),
        CheckConfig(f"{__name__}.choice:check_config"),
        Refusal(
            "attention_cp_layout",
            "context parallelism on an NPU has only the 'zigzag' layout",
            allowed=["zigzag"],
            only_if=Condition("with context parallelism", spans_ranks),
        ),
        Refusal(
            "mtp_num_layers",
            "it shifts its targets within each rank's tokens; use Megatron 0.14 or later",
            only_if=Condition("with context parallelism", spans_ranks) & before("0.14"),
        ),
        Refusal(
            "hybrid_context_parallel",
            "its backward pass raises; use Megatron 0.19 or later",
            only_if=since("0.17") & before("0.19"),
        ),
        Refusal(
            "dataloader_inter_document_masking",
            "it cuts whole samples for context parallelism, while attention and RoPE expect each "
            "document to be cut; use --reset-attention-mask or --sft",
            only_if=Condition(
                "with context parallelism, without `--sft`",
                lambda args: args.context_parallel_size > 1 and not args.sft,
            ),
        ),
    ],
    feature=[f"{__name__}.across_ranks:AcrossRanks.__call__"],
    when_off=[
        Refusal("context_parallel_size", only_if=Condition("above 1", spans_ranks) & WITHOUT_TE)
    ],
)
