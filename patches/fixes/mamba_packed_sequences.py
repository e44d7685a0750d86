"""Without ``total_tokens``, packed parameters have no ``seq_idx``, and Mamba resets no state."""

import copy
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_MIXER = "megatron.core.ssm.mamba_mixer:MambaMixer"

PATCH = Patch(
    "mamba_packed_sequences",
    "Resets Mamba's state between packed sequences.",
    [
        Target(
            f"{_MIXER}._ssm_training(self, zxBCdt, packed_seq_params)",
            around(f"{__name__}:train_packed"),
            since="0.17",
            until="0.19",
        )
    ],
    fix=Fix([], "Without `total_tokens`, Mamba's state runs on into the next packed sequence."),
)


def train_packed(original: Original, self: Any, zxBCdt: Any, packed_seq_params: Any = None) -> Any:
    from npu_adapter.ops.ssm.packed import read_bounds, sequence_numbers

    packed = packed_seq_params
    if packed is not None and packed.seq_idx is None and packed.qkv_format == "thd":
        padded, (tokens, batch, _) = packed.cu_seqlens_q_padded, zxBCdt.shape
        bounds = read_bounds(packed.cu_seqlens_q if padded is None else padded, batch, tokens)
        packed = copy.copy(packed)
        packed.seq_idx = sequence_numbers(bounds, tokens, zxBCdt.device)
    return original(self, zxBCdt, packed)
