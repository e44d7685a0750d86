"""One pass of tokens to the experts and back, in pieces.

Piece k has the k-th part of the rows that go from each rank to each other one, so the pieces are
equally large however the tokens are routed. The collectives and their order follow from the config
alone. A rank on which a hook or a wrapper could see the pieces joins them: there each step of the
dispatcher returns what Megatron's does, and the experts are called once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, nn

from npu_adapter.log import warn_once
from npu_adapter.mcore.layers import late_wgrad
from npu_adapter.ops.group_ends import upload
from npu_adapter.patches.features.alltoall_overlap import STEPS, transfer
from npu_adapter.patching import Original, bind
from npu_adapter.torch_compat import backward_hooks, forward_hooks

_EXCHANGE = "_exchange_in_pieces"
# Between them they hold the pieces. `experts_compute` is 0.14's name.
_LAYER_STEPS = ("forward", "dispatch", "experts_compute", "routed_experts_compute", "combine")
_OURS = ("megatron.core.", "npu_adapter.")
_KNOWN_MODULES = ("megatron.core.", "npu_adapter.mcore.te.", "torch.nn.modules.container")
# Its hook waits for the weights, and may run any number of times.
_DDP = "megatron.core.distributed.distributed_data_parallel"
# Scales and offloaded groups belong to one call of the experts.
_NEED_ONE_CALL = ("fp8", "fp4", "fine_grained_activation_offloading")


def dispatch(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    dispatcher = self.token_dispatcher
    _forget(dispatcher)  # A pass may have raised halfway.
    if (
        self.training
        and type(dispatcher) is MoEAlltoAllTokenDispatcher
        and dispatcher.ep_size > 1
        and dispatcher.shared_experts is None
        and not self.config.overlap_moe_expert_parallel_comm
    ):
        modules = list(self.experts.modules())
        unknown = _why_unknown(self, modules)
        if reason := unknown or _why_watched(self, modules):
            warn_once(f"--moe-alltoall-overlap-comm hides little, because {reason}.")
        kind = _Whole if reason else _InPieces
        vars(dispatcher)[_EXCHANGE] = kind(dispatcher, self.experts, is_known=not unknown)
    return original(self, *args, **kwargs)


def take_step(original: Original, step: str, *args: Any, **kwargs: Any) -> Any:
    exchange = vars(args[0]).get(_EXCHANGE)
    if exchange is None:
        return original(*args, **kwargs)
    return getattr(exchange, step)(original, *bind(original, args, kwargs).args[1:])


def _forget(dispatcher: Any) -> None:
    vars(dispatcher).pop(_EXCHANGE, None)
    late_wgrad.end()


def _why_unknown(layer: Any, modules: list[nn.Module]) -> str | None:
    """Such experts are called once, and compute their weights' gradients as usual."""
    for name in _NEED_ONE_CALL:
        if getattr(layer.config, name, None):
            return f"{name} needs the experts' tokens all at once"
    if hasattr(next(layer.experts.parameters(), None), "__fsdp_param__"):
        return "Megatron-FSDP gathers and reduces around each call of the experts"
    kinds: dict[type[nn.Module], None] = dict.fromkeys(map(type, modules))
    for kind in kinds:
        if not kind.__module__.startswith(_KNOWN_MODULES):
            return f"the experts hold a {kind.__name__}"
        if not _defined_in(kind.forward).startswith((*_OURS, "torch.nn.")):
            return f"{kind.__name__}.forward is replaced"
    for module in modules:
        if "forward" in vars(module):
            return f"{type(module).__name__}.forward is replaced"
    return None


def _why_watched(layer: Any, modules: list[nn.Module]) -> str | None:
    hooks = [*forward_hooks(modules), *backward_hooks(modules)]
    if any(getattr(hook, "__module__", "") != _DDP for hook in hooks):
        return "a hook watches the experts"
    for owner, steps in (layer, _LAYER_STEPS), (layer.token_dispatcher, STEPS):
        for step in steps:
            if hasattr(owner, step) and not _defined_in(getattr(owner, step)).startswith(_OURS):
                return f"{type(owner).__name__}.{step} is replaced"
    return None


