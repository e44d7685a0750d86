"""Under tensor parallelism, Megatron's multi-latent attention has the right loss and wrong
gradients. The positional key's gradient is summed over the ranks only if sequence parallelism
meets a duplicated down-projection, and that of the query's norm is summed although it is whole.

Retire it when Megatron's gradients equal those of one rank. The targets end at the last release
that is known to have the fault, since a second sum would be as wrong as none.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "mla_gradients",
    "Gives multi-latent attention under tensor parallelism the gradients of one rank.",
    [
        Target(
            "megatron.core.transformer.multi_latent_attention:"
            "MLASelfAttention.get_query_key_value_tensors",
            around("npu_adapter.mcore.attention.latent:get_query_key_value_tensors"),
            parameters=["self", "hidden_states", ...],
            until="0.21",
            shared=True,
        ),
        *(
            Target(
                f"megatron.core.distributed.finalize_model_grads:_allreduce_{kind}_grads",
                around("npu_adapter.mcore.attention.latent:reduce_norm_gradients"),
                parameters=["model", "config", ...],
                since=since,
                until=until,
            )
            for kind, since, until in [
                ("layernorm", None, "0.12"),
                ("non_tensor_model_parallel", "0.13", "0.21"),
            ]
        ),
    ],
    feature=["npu_adapter.mcore.attention.latent:_summed"],
)
