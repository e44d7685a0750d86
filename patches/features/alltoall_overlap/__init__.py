"""Megatron hides the experts' all-to-alls only behind another micro-batch, in a schedule of its
own. ``--moe-alltoall-overlap-comm`` hides them within a layer: the rows travel in pieces, one while
the experts multiply another, and the last gradients travel under those of the experts' weights.

Retire it when Megatron's dispatcher overlaps its own collectives.
"""

from npu_adapter.mcore.options.conditions import before, given
from npu_adapter.mcore.options.declarations import Condition, Flag, SpeedOnly
from npu_adapter.patching import Patch, Target, around

STEPS = ("token_dispatch", "dispatch_postprocess", "combine_preprocess", "token_combine")
_DISPATCHER = "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher"
_FIELD = "moe_alltoall_overlap_comm"
_IN_TURN = "the experts wait for their tokens"
_OTHER_DISPATCHER = Condition(
    "without `--moe-token-dispatcher-type alltoall`",
    lambda s: getattr(s, "moe_token_dispatcher_type", "alltoall") != "alltoall",
)
_SCHEDULE = "overlap_moe_expert_parallel_comm"

PATCH = Patch(
    "alltoall_overlap",
    "Runs the experts' all-to-alls under their matmuls, for --moe-alltoall-overlap-comm.",
    [
        Target(
            "megatron.core.transformer.moe.moe_layer:MoELayer.dispatch(self, hidden_states, ...)",
            around(f"{__name__}.exchange:dispatch", only_if=f"config.{_FIELD}"),
            since="0.14",
        ),
        *(
            Target(
                f"{_DISPATCHER}.{step}(self, ...)",
                around(f"{__name__}.exchange:take_step", step, only_if=f"config.{_FIELD}"),
                since="0.14",
                shared=True,
            )
            for step in STEPS
        ),
    ],
    options=[
        Flag(
            "--moe-alltoall-overlap-comm",
            action="store_true",
            help="Send the experts' tokens in pieces, each while the experts multiply another.",
        ),
        SpeedOnly(_FIELD, _IN_TURN, only_if=before("0.14")),
        SpeedOnly(_FIELD, _IN_TURN, only_if=_OTHER_DISPATCHER),
        SpeedOnly(_FIELD, "that schedule hides the all-to-alls", only_if=given(_SCHEDULE)),
        *(
            SpeedOnly(field, "the routed experts hide the all-to-alls", only_if=given(_FIELD))
            for field in (
                "moe_shared_expert_overlap",
                "overlap_dispatch_backward_with_experts_wgrad",
            )
        ),
    ],
    feature=[f"{__name__}.transfer:start"],
    when_off=[SpeedOnly(_FIELD, _IN_TURN)],
)
