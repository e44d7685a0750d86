"""A matmul with the all-gather before it, or the reduce-scatter after it, running under it.

Within their limits these are the wheel's fused operators. Otherwise the rows are cut into pieces,
so that one piece travels while another is multiplied. All tensors are 2-D, and nothing here has a
gradient. Each choice follows from what all ranks of the group share.
"""

from __future__ import annotations

import importlib
import os
import re
import socket
import weakref
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from npu_adapter.log import is_rank_zero, warn_once
from npu_adapter.ops.chips import A2, A3
from npu_adapter.ops.guard import Guarded, matmuls, rounded
from npu_adapter.settings import disabled_operators
from npu_adapter.torch_compat import backend_of

DEFAULT_PIECES = 4

_OPERATORS = ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base")
# The sizes of group that fit one host.
_SIZES = {A2: (2, 4, 8), A3: (2, 4, 8, 16)}
_INNER = range(256, 65535)
# CANN's limit is 16 x 256 MB, "or slightly less" for some shapes.
_MOST_BYTES = 15 * (256 << 20)
_HCCS = 0x01 | 0x40  # ACL_RT_DEVS_TOPOLOGY_HCCS and _HCCS_SW


@dataclass
class _Link:
    """A group's communicator by name, or the reason why the fused operators cannot use it."""

    name: str = ""
    why_not: str | None = None
    has_run: bool = False


_links: weakref.WeakKeyDictionary[Any, _Link] = weakref.WeakKeyDictionary()
_has_a_group = False


def gather_matmul(
    x: Tensor, w: Tensor, group: Any, pieces: int | None = None, *, keep: bool = False
) -> tuple[Tensor, Tensor | None]:
    """``all_gather(x) @ w``, and with `keep` the gathered `x`. A number of `pieces` forces those.

    The product is no view. Its rows may be spread over two dimensions.
    """
    x = x.contiguous()
    sent = x.nbytes * group.size()
    if pieces is None and (results := _on_kernel(_gather, sent, x, w, group, keep)) is not None:
        return results[0], results[1] if keep else None
    size, parts = group.size(), _cut(x, 0, pieces)
    wholes = [x.new_empty(size * len(part), x.shape[1]) for part in parts]
    works: list[Any] = [
        dist.all_gather_into_tensor(whole, part, group=group, async_op=True)
        for whole, part in zip(wholes, parts, strict=True)
    ]
    products = []
    for whole, work in zip(wholes, works, strict=True):
        work.wait()
        products.append(whole @ w)
    return _by_rank(products, size), _by_rank(wholes, size).flatten(0, 1) if keep else None


