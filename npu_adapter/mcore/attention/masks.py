"""What the mask of a layer means. That of a causal layer is read once for each micro-batch.

Most such masks are only causal, or keep documents apart, and the kernel does both without one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_once
from npu_adapter.ops import memo
from npu_adapter.ops.attention import Options
from npu_adapter.ops.attention.options import Documents, check_broadcast, check_mask_dtype
from npu_adapter.parallel.context.masks import own_positions, own_rows

_IGNORED = (
    "Under the TransformerEngine spec a causal layer ignores such a mask, as on a GPU. To apply "
    "it, pass [batch, 1, queries, keys], True for the future and for padding; or use the mask "
    "type padding_causal."
)


class _Reading(NamedTuple):
    documents: Documents | None
    """Set if the mask is causal within these, and hides nothing else."""
    hides_future: bool


def with_mask(
    options: Options,
    mask: Any,
    mask_type: str,
    operands: tuple[Tensor, Tensor],
    group: dist.ProcessGroup | None,
    *,
    type_decides: bool,
) -> Options:
    """Add the mask, or what it stands for. `operands` are query and key, split over `group`."""
    if options.packing or (type_decides and mask_type == "no_mask"):
        return options
    if isinstance(mask, tuple | list) and len(mask) == 2:
        mask = mask[1]  # Cross-attention's padding of queries and keys. Only the second matters.
    if mask is None:
        return _with_known_documents(options, operands, group)
    if type_decides and mask_type in ("causal", "causal_bottom_right"):
        return _as_transformer_engine(options, mask, operands, group)
    if not isinstance(mask, Tensor):
        raise ValueError(f"The attention mask must be a bool tensor, not {type(mask).__name__}.")
    mask = _checked(mask, operands, group)
    if mask_type != "causal" or mask.shape[-2] == 1:
        return replace(options, mask=mask)
    # As in Megatron's own attention, a mask with a row for each query replaces causality.
    if not options.fused and group is None:
        return replace(options, mask=mask, causal=False)
    return _with_reading(options, mask, _read(mask, group, skip_padding=False), len(operands[1]))


def _checked(
    mask: Tensor, operands: tuple[Tensor, Tensor], group: dist.ProcessGroup | None
) -> Tensor:
    if group is not None:
        return own_rows(mask, *operands, group)
    check_mask_dtype(mask)
    check_broadcast("mask", mask, *operands)
    return mask


def _as_transformer_engine(
    options: Options, mask: Any, operands: tuple[Tensor, Tensor], group: dist.ProcessGroup | None
) -> Options:
    """Callers count on the mask being ignored, and some pass True for the tokens to keep.

    So it is applied only if it can mean nothing else: if it hides the future, and more.
    """
    query, key = operands
    ranks = group.size() if group else 1
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() != 4:
        warn_once(f"the attention mask is not a bool tensor of four dimensions. {_IGNORED}")
    elif mask.shape[2] == 1 and (len(query) > 1 or group):
        if memo.derived(mask, "padding before a token", lambda: _hides_before_token(mask)):
            warn_once(f"the attention mask has padding before a token. {_IGNORED}")
    elif (
        mask.shape[0] not in (1, query.shape[1])
        or mask.shape[1] not in (1, query.shape[2])
        or mask.shape[2] not in (len(query), len(query) * ranks)
        or mask.shape[3] != len(key) * ranks
        or mask.shape[2] > mask.shape[3]
    ):
        warn_once(f"the attention mask does not have the shape of the batch. {_IGNORED}")
    else:
        given = mask
        if given.device != query.device:
            mask = memo.once(given, "on the device", lambda: given.to(query.device))
        mask = _checked(mask, operands, group)
        reading = _read(mask, group, skip_padding=True)
        if reading.hides_future:
            return _with_reading(options, mask, reading, len(key))
        warn_once(f"the attention mask lets tokens see the future. {_IGNORED}")
    return options


def _hides_before_token(mask: Tensor) -> bool:
    return bool((mask[..., :-1] & ~mask[..., 1:]).any())


def _with_reading(options: Options, mask: Tensor, reading: _Reading, keys: int) -> Options:
    documents = reading.documents
    if documents and all(len(ends) == 1 for ends in documents):
        return options
    # The kernel's packed layout has no bias, and needs a query for each key.
    if documents and options.bias is None and mask.shape[-2] == keys:
        return replace(options, documents=documents)
    if options.fused:
        warn_once(
            "the attention mask is neither causal nor a row of documents, so attention must read "
            "all of it. Packed sequences (PackedSeqParams) are faster"
        )
    return replace(options, mask=mask, causal=options.causal and reading.hides_future)


def _read(mask: Tensor, group: dist.ProcessGroup | None, *, skip_padding: bool) -> _Reading:
    """With `skip_padding`, the rows of tokens that cannot see themselves do not count."""
    if mask.shape[-2] > mask.shape[-1] and group is None:
        return _Reading(None, hides_future=False)
    whole = mask[None, None] if mask.dim() == 2 else mask
    purpose = "reading", group, skip_padding
    return memo.once(mask, purpose, lambda: _compare(whole, group, skip_padding))


def _compare(mask: Tensor, group: dist.ProcessGroup | None, skip_padding: bool) -> _Reading:
    """A document starts where a token cannot see the one before. See if that explains the mask."""
    queries, keys = mask.shape[2:]
    columns = torch.arange(keys, device=mask.device)
    rows = own_positions(queries, group, mask.device) if group else columns[keys - queries :]
    pairs = torch.stack([rows, (rows - 1).clamp(min=0)], -1)
    is_padding, is_cut = mask.gather(-1, pairs.expand(*mask.shape[:2], -1, -1)).unbind(-1)
    starts = mask.new_zeros((*mask.shape[:2], keys), dtype=torch.int32)
    starts.index_copy_(-1, rows, (is_cut & ~is_padding).int())
    if group:
        dist.all_reduce(starts, group=group)
    document = starts.cumsum(-1, dtype=torch.int32)
    future = columns > rows[:, None]
    expected = document.index_select(-1, rows)[..., None] != document[..., None, :]
    faults = torch.stack([(expected.logical_or_(future) != mask).any(-1), (future & ~mask).any(-1)])
    if skip_padding:
        faults &= ~is_padding
    faults = faults.flatten(1).any(-1).int()
    if group:  # They decide which collectives follow.
        dist.all_reduce(faults, group=group)
    found = torch.cat([faults, starts.flatten()]).cpu()
    (differs, sees_future), by_head = found[:2].tolist(), found[2:].view(starts.shape)
    if differs or (by_head != by_head[:, :1]).any():
        return _Reading(None, not sees_future)
    return _Reading(documents_from_starts(by_head[:, 0]), hides_future=True)


def documents_from_starts(starts: Tensor) -> Documents:
    """`starts` is ``[samples, tokens]`` on the host, and set where a further document begins."""
    return tuple((*row.nonzero().flatten().tolist(), len(row)) for row in starts)


def _with_known_documents(
    options: Options, operands: tuple[Tensor, Tensor], group: dist.ProcessGroup | None
) -> Options:
    batch = memo.current()
    if not options.causal or batch is None or batch.documents is None:
        return options
    documents, (query, key) = batch.documents, operands
    shape = [query.shape[1], len(key) * (group.size() if group else 1)]
    if shape != (loaded := [len(documents), documents[0][-1]]):
        raise UnsupportedError(
            f"--reset-attention-mask found documents in a batch of shape {loaded}, but attention "
            f"has {shape} and no mask. Pass the model a mask that fits its input."
        )
    return replace(options, documents=documents) if max(map(len, documents)) > 1 else options
