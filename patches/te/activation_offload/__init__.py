"""Megatron's fine-grained activation offloading is plain torch, but it stops without a switch of
TransformerEngine's, and pins the process to its GPU's cores through NVIDIA's libraries. It also
expects linears that keep their weights out of the saved-tensor hooks, and norms that copy a strided
input. And it may fetch a tensor that has not yet reached the host. It stops with "Chunk mismatch"
if a pipeline recomputes a module that offloads, and from 0.19 if a stage has a single layer.

Retire it when Megatron offloads activations with its own linears.
"""

from npu_adapter.mcore.options.conditions import given
from npu_adapter.mcore.options.declarations import Accepts, SpeedOnly
from npu_adapter.mcore.te.installed import decline_beside_transformer_engine
from npu_adapter.patching import Patch, Target, around, deferred, instead, returning

_FIELD = "fine_grained_activation_offloading"
_SETTINGS = {"offload_modules": [], "fine_grained_offloading_buffer_size_gib": 0}
_ON_DEVICE = "activations stay on the device; if memory runs out, use --recompute-granularity"
_CHUNK = "<offloading>:ChunkOffloadHandler"
_LINEAR = "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication"

PATCH = Patch(
    "activation_offload",
    "Runs --fine-grained-activation-offloading, under both layer specs.",
    [
        Target(
            "megatron.core.extensions.transformer_engine:cpu_offload",
            instead(f"{__name__}.logic:switch"),
        ),
        Target(
            "megatron.core.pipeline_parallel.utils:set_ideal_affinity_for_current_gpu()",
            returning(None),
        ),
        Target(
            f"{_LINEAR}.forward(ctx, input, weight, ...)",
            deferred(f"{__name__}.logic:linear_forward"),
        ),
        Target(
            f"{_LINEAR}.backward(ctx, grad_output)", deferred(f"{__name__}.logic:linear_backward")
        ),
        Target(
            "megatron.core.transformer.moe.experts:TEGroupedMLP.forward(self, ...)",
            around(f"{__name__}.logic:experts", only_if=f"config.{_FIELD}"),
            shared=True,
        ),
        Target(
            f"{_CHUNK}.tensor_need_offloading_checker(self, ...)",
            around(f"{__name__}.logic:needs_offloading"),
        ),
        Target(f"{_CHUNK}.bulk_offload(self, ...)", around(f"{__name__}.logic:offload")),
        Target(f"{_CHUNK}.reload(self, ...)", around(f"{__name__}.logic:reload")),
        Target(
            f"{_CHUNK}.finish_all_groups(self, ...)",
            around(f"{__name__}.logic:is_finished"),
            since="0.19",
        ),
        *(
            Target(
                f"<offloading>:fine_grained_offloading_group_{step}(tensor, ...)",
                around(f"{__name__}.logic:mark_group"),
                since=since,
                until=until,
            )
            for step, since, until in (
                ("start", None, None),
                ("commit", None, "0.18"),
                ("offload", "0.19", None),
            )
        ),
        *(
            Target(
                f"<offloading>:PipelineOffloadManager.{step}(self, ...)",
                around(f"{__name__}.logic:switch_hooks"),
            )
            for step in ("__enter__", "__exit__")
        ),
    ],
    since="0.16",
    after=["swiglu"],
    decline=decline_beside_transformer_engine,
    options=[
        # Megatron's check asks for the TransformerEngine spec.
        Accepts(_FIELD, checker="arguments"),
        SpeedOnly(_FIELD, _ON_DEVICE, only_if=given("tp_2d"), resets=_SETTINGS),
    ],
    feature=[f"{__name__}.logic:needs_offloading"],
    when_off=[SpeedOnly(_FIELD, _ON_DEVICE, resets=_SETTINGS)],
)
