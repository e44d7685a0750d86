"""A wrong layout raises nothing: the job trains on, with copies that drift apart, a wrong gradient
norm or the weights from before a load. A job can test those rules for itself, and does so at its
first step and at the first after a load.

Retire it when Megatron checks its first step.
"""

from npu_adapter.patching import Patch, Target, around

_PACKAGE = "megatron.core.optimizer"
_build = around(f"{__name__}.logic:build_optimizer")

PATCH = Patch(
    "step_audit",
    "Stops a job whose first step shows unequal copies, a miscounted norm or stale masters.",
    [
        Target(f"{_PACKAGE}:get_megatron_optimizer(config, model_chunks, ...)", _build),
        Target(
            f"{_PACKAGE}.muon:get_megatron_muon_optimizer(config, model_chunks, ...)",
            _build,
            since="0.16",
            until="0.17",
        ),
        *(
            Target(f"{_PACKAGE}.optimizer:{owner}.step(self)", around(f"{__name__}.logic:step"))
            for owner in ("ChainedOptimizer", "MixedPrecisionOptimizer")
        ),
        Target(
            f"{_PACKAGE}.clip_grads:"
            "get_grad_norm_fp32(grads_for_norm, norm_type, grad_stats_parallel_group)",
            around(f"{__name__}.logic:take_norm"),
        ),
        *(
            Target(
                f"{_PACKAGE}.optimizer:ChainedOptimizer.{method}(self, ...)",
                around(f"{__name__}.logic:load_optimizer"),
            )
            for method in ("load_state_dict", "reload_model_params")
        ),
        Target(
            "megatron.core.transformer.module:MegatronModule.load_state_dict(self, ...)",
            around(f"{__name__}.logic:load_module"),
        ),
    ],
    shared=True,
    after=["tp_2d", "optimizer_state", "parameter_marks"],
    feature=[f"{__name__}.copies:breaches"],
)
