"""Megatron has a plain-torch route for DeepSeek's sparse attention (``dsa``), but its indexer needs
a CUDA package for the Hadamard transform, and its absorbed MLA knows its linears only beside
TransformerEngine. The transform becomes a matmul, which is not limited to bf16.

Retire it when Megatron has a plain Hadamard transform.
"""

from typing import Any

from npu_adapter.log import warn_once
from npu_adapter.mcore.options.conditions import WITHOUT_TE
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Original, Patch, Target, around, instead

_VARIANTS = "megatron.core.transformer.experimental_attention_variant"

PATCH = Patch(
    "sparse_attention",
    "Lets DeepSeek's sparse attention (dsa) run without CUDA packages.",
    [
        Target(
            f"{_VARIANTS}.dsa:hadamard_transform",
            instead("npu_adapter.ops.hadamard:hadamard_transform"),
            since="0.16",
        ),
        Target(
            f"{_VARIANTS}.dsa:rotate_activation(x)",
            around(f"{__name__}:rotate_in_any_dtype"),
            since="0.16",
        ),
        Target(
            "megatron.core.transformer.multi_latent_attention:"
            "MultiLatentAttention.__init__(self, config, ...)",
            around(f"{__name__}:without_recomputed_core"),
            since="0.16",
            until="0.18",
        ),
        *(
            Target(
                f"{_VARIANTS}.absorbed_mla:{name}",
                instead(f"megatron.core.extensions.transformer_engine:{name}"),
                since="0.17",
            )
            for name in ("TELinear", "TEColumnParallelLinear")
        ),
    ],
    options=[
        Refusal(
            "experimental_attention_variant",
            "DeepSeek-V4's hybrid attention is not supported; dsa is",
            values=["dsv4_hybrid"],
        ),
    ],
    feature=["npu_adapter.ops.hadamard:hadamard_transform"],
    needs=["te_spec"],
    when_off=[
        Refusal("experimental_attention_variant", values=["dsa", "dsv4_hybrid"], only_if=WITHOUT_TE)
    ],
)


def without_recomputed_core(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron's recomputation would not pass the indexer its inputs, and raise."""
    original(self, *args, **kwargs)
    if self.checkpoint_core_attention and self.config.experimental_attention_variant == "dsa":
        self.checkpoint_core_attention = False
        warn_once(
            "--recompute-modules core_attn has no effect on sparse attention before Megatron 0.19. "
            "Its kernels keep no scores."
        )


def rotate_in_any_dtype(original: Original, x: Any) -> Any:
    import torch

    from npu_adapter.ops.hadamard import hadamard_transform

    return original(x) if x.dtype == torch.bfloat16 else hadamard_transform(x, x.shape[-1] ** -0.5)
