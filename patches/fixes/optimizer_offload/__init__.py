"""Up to 0.19, the optimizer's CPU offload cannot be built for a model that has an fp32 parameter,
such as a norm or a router of a bf16 model: torch refuses its shard, which is no leaf. And
such a parameter is never updated if it stays on the device: torch's Adam does not read the
``decoupled_grad`` in which its gradient arrives.

Its copies on the host also go stale, and the next step then undoes a load. Up to 0.20
``reload_model_params`` misses those of fp32 parameters, and on 0.12 all. On every release, a job in
fp32 does not even call it.

With ``overlap_cpu_optimizer_d2h_h2d``, 16-bit gradients that stay on the device are widened on a
stream that their step does not wait for (to 0.20), and the next forward pass does not wait for the
new weights (to 0.15).

Retire it when Megatron offloads fp32 parameters with torch's Adam, and reads them at each step.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "optimizer_offload",
    "Lets the optimizer's CPU offload take fp32 parameters, and keep loaded weights.",
    [
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer._build_model_and_main_param_groups"
            "(cls, gbuf_ranges, param_gbuf_map, opt_group_ranges, config)",
            around(f"{__name__}.logic:with_detached_shards"),
            until="0.19",
        ),
        Target(
            "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:"
            "HybridDeviceOptimizer._set_sub_optimizer_grads(self)",
            around(f"{__name__}.logic:set_gradients"),
        ),
        Target(
            "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:"
            "HybridDeviceOptimizer._register_load_state_dict_hooks(self)",
            around(f"{__name__}.logic:register_hooks"),
        ),
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer._copy_model_params_to_main_params(self, ...)",
            around(f"{__name__}.logic:reload_weights"),
            shared=True,
        ),
    ],
    after=["optimizer_precision"],
    feature=[f"{__name__}.logic:set_gradients"],
    fix=Fix(
        [],
        "With --optimizer-cpu-offload, the first step can undo a load. Up to 0.20, overlapped "
        "copies race.",
    ),
)
