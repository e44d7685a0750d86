"""Without cuDNN or TileLang, Megatron's sparse attention holds every score of every head in fp32.
From 0.19 the NPU's kernels become its backend. Earlier releases have no hooks for one, and keys
that the sparse kernel cannot take, so there `DSAttention.forward` is served in blocks of rows.

Retire it when Megatron lets a backend register itself.
"""

from npu_adapter.mcore.micro_batch_targets import MICRO_BATCH
from npu_adapter.patching import Patch, Target, around

_VARIANTS = "megatron.core.transformer.experimental_attention_variant"
_FORWARD = (
    f"{_VARIANTS}.dsa:DSAttention.forward(self, query, key, value, attention_mask, x, qr, ...)"
)

PATCH = Patch(
    "dsa_kernels",
    "Runs sparse attention, its indexer and the indexer's loss on the NPU's kernels.",
    [
        Target(
            _FORWARD,
            around(f"{__name__}.unabsorbed:forward"),
            since="0.16",
            until="0.18",
            shared=True,
        ),
        Target(_FORWARD, around(f"{__name__}.backend:forward"), since="0.19"),
        Target(
            f"{_VARIANTS}.dsa_masking:build_dsattention_forward_mask(sq, skv, b, ...)",
            around(f"{__name__}.backend:read_bounds"),
            since="0.19",
        ),
        Target(
            f"{_VARIANTS}.dsa_kernels:use_fused_dsa_kernels(config)",
            around(f"{__name__}.backend:is_in_use"),
            since="0.19",
        ),
        Target(
            f"{_VARIANTS}.dsa_kernels:_load_backend(config)",
            around(f"{__name__}.backend:load"),
            since="0.19",
        ),
        Target(
            f"{_VARIANTS}.absorbed_mla:AbsorbedMLASelfAttention.get_query_key_value_tensors"
            "(self, hidden_states, ...)",
            around(f"{__name__}.narrow_heads:keep_query"),
            since="0.19",
        ),
        *MICRO_BATCH,
    ],
    operators=[
        "npu_lightning_indexer",
        "npu_sparse_flash_attention",
        "npu_sparse_flash_attention_grad",
        "npu_sparse_lightning_indexer_grad_kl_loss",
        "npu_dense_lightning_indexer_softmax_lse",
        "npu_dense_lightning_indexer_grad_kl_loss",
    ],
    needs=["sparse_attention"],
)
