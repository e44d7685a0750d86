"""Megatron cannot recompute a dense MLP's activation alone, nor a norm that the TransformerEngine
spec fuses into a linear. This adds both, with MindSpeed's flags. From 0.17 Megatron's own
recomputation of norms compiles C++ in the first backward pass, to point one storage at another's
memory behind torch_npu's back. It copies instead, as it did before.

Retire it when --recompute-modules covers both, without a compiler.
"""

from npu_adapter.mcore.options.declarations import Flag
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_RESULTS = {"activation-function": "each MLP's activation", "norm": "each layer's two norms"}

PATCH = Patch(
    "recompute",
    "Recomputes the dense activation and the norms, under both layer specs.",
    [
        *(
            Target(
                f"megatron.core.transformer.transformer_layer:{layer}.{method}",
                around(logic),
                parameters=["self", *parameters, ...],
                since=since,
                until=until,
                shared=True,
            )
            for method, logic, parameters in [
                (
                    "__init__",
                    f"{__name__}.logic:init_layer",
                    ["config", "submodules", "layer_number"],
                ),
                ("_forward_attention", f"{__name__}.logic:start_layer", []),
            ]
            for layer, since, until in [
                ("TransformerLayer", None, "0.20"),
                ("_TransformerLayer", "0.21", None),
            ]
        ),
        Target(
            "megatron.core.transformer.mlp:MLP.forward",
            around(f"{__name__}.logic:mlp"),
            parameters=["self", "hidden_states", "per_token_scale", ...],
            shared=True,
        ),
        Target(
            "npu_adapter.mcore.te.linear:TELayerNormColumnParallelLinear.forward",
            around(f"{__name__}.logic:norm_and_linear"),
            parameters=["self", "x"],
        ),
        Target(
            "megatron.core.tensor_parallel.random:CheckpointWithoutOutput.checkpoint",
            around(f"{__name__}.logic:checkpoint"),
            parameters=["self", "run_function", "args"],
            until="0.20",
            shared=True,
        ),
        *(
            Target(
                f"megatron.core.{module}:_get_share_storage",
                around(f"{__name__}.logic:refill_by_copy"),
                parameters=[],
                since=since,
                until=until,
            )
            for module, since, until in [
                ("tensor_parallel.random", "0.17", "0.20"),
                ("activation_policy.recompute.checkpointing", "0.21", None),
            ]
        ),
    ],
    after=["context_parallel", "swiglu"],
    options=[
        flag
        for name, what in _RESULTS.items()
        for flag in (
            Flag(f"--recompute-{name}", action="store_true", help=f"Recompute {what} in backward."),
            Flag(
                f"--recompute-{name}-num-layers",
                type=int,
                help="Only in this many layers of each model chunk.",
            ),
        )
    ],
    feature=["npu_adapter.ops.released:release"],
)