def matmul_scatter(x: Tensor, w: Tensor, group: Any, pieces: int | None = None) -> Tensor:
    """This rank's rows of the sum of all ranks' ``x @ w``."""
    x, size = x.contiguous(), group.size()
    if len(x) % size:
        raise ValueError(f"{len(x)} rows cannot be shared among {size} ranks.")

    sent = len(x) * w.shape[1] * x.itemsize
    if pieces is None and (result := _on_kernel(_scatter, sent, x, w, group)) is not None:
        return result
    result = x.new_empty(len(x) // size, w.shape[1])
    parts = _cut(x.view(size, len(result), x.shape[1]), 1, pieces)
    works: list[Any] = [
        dist.reduce_scatter_tensor(share, part.flatten(0, 1) @ w, group=group, async_op=True)
        for share, part in zip(_cut(result, 0, pieces), parts, strict=True)
    ]
    for work in works:
        work.wait()
    return result


def why_not_fused(x: Tensor, w: Tensor, group: Any, sent: int = 0) -> str | None:
    """`sent` is the collective's size in bytes. The first call for a group is a collective."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return f"the input is {x.dtype}"
    if x.shape[1] not in _INNER:
        return f"the inner dimension, {x.shape[1]}, is not from 256 to 65534"
    if sent > _MOST_BYTES:
        return f"the collective is larger than {_MOST_BYTES >> 20} MiB"
    if not x.numel() or not w.numel() or not (w.is_contiguous() or w.mT.is_contiguous()):
        return "an operand is empty, or the weight is not dense"
    if torch.are_deterministic_algorithms_enabled():
        return "they do not promise a fixed order of sums"
    if group not in _links:
        _links[group] = _link(group)
    return _links[group].why_not


def _kind(x: Tensor, w: Tensor, group: Any, *options: Any) -> Hashable:
    return x.dtype, rounded(len(x)), w.shape, w.is_contiguous(), _links[group].name, *options


_gather = Guarded(
    "npu_all_gather_base_mm",
    "tp_overlap",
    lambda x, w, group, keep: torch_npu.npu_all_gather_base_mm(
        x, w, _links[group].name, group.size(), gather_output=keep
    ),
    lambda *_: None,
    _kind,
    matmuls.gathered,
    spreads=slice(0),
    group=lambda x, w, group, keep: group,
)
_scatter = Guarded(
    "npu_mm_reduce_scatter_base",
    "tp_overlap",
    lambda x, w, group: torch_npu.npu_mm_reduce_scatter_base(
        x, w, _links[group].name, group.size()
    ),
    lambda *_: None,
    _kind,
    matmuls.scattered,
    spreads=slice(0),
    group=lambda x, w, group: group,
)


def _on_kernel(
    launch: Callable[..., Any], sent: int, x: Tensor, w: Tensor, group: Any, *options: Any
) -> Any:
    """None if the pieces are to run."""
    if not disabled_operators.isdisjoint(_OPERATORS):
        return None
    if reason := why_not_fused(x, w, group, sent):
        if is_rank_zero():
            warn_once(f"a matmul overlaps its collective in pieces, not fused: {reason}")
        return None
    link = _links[group]
    try:
        result = launch(x, w, group, *options)
    except RuntimeError as error:
        # This is raised before anything is sent, and the ranks of one host share their CANN.
        if link.has_run or "GetWorkspaceSize not in" not in str(error):
            raise
        link.why_not = "this CANN does not have the fused operators"
        return _on_kernel(launch, sent, x, w, group, *options)
    link.has_run = True
    return result


def _link(group: Any) -> _Link:
    global _has_a_group
    chip = torch_npu.npu.get_soc_version()
    sizes = next((sizes for family, sizes in _SIZES.items() if chip in family), ())
    host = zlib.crc32(socket.gethostname().encode())
    card = _visible_cards()[torch_npu.npu.current_device()]
    chips, hosts, cards, taken = _of_all_ranks(group, chip, host, card, _has_a_group and chip in A2)
    if len(chips) > 1 or group.size() not in sizes:
        return _Link(why_not=f"they are not documented for {group.size()} ranks on this chip")
    if len(hosts) > 1:
        return _Link(why_not="the group spans hosts")
    if any(taken):
        return _Link(why_not="on an Atlas A2 they serve only one group, and another has them")
    # HCCS links all cards of an A3 host. A2 cards are also sold with PCIe alone.
    if chip in A2 and not all(*_of_all_ranks(group, _has_hccs_to(cards, group.size()))):
        return _Link(
            why_not="CANN does not confirm that HCCS links the cards. It can tell only if each "
            "rank sees all cards of its group, and can import CANN's package acl"
        )
    _has_a_group = True
    backend = backend_of(group, torch.device("npu"))
    return _Link(backend.get_hccl_comm_name(dist.get_rank()))


def _of_all_ranks(group: Any, *own: int) -> list[set[int]]:
    """For each of these numbers, the values that the ranks have."""
    facts = torch.empty(group.size(), len(own), dtype=torch.int64, device="npu")
    numbers = torch.tensor(own, dtype=torch.int64, device="npu")
    dist.all_gather_into_tensor(facts.view(-1), numbers, group=group)
    return [set(column) for column in zip(*facts.tolist(), strict=True)]


def _visible_cards() -> list[int]:
    """The host's number for each device. Under Ray, each rank may have only a device 0."""
    listed = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    count = torch_npu.npu.device_count()
    return [int(card) for card in listed[:count]] if len(listed) >= count else list(range(count))


def _has_hccs_to(cards: set[int], ranks: int) -> bool:
    visible, own = _visible_cards(), torch_npu.npu.current_device()
    # Containers that each see a part of the host give different cards the same number.
    if len(visible) < ranks or not cards <= set(visible):
        return False
    try:
        link_between = importlib.import_module("acl").rt.get_devices_topo
    except (ImportError, AttributeError):
        return False
    links = (link_between(own, visible.index(card)) for card in cards - {visible[own]})
    return all(not error and link & _HCCS for link, error in links)


def _cut(x: Tensor, dim: int, pieces: int | None) -> tuple[Tensor, ...]:
    return x.tensor_split(max(min(pieces or DEFAULT_PIECES, x.shape[dim]), 1), dim)


def _by_rank(pieces: list[Tensor], size: int) -> Tensor:
    """Each piece holds rows of every rank. Return [rank, row, column]."""
    return torch.cat([piece.unflatten(0, (size, len(piece) // size)) for piece in pieces], 1)
