"""One pass of tokens to the experts and back, in pieces.

Piece k has the k-th part of the rows that go from each rank to each other one, so the pieces are
equally large however the tokens are routed. The collectives and their order follow from the config
alone. A rank on which a hook could see the pieces joins them, and calls its experts once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, nn

from npu_adapter.mcore.layers import late_wgrad
from npu_adapter.ops.group_ends import upload
from npu_adapter.patches.features.alltoall_overlap import transfer
from npu_adapter.patching import Original
from npu_adapter.torch_compat import backward_hooks, forward_hooks

_STEPS = ("token_dispatch", "dispatch_postprocess", "combine_preprocess", "token_combine")
_KNOWN_MODULES = ("megatron.core.", "npu_adapter.mcore.te.", "torch.nn.modules.container")
# Its hook waits for the weights, and may run any number of times.
_DDP = "megatron.core.distributed.distributed_data_parallel"
# Scales and offloaded groups belong to one call of the experts.
_NEED_ONE_CALL = ("fp8", "fp4", "fine_grained_activation_offloading")


def dispatch(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    dispatcher = self.token_dispatcher
    if (
        self.training
        and type(dispatcher) is MoEAlltoAllTokenDispatcher
        and dispatcher.ep_size > 1
        and dispatcher.shared_experts is None
        and not self.config.overlap_moe_expert_parallel_comm
    ):
        exchange = _Exchange(dispatcher, self.experts)
        vars(dispatcher).update({step: getattr(exchange, step) for step in _STEPS})
    return original(self, *args, **kwargs)


class _Exchange:
    """Stands in for four steps of the dispatcher, until the last has run.

    The layer calls the experts on the last piece, or on all rows. Earlier pieces are done here.
    """

    def __init__(self, dispatcher: Any, experts: nn.Module) -> None:
        self.dispatcher, self.experts, config = dispatcher, experts, dispatcher.config
        # Two pieces hide half, and only grouped experts hide more under their weight gradients.
        # With a third, a rank that joins them would gather in another order than its peers.
        self.pieces = 2 if config.moe_grouped_gemm or dispatcher.tp_size > 1 else 3
        modules = list(experts.modules())
        self.is_known = not (
            any(getattr(config, name, None) for name in _NEED_ONE_CALL)
            or any("forward" in vars(module) for module in modules)
            or any(not type(module).__module__.startswith(_KNOWN_MODULES) for module in modules)
            # Megatron-FSDP gathers and reduces around each call.
            or hasattr(next(experts.parameters(), None), "__fsdp_param__")
        )
        hooks = [*forward_hooks(modules), *backward_hooks(modules)]
        self.in_pieces = self.is_known and all(getattr(h, "__module__", "") == _DDP for h in hooks)

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self._read_sizes()
        parts = zip(*(_cut(t, self.sent) for t in (tokens, probs)), strict=True)
        self.arriving = [
            transfer.start(part, self.sent[k], self.received[k], self.dispatcher.ep_group)
            for k, part in enumerate(parts)
        ]
        self.returning: list[Callable[[], tuple[Tensor, ...]]] = []
        late_wgrad.begin(self.experts if self.is_known else None)
        return tokens, probs

    def dispatch_postprocess(self, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.in_pieces:
            parts = zip(*[self._receive(k) for k in range(self.pieces)], strict=True)
            return _by_expert([_joined(part, self.gathered) for part in parts], self.whole)
        inputs = _by_expert(self._receive(0), self.counts[0])
        for k in range(1, self.pieces):
            output, _ = self.experts(*inputs)
            del inputs
            arrived = self._receive(k)
            self._return(k - 1, _transposed(output, self.counts[k - 1].T))
            inputs = _by_expert(arrived, self.counts[k])
            del output, arrived
        return inputs

    def combine_preprocess(self, output: Tensor) -> Tensor:
        late_wgrad.end()
        if self.in_pieces:
            self._return(self.pieces - 1, _transposed(output, self.counts[-1].T))
        else:
            for k, rows in enumerate(_cut(_transposed(output, self.whole.T), self.gathered)):
                self._return(k, rows)
        return output

    def token_combine(self, *_: Any, **__: Any) -> Tensor:
        for step in _STEPS:
            vars(self.dispatcher).pop(step)
        return _joined([wait()[0] for wait in self.returning], self.sent)

    def _read_sizes(self) -> None:
        """`whole` and each of `counts` have the rows that each rank has for each local expert."""
        dispatcher = self.dispatcher
        ranks, experts = dispatcher.ep_size, dispatcher.num_local_experts
        dispatcher._maybe_dtoh_and_synchronize("before_ep_alltoall", dispatcher.tokens_per_expert)
        dispatcher.tokens_per_expert = None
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

    def _receive(self, piece: int) -> Sequence[Tensor]:
        arrived, group = self.arriving[piece](), self.dispatcher.tp_group
        if self.dispatcher.tp_size == 1:
            return arrived
        sizes = self._by_tensor_rank(piece)
        return [
            mappings.gather_from_sequence_parallel_region(t, group=group, output_split_sizes=sizes)
            for t in arrived
        ]

    def _return(self, piece: int, rows: Tensor) -> None:
        dispatcher = self.dispatcher
        if dispatcher.tp_size > 1:
            rows = mappings.reduce_scatter_to_sequence_parallel_region(
                rows.to(dispatcher.probs.dtype),
                group=dispatcher.tp_group,
                input_split_sizes=self._by_tensor_rank(piece),
            ).to(rows.dtype)
        sizes = self.received[piece], self.sent[piece]
        self.returning.append(transfer.start([rows], *sizes, dispatcher.ep_group))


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
