"""Megatron leaves FP8 to TransformerEngine, and without it trains in bf16 in silence. On an A5 the
linears of ``te_spec`` run in FP8 inside Megatron's own contexts, with TransformerEngine's scales.

Retire it with ``te_spec``.
"""

from npu_adapter.mcore.micro_batch_targets import MICRO_BATCH
from npu_adapter.mcore.options.conditions import WITHOUT_TE, before, given
from npu_adapter.mcore.options.declarations import Condition, Refusal, SpeedOnly
from npu_adapter.mcore.options.fp8 import IN_BF16, OLD_CANN, ON_A5
from npu_adapter.mcore.te.installed import decline_beside_transformer_engine
from npu_adapter.patching import Patch, Target, around, constant, instead

_CORE = "megatron.core"
_EXPERTS = f"{_CORE}.transformer.moe.experts"
_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
# The modules that bind ``te_checkpoint``, and the last release in which each calls it.
_CHECKPOINTERS = [
    ("extensions.transformer_engine", "0.16", None),
    ("transformer.transformer_block", "0.16", "0.17"),
    ("transformer.moe.moe_layer", "0.16", "0.20"),
    ("recompute", "0.18", "0.20"),
]

_IN_FP8 = Condition("in FP8", lambda s: getattr(s, "fp8", None))
_OURS = ON_A5 & WITHOUT_TE
_IN_WEIGHTS = "weights are stored and gathered in bf16, and rounded to FP8 once in each step"


def _lacking(field: str, what: str, **settings: object) -> Refusal:
    return Refusal(field, what, only_if=_IN_FP8 & _OURS, **settings)  # type: ignore[arg-type]


def _not_with(why: str, condition: Condition) -> Refusal:
    return Refusal("fp8", f"{why}; or {IN_BF16}", flag="--fp8-format", only_if=condition & _OURS)


_LOCAL = Condition(
    "with `--transformer-impl local`", lambda s: getattr(s, "transformer_impl", None) == "local"
)
_ONLY_LINEARS = "only the linears of the transformer layers run in FP8"
_NO_FSDP = "the quantized weights would not be sharded; use the distributed optimizer"

PATCH = Patch(
    "fp8",
    "Trains in FP8 on an A5, with the scales and rounding of TransformerEngine's recipes.",
    [
        Target(
            f"{_CORE}.fp8_utils:get_fp8_context(config, layer_no, is_init)",
            around(f"{__name__}.logic:context"),
        ),
        Target(
            f"{_CORE}.fp8_utils:get_fp8_disabled_context(config, is_init)",
            around(f"{__name__}.logic:disabled_context"),
            since="0.20",
        ),
        *(
            Target(
                f"{_CORE}.{module}:te_checkpoint",
                around(f"{__name__}.logic:checkpoint"),
                since=since,
                until=until,
                create=True,
            )
            for module, since, until in _CHECKPOINTERS
        ),
        *(
            Target(
                f"{_CORE}.pipeline_parallel.schedules:forward_backward_{name}",
                around(f"{__name__}.logic:keeping_weights"),
                shared=True,
            )
            for name in _SCHEDULES
        ),
        Target(
            "<FullyShardedDataParallel>.__init__(self, config, ...)",
            around(f"{__name__}.logic:megatron_fsdp"),
            shared=True,
        ),
        Target(
            f"{_CORE}.distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallel(config, ...)",
            around(f"{__name__}.logic:megatron_fsdp"),
            since="0.20",
            shared=True,
        ),
        Target(
            f"{_CORE}.distributed.torch_fully_sharded_data_parallel:"
            "TorchFullyShardedDataParallel.__init__(self, config, ...)",
            around(f"{__name__}.logic:torch_fsdp2"),
            shared=True,
        ),
        Target(f"{_EXPERTS}:HAVE_TE", constant(True)),
        Target(f"{_EXPERTS}:Fp8Padding", instead(f"{__name__}.padding:Padding"), create=True),
        Target(f"{_EXPERTS}:Fp8Unpadding", instead(f"{__name__}.padding:Unpadding"), create=True),
        Target(
            f"{_CORE}.transformer.transformer_config:is_te_min_version",
            around(f"{__name__}.logic:has_version"),
            until="0.19",
        ),
        *MICRO_BATCH,
    ],
    since="0.16",
    needs=["te_spec"],
    after=["reset_attention_mask", "megatron_fsdp", "torch_fsdp2"],
    decline=decline_beside_transformer_engine,
    options=[
        _not_with("use Megatron 0.16 or later", before("0.16")),
        _not_with("install CANN 9.1 or later", OLD_CANN),
        _not_with("Megatron's own linears have no FP8; use the default spec", _LOCAL),
        _not_with(_NO_FSDP, given("use_megatron_fsdp")),
        _not_with(_NO_FSDP, given("use_torch_fsdp2")),
        _not_with("its linears have no FP8; use tensor parallelism", given("tp_2d")),
        _lacking("fp8_recipe", "choose mxfp8, blockwise, tensorwise or delayed", values=["custom"]),
        _lacking("fp8_recipe_attrs", "each recipe has TransformerEngine's defaults"),
        _lacking("fp8_dot_product_attention", _ONLY_LINEARS),
        _lacking("fp8_multi_head_attention", _ONLY_LINEARS),
        _lacking("fp8_output_proj", _ONLY_LINEARS),
        _lacking("cross_entropy_mxfp8_grad", _ONLY_LINEARS),
        _lacking(
            "fp8_wgrad",
            "weight gradients run in FP8, as in TransformerEngine 2, which ignores this flag",
            flag="--no-fp8-wgrad",
            values=[False],
        ),
        *(
            SpeedOnly(
                field,
                _IN_WEIGHTS,
                flag="--fp8-param-gather",
                resets={"reuse_grad_buf_for_mxfp8_param_ag": False},
                only_if=_OURS,
            )
            for field in ("fp8_param", "fp8_param_gather")
        ),
        SpeedOnly("reuse_grad_buf_for_mxfp8_param_ag", _IN_WEIGHTS, only_if=_OURS),
        SpeedOnly(
            "moe_alltoall_overlap_comm",
            "in FP8 an expert's tokens arrive, and get their scales, all at once",
            only_if=_IN_FP8 & _OURS,
        ),
        SpeedOnly(
            "tp_comm_overlap",
            "in FP8 a linear's collectives run before and after its forward matmul",
            only_if=_IN_FP8 & _OURS,
        ),
    ],
    when_off=[
        Refusal("fp8", flag="--fp8-format", only_if=_OURS),
        Refusal("fp8_param_gather", only_if=_OURS),
    ],
    operators=[
        "npu_dynamic_mx_quant",
        "npu_dynamic_mx_quant_with_dual_axis",
        "npu_grouped_dynamic_mx_quant",
        "npu_quant_max",
        "npu_quant_matmul",
        "npu_add_quant_matmul_",
    ],
    silences=["mxfp8 without using reuse_grad_buf_for_mxfp8_param_ag"],
)
