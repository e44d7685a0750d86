"""Megatron's precision-aware optimizer is TransformerEngine's Adam. This one keeps a 16-bit
remainder in place of each bf16 weight's fp32 master, and the moments in the dtypes asked for. It
widens them a slice at a time for the NPU's fused kernel. Checkpoints hold fp32, as without it.

Retire it when Megatron has a precision-aware optimizer of its own.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, given, not_given
from npu_adapter.mcore.options.declarations import Condition, Refusal
from npu_adapter.patching import Patch, Target, around

_CONFIG = "megatron.core.optimizer.optimizer_config:OptimizerConfig"
_check = around("npu_adapter.mcore.optimizer.precision:check_config")


def _not_in_fp8(field: str) -> Refusal:
    in_fp8 = Condition("set to fp8", lambda s: str(getattr(s, field)) in ("fp8", "torch.uint8"))
    in_use = given("use_precision_aware_optimizer") & not_given("optimizer_cpu_offload")
    why = "moments in FP8 are TransformerEngine's; choose bf16 or fp16"
    return Refusal(field, why, only_if=in_fp8 & in_use & WITHOUT_TE)


PATCH = Patch(
    "optimizer_precision",
    "Runs the precision-aware optimizer: remainders for master weights, and 16-bit moments.",
    [
        Target("<validate_optimizer_config>(self, ...)", _check),
        Target(f"{_CONFIG}.finalize_optimizer_config(self, ...)", _check, since="0.21"),
        Target(
            "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups"
            "(config, model_chunks, param_groups, ...)",
            around("npu_adapter.mcore.optimizer.precision:build"),
        ),
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer._copy_model_params_to_main_params(self, ...)",
            around("npu_adapter.mcore.optimizer.precision:reload_weights"),
        ),
    ],
    shared=True,
    after=["optimizer_step"],
    options=[
        _not_in_fp8("exp_avg_dtype"),
        _not_in_fp8("exp_avg_sq_dtype"),
    ],
    feature=["npu_adapter.mcore.optimizer.sliced_adam:SlicedAdam._step_part"],
    needs=["optimizer_state"],
    when_off=[
        Refusal(
            "use_precision_aware_optimizer", only_if=not_given("optimizer_cpu_offload") & WITHOUT_TE
        )
    ],
)
