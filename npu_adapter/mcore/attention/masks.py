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
    if not isinstance(mask, Tensor):
        raise ValueError(f"The attention mask must be a bool tensor, not {type(mask).__name__}.")
    if type_decides and mask_type in ("causal", "causal_bottom_right"):
        return _as_transformer_engine(options, mask, operands, group)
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
    options: Options, mask: Tensor, operands: tuple[Tensor, Tensor], group: dist.ProcessGroup | None
) -> Options:
    """TransformerEngine ignores the mask, so callers pass all kinds, even True for what to keep.

    One in Megatron's form is applied. Any other must be one that causality makes needless.
    """
    (query, key), ranks, given = operands, group.size() if group else 1, mask
    fault = "is not a bool tensor of the batch's shape"
    if (
        mask.dtype == torch.bool
        and mask.dim() == 4
        and mask.shape[0] in (1, query.shape[1])
        and mask.shape[1] in (1, query.shape[2])
        and mask.shape[2] in (1, len(query), len(query) * ranks)
        and mask.shape[2] <= mask.shape[3] == len(key) * ranks
    ):
        if given.device != query.device:
            mask = memo.once(given, "on the device", lambda: given.to(query.device))
        mask = _checked(mask, operands, group)
        if given.shape[2] == 1 and (len(query) > 1 or group):
            if _is_needless(given):
                return options
            if not memo.derived(given, "empty sample", lambda: bool(given.all(-1).any())):
                return replace(options, mask=mask)
            fault = "hides a whole sample, as if True were for the tokens to keep"
        else:
            reading = _read(mask, group, skip_padding=True)
            if reading.hides_future:
                return _with_reading(options, mask, reading, len(key))
            fault = "lets tokens see the future"
    if _is_needless(given):
        return options
    raise ValueError(
        f"A causal layer cannot apply this attention mask, {given.dtype} {list(given.shape)}: it "
        f"{fault}. Pass a bool mask [batch, 1, 1, keys] that is True for padding, or [batch, 1, "
        "queries, keys] that is True for the future too, or None for plain causal attention. To "
        "let tokens see the future, give the layer the mask type 'arbitrary'."
    )


def _is_needless(mask: Tensor) -> bool:
    return memo.derived(mask, "needless", lambda: _only_causal_or_right_padding(mask != 0))


def _only_causal_or_right_padding(mask: Tensor) -> bool:
    if mask.dim() < 2:
        return False
    # Two dimensions are Hugging Face's [batch, tokens], which is set for the tokens to keep.
    padding = ~mask if mask.dim() == 2 else mask
    has_equal_rows = mask.dim() == 2 or bool((mask == mask[..., :1, :]).all())
    if has_equal_rows and not (padding[..., :-1] & ~padding[..., 1:]).any():
        return True
    queries, keys = mask.shape[-2:]
    columns = torch.arange(keys, device=mask.device)
    if not 1 < queries <= keys:
        return False
    future = columns > columns[keys - queries :, None]
    for hidden in (mask, ~mask):
        is_token = ~hidden.diagonal(keys - queries, -2, -1)
        if is_token.any() and not ((hidden != future).any(-1) & is_token).any():
            return True
    return False


def is_more_than_causal(options: Options, group: dist.ProcessGroup | None) -> bool:
    """Whether a real token of a causal layer would see other keys without its mask or pack."""
    if options.packing:
        return len(options.packing.query_ends) > 1
    if (mask := options.mask) is None:
        return bool(options.documents)
    if mask.shape[-2] == 1:
        return not _is_needless(mask.reshape(-1, 1, mask.shape[-1]))
    documents = _read(mask, group, skip_padding=True).documents
    return not documents or max(map(len, documents)) > 1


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
    # A gather of bool would run on the AI CPU, and so would indices of two shapes.
    own = torch.arange(queries, device=mask.device)[:, None].expand_as(pairs)
    is_padding, is_cut = mask[:, :, own, pairs].unbind(-1)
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
    faults = torch.cat([faults, ~is_padding[None]]).flatten(1).any(-1).int()
    if group:  # They decide which collectives follow.
        dist.all_reduce(faults, group=group)
    found = torch.cat([faults, starts.flatten()]).cpu()
    (differs, sees_future, has_tokens), by_head = found[:3].tolist(), found[3:].view(starts.shape)
    if skip_padding and not has_tokens:  # It may be True for what is seen.
        return _Reading(None, hides_future=False)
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
