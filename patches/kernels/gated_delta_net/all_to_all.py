"""The gated delta net's exchanges under context parallelism, for releases that lack them.

Frameworks import them from Megatron by these names. Tensors are [tokens, batch, channels].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


def tensor_a2a_cp2hp(
    tensor: Tensor,
    seq_dim: int,
    head_dim: int,
    cp_group: ProcessGroup,
    split_sections: Sequence[int] | None = None,
    undo_attention_load_balancing: bool = True,
) -> Tensor:
    """From this rank's tokens to its share of each section's channels, for all tokens."""
    from megatron.core.ssm import mamba_context_parallel as mamba

    if cp_group.size() == 1:
        return tensor
    sections = _sections(tensor, seq_dim, head_dim, split_sections)
    tensor = torch.cat([mamba._all_to_all_cp2hp(part, cp_group) for part in sections], 2)
    if undo_attention_load_balancing:
        tensor = mamba._undo_attention_load_balancing(tensor, cp_group.size())
    return tensor


def tensor_a2a_hp2cp(
    tensor: Tensor,
    seq_dim: int,
    head_dim: int,
    cp_group: ProcessGroup,
    split_sections: Sequence[int] | None = None,
    redo_attention_load_balancing: bool = True,
) -> Tensor:
    from megatron.core.ssm import mamba_context_parallel as mamba

    if cp_group.size() == 1:
        return tensor
    if redo_attention_load_balancing:
        tensor = mamba._redo_attention_load_balancing(tensor, cp_group.size())
    sections = _sections(tensor, seq_dim, head_dim, split_sections)
    return torch.cat([mamba._all_to_all_hp2cp(part, cp_group) for part in sections], 2)


def _sections(
    tensor: Tensor, seq_dim: int, head_dim: int, sizes: Sequence[int] | None
) -> Sequence[Tensor]:
    if tensor.dim() != 3 or seq_dim != 0 or head_dim not in (2, -1):
        raise ValueError("The all-to-all takes [tokens, batch, channels]: seq_dim=0, head_dim=-1.")
    return [tensor] if sizes is None else tensor.split(list(sizes), 2)
