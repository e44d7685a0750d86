"""Under tensor parallelism, Megatron's multi-latent attention has the right loss and wrong
gradients. The positional key's gradient is summed over the ranks only if sequence parallelism
meets a duplicated down-projection, and that of the query's norm is summed although it is whole.

Retire it when Megatron's gradients equal those of one rank. The targets end at the last release
that is known to have the fault, since a second sum would be as wrong as none. On a later release
the layout is refused.
"""

from npu_adapter.mcore.options.conditions import before
from npu_adapter.mcore.options.declarations import Condition, Refusal
from npu_adapter.patching import Fix, Patch, Target, around

_UNKNOWN = Condition(
    "with tensor parallelism, after Megatron 0.21",
    lambda s: s.tensor_model_parallel_size > 1 and not before("0.22")(s),
)

PATCH = Patch(
    "mla_gradients",
    "Gives multi-latent attention under tensor parallelism the gradients of one rank.",
    [
        Target(
            "megatron.core.transformer.multi_latent_attention:"
            "MLASelfAttention.get_query_key_value_tensors(self, hidden_states, ...)",
            around(f"{__name__}.logic:get_query_key_value_tensors"),
            shared=True,
        ),
        Target(
            "<allreduce_norm_grads>(model, config, ...)",
            around(f"{__name__}.logic:reduce_norm_gradients"),
        ),
    ],
    until="0.21",
    options=[
        Refusal(
            "multi_latent_attention",
            "its gradients under tensor parallelism are wrong up to Megatron 0.21, and whether a "
            "later release needs the fix is not known; upgrade npu_adapter, install Megatron 0.21 "
            "or leave out tensor parallelism",
            only_if=_UNKNOWN,
        )
    ],
    feature=[f"{__name__}.logic:_summed"],
    fix=Fix([], "Under TP, MLA's positional key and query norm get wrong gradients."),
)