def _defined_in(function: Any) -> str:
    """`functools.wraps` gives a wrapper the ``__module__`` of what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


class _Exchange:
    """The collectives of one pass. A subclass has a method for each of `STEPS`."""

    def __init__(self, dispatcher: Any, experts: nn.Module, is_known: bool) -> None:
        self.dispatcher, self.experts, self.is_known = dispatcher, experts, is_known
        # Two pieces hide half, and only grouped experts hide more under their weight gradients.
        # With a third, a rank that joins them would gather in another order than its peers.
        self.pieces = 2 if dispatcher.config.moe_grouped_gemm or dispatcher.tp_size > 1 else 3
        self.returning: list[Callable[[], tuple[Tensor, ...]]] = []

    def _send(self, tokens: Tensor, probs: Tensor) -> None:
        self._read_sizes()
        parts = zip(*(_cut(t, self.sent) for t in (tokens, probs)), strict=True)
        self.arriving = [
            transfer.start(part, self.sent[k], self.received[k], self.dispatcher.ep_group)
            for k, part in enumerate(parts)
        ]
        if self.is_known:
            late_wgrad.begin(self.experts)

    def _end(self) -> Tensor:
        _forget(self.dispatcher)
        return _joined([wait()[0] for wait in self.returning], self.sent)

    def _read_sizes(self) -> None:
        """`whole` and each of `counts` have the rows that each rank has for each local expert."""
        dispatcher = self.dispatcher
        ranks, experts = dispatcher.ep_size, dispatcher.num_local_experts
        dispatcher._maybe_dtoh_and_synchronize("before_ep_alltoall", dispatcher.tokens_per_expert)
        if dispatcher.drop_and_pad:
            sent = [dispatcher.capacity * experts] * ranks
            whole = [[dispatcher.capacity] * experts] * (ranks * dispatcher.tp_size)
        else:
            sent = dispatcher.input_splits.tolist()
            if experts > 1:
                whole = dispatcher.num_global_tokens_per_local_expert.tolist()
            else:
                whole = [[count] for count in self._of_all_ranks(dispatcher.output_splits.tolist())]
        self.whole = torch.tensor(whole, dtype=torch.int64, device="cpu")
        self.sent = _shares(sent, self.pieces)
        self.gathered = _shares(list(map(sum, whole)), self.pieces)
        own = dispatcher.tp_rank * ranks
        self.received = [sizes[own : own + ranks] for sizes in self.gathered]
        ends, self.counts = self.whole.cumsum(1), []
        for sizes in self.gathered:
            size = torch.tensor(sizes, dtype=torch.int64, device="cpu")[:, None]
            taken = ends.clamp(min=0).minimum(size)
            self.counts.append(taken.diff(prepend=torch.zeros_like(size)))
            ends = ends - size

    def _of_all_ranks(self, received: list[int]) -> list[int]:
        """With one local expert, Megatron keeps only this tensor-parallel rank's sizes."""
        if self.dispatcher.tp_size == 1:
            return received
        own = upload(received, self.dispatcher.probs.device)
        gathered = own.new_empty(self.dispatcher.tp_size * len(own))
        dist.all_gather_into_tensor(gathered, own, group=self.dispatcher.tp_group)
        return gathered.tolist()

    def _by_tensor_rank(self, piece: int) -> list[int]:
        sizes, ranks = self.gathered[piece], self.dispatcher.ep_size
        return [sum(sizes[start : start + ranks]) for start in range(0, len(sizes), ranks)]

    def _gathered(self, piece: int, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.dispatcher.tp_size == 1:
            return arrived
        group, sizes = self.dispatcher.tp_group, self._by_tensor_rank(piece)
        return [
            mappings.gather_from_sequence_parallel_region(t, group=group, output_split_sizes=sizes)
            for t in arrived
        ]

    def _reduced(self, piece: int, rows: Tensor) -> Tensor:
        dispatcher = self.dispatcher
        if dispatcher.tp_size == 1:
            return rows
        return mappings.reduce_scatter_to_sequence_parallel_region(
            rows.to(dispatcher.probs.dtype),
            group=dispatcher.tp_group,
            input_split_sizes=self._by_tensor_rank(piece),
        ).to(rows.dtype)

    def _return(self, piece: int, rows: Tensor) -> None:
        sizes = self.received[piece], self.sent[piece]
        self.returning.append(transfer.start([rows], *sizes, self.dispatcher.ep_group))


class _InPieces(_Exchange):
    """The layer calls the experts on the last piece. Earlier ones are done here."""

    def token_dispatch(self, _: Original, tokens: Tensor, probs: Tensor) -> Sequence[Tensor]:
        self._send(tokens, probs)
        return tokens, probs

    def dispatch_postprocess(self, *_: Any) -> Sequence[Tensor]:
        self.dispatcher.tokens_per_expert = None
        inputs = _by_expert(self._gathered(0, self.arriving[0]()), self.counts[0])
        for k in range(1, self.pieces):
            output = self.experts(*inputs)[0]
            del inputs
            arrived = self._gathered(k, self.arriving[k]())
            self._finish(k - 1, output)
            inputs = _by_expert(arrived, self.counts[k])
            del output, arrived
        return inputs

    def combine_preprocess(self, _: Original, output: Tensor) -> Tensor:
        self._finish(self.pieces - 1, output)
        return output

    def token_combine(self, *_: Any) -> Tensor:
        return self._end()

    def _finish(self, piece: int, output: Tensor) -> None:
        self._return(piece, self._reduced(piece, _transposed(output, self.counts[piece].T)))


class _Whole(_Exchange):
    """Each step takes and returns what Megatron's does. Only the collectives are in pieces."""

    def token_dispatch(self, _: Original, tokens: Tensor, probs: Tensor) -> Sequence[Tensor]:
        self._send(tokens, probs)
        parts = zip(*[wait() for wait in self.arriving], strict=True)
        return tuple(_joined(part, self.received) for part in parts)

    def dispatch_postprocess(self, original: Original, *arrived: Tensor) -> Sequence[Tensor]:
        if self.dispatcher.tp_size == 1:
            return original(self.dispatcher, *arrived)
        self.dispatcher.tokens_per_expert = None
        pieces = enumerate(zip(*(_cut(t, self.received) for t in arrived), strict=True))
        parts = zip(*[self._gathered(k, piece) for k, piece in pieces], strict=True)
        return _by_expert([_joined(part, self.gathered) for part in parts], self.whole)

    def combine_preprocess(self, original: Original, output: Tensor) -> Tensor:
        if self.dispatcher.tp_size == 1:
            return original(self.dispatcher, output)
        pieces = enumerate(_cut(_transposed(output, self.whole.T), self.gathered))
        return _joined([self._reduced(k, rows) for k, rows in pieces], self.received)

    def token_combine(self, original: Original, rows: Tensor, *_: Any) -> Tensor:
        for k, piece in enumerate(_cut(rows, self.received)):
            self._return(k, piece)
        return self._end()


def _shares(totals: Sequence[int], pieces: int) -> list[list[int]]:
    """For each piece, its part of each total."""
    return [[(total + pieces - 1 - k) // pieces for total in totals] for k in range(pieces)]


def _cut(rows: Tensor, shares: list[list[int]]) -> list[Tensor]:
    parts = rows.split([size for sizes in zip(*shares, strict=True) for size in sizes])
    return [torch.cat(parts[k :: len(shares)]) for k in range(len(shares))]


def _joined(pieces: Sequence[Tensor], shares: list[list[int]]) -> Tensor:
    """Undoes `_cut`."""
    parts = [piece.split(sizes) for piece, sizes in zip(pieces, shares, strict=True)]
    return torch.cat([part for of_a_rank in zip(*parts, strict=True) for part in of_a_rank])


def _transposed(rows: Tensor, counts: Tensor) -> Tensor:
    """`rows` are chunks of the sizes in the matrix `counts`. Put them in its transpose's order."""
    if 1 in counts.shape or not len(rows):
        return rows
    sizes, width = counts.flatten().tolist(), counts.shape[1]
    # Half of the chunks of a piece are empty.
    places = [place for place, size in enumerate(sizes) if size]
    chunks = dict(zip(places, rows.split([sizes[place] for place in places]), strict=True))
    order = [p for column in range(width) for p in range(column, len(sizes), width) if sizes[p]]
    return torch.cat([chunks[place] for place in order])


def _by_expert(arrived: Sequence[Tensor], counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of the experts."""
    tokens, probs = arrived
    return _transposed(tokens, counts), counts.sum(0), _transposed(probs, counts)
