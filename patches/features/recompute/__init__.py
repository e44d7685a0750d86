"""Megatron cannot recompute a dense MLP's activation alone, nor a norm that the TransformerEngine
spec fuses into a linear. This adds both, with MindSpeed's flags. From 0.17 Megatron's own
recomputation of norms compiles C++ in the first backward pass, to point one storage at another's
memory behind torch_npu's back. It copies instead, as it did before.

Retire it when --recompute-modules covers both, without a compiler.
"""

from npu_adapter.mcore.options.declarations import Flag
from npu_adapter.patching import Patch, Target, around

_RESULTS = {"activation-function": "each MLP's activation", "norm": "each layer's two norms"}

PATCH = Patch(
    "recompute",
    "Recomputes the dense activation and the norms, under both layer specs.",
    [
        Target(
            "<TransformerLayer>.__init__(self, config, submodules, layer_number, ...)",
            around(f"{__name__}.logic:init_layer"),
            shared=True,
        ),
        Target(
            "<TransformerLayer>._forward_attention(self, ...)",
            around(f"{__name__}.logic:start_layer"),
            shared=True,
        ),
        Target(
            "megatron.core.transformer.mlp:MLP.forward(self, hidden_states, per_token_scale, ...)",
            around(f"{__name__}.logic:mlp"),
            shared=True,
        ),
        Target(
            "<recomputation>:CheckpointWithoutOutput.checkpoint(self, run_function, args)",
            around(f"{__name__}.logic:checkpoint"),
            until="0.20",
            shared=True,
        ),
        Target(
            "<recomputation>:_get_share_storage()",
            around(f"{__name__}.logic:refill_by_copy"),
            since="0.17",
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
