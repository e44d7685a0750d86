"""Megatron has a plain-torch route for DeepSeek's sparse attention (``dsa``), but its indexer needs
a CUDA package for the Hadamard transform, and its absorbed MLA knows its linears only beside
TransformerEngine. The transform becomes a matmul.

Retire it when Megatron has a plain Hadamard transform.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, instead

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
