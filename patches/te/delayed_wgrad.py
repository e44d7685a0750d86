"""``--delay-wgrad-compute`` and ``--overlap-dispatch-backward-with-experts-wgrad`` put weight
gradients off until the experts' tokens travel, and only TransformerEngine's linears can do that.
Here Megatron's own two linears can, and so can the grouped experts.

Retire it when Megatron's own linears have a ``backward_dw`` that does the work.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, before
from npu_adapter.mcore.options.declarations import Accepts, CheckConfig, Condition, SpeedOnly
from npu_adapter.mcore.te.installed import decline_beside_transformer_engine
from npu_adapter.patching import Patch, Target, around, deferred, instead

_LAYERS = "megatron.core.tensor_parallel.layers"
_PLANS = "megatron.core.models.common.model_chunk_schedule_plan"
_BY_DISPATCH = "overlap_dispatch_backward_with_experts_wgrad"
_TOGETHER = "weight gradients are computed together with input gradients"
# The config of DistributedDataParallel has the one field, but not the other.
_NO_SCHEDULE = Condition(
    "without `--overlap-moe-expert-parallel-comm`",
    lambda s: not getattr(s, "overlap_moe_expert_parallel_comm", True),
)

PATCH = Patch(
    "delayed_wgrad",
    "Computes weight gradients while the experts' tokens travel, for --delay-wgrad-compute.",
    [
        *(
            target
            for kind in ("Column", "Row")
            for target in (
                Target(
                    f"{_LAYERS}:{kind}ParallelLinear._forward_impl(self, input, weight, ...)",
                    deferred("npu_adapter.mcore.layers.delayed_wgrad:delaying"),
                    shared=True,
                ),
                Target(
                    f"{_LAYERS}:{kind}ParallelLinear.backward_dw",
                    instead("npu_adapter.mcore.layers.delayed_wgrad:backward_dw"),
                    create=True,
                ),
            )
        ),
        Target(
            f"{_PLANS}:TransformerModelChunkSchedulePlan.run",
            around("npu_adapter.mcore.layers.delayed_wgrad:run_chunk"),
        ),
        Target(
            f"{_PLANS}:TransformerLayerSchedulePlan.run",
            around("npu_adapter.mcore.layers.delayed_wgrad:run_layer"),
        ),
        Target(
            "megatron.core.transformer.moe.moe_layer:"
            "MoELayer.routed_experts_compute(self, hidden_states, ...)",
            around("npu_adapter.mcore.layers.delayed_wgrad:run_experts"),
            since="0.18",
            shared=True,
        ),
    ],
    since="0.14",
    after=["tp_overlap"],
    decline=decline_beside_transformer_engine,
    options=[
        SpeedOnly(
            "delay_wgrad_compute",
            f"{_TOGETHER}, until --overlap-moe-expert-parallel-comm is on",
            only_if=_NO_SCHEDULE,
        ),
        SpeedOnly("delay_wgrad_compute", _TOGETHER, only_if=before("0.14")),
        # Megatron's checks of these ask for TransformerEngine's version.
        Accepts("delay_wgrad_compute", checker="arguments"),
        Accepts(_BY_DISPATCH),
        CheckConfig("npu_adapter.mcore.layers.delayed_wgrad:check_config"),
    ],
    feature=["npu_adapter.mcore.layers.delayed_wgrad:put_off"],
    when_off=[
        SpeedOnly(field, _TOGETHER, only_if=WITHOUT_TE)
        for field in ("delay_wgrad_compute", _BY_DISPATCH)
    ],
)
