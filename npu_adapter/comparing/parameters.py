"""Sketches this rank's weights and gradients, and samples what its optimizer does to them.

Elements are known by their key and place in a checkpoint, which no layout or layer spec changes.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from npu_adapter.comparing import sketches
from npu_adapter.comparing.files import Field
from npu_adapter.comparing.micro_batches import on_host
from npu_adapter.mcore.layers.unused_heads import unused_heads
from npu_adapter.patches.features.step_audit.holdings import flat, local, parts_of

_SAMPLES, _AT_EACH_END = 256, 8
#: Norms that one layer spec fuses into the next linear.
_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.in_proj": "input_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "linear_q_up_proj": "q_layernorm",
    "linear_kv_up_proj": "kv_layernorm",
}


class Piece(NamedTuple):
    name: str
    values: np.ndarray
    offset: tuple[int, ...]
    whole: tuple[int, ...]
    #: Which copy it is part of. Data-parallel ranks may share one copy between them.
    copy: str


class Entry:
    """One parameter in the sharded state dict."""

    def __init__(self, sharded: Any) -> None:
        self.shape = tuple(sharded.data.shape)
        self.size = math.prod(self.shape)
        self._sharded = dataclasses.replace(
            sharded, data=torch.empty_like(sharded.data, device="meta")
        )
        self._samples: Field | None = None

    def pieces(self, values: np.ndarray) -> Iterator[Piece]:
        data = torch.from_numpy(values).view(self.shape)
        if isinstance(self._sharded, ShardedTensor):
            yield from _named(self._sharded, data)
            return
        for built in nested_values([dataclasses.replace(self._sharded, data=data).build()]):
            if isinstance(built, ShardedTensor):
                yield from _named(built, built.data)

    def samples(self) -> Field:
        """The addresses of the sampled elements, and their indices in the flat parameter."""
        if self._samples is None:
            indices = np.arange(self.size, dtype=np.int32 if self.size < 2**31 else np.int64)
            self._samples = Field.joined(map(_samples_in, self.pieces(indices)))
        return self._samples


def entries_of(model: Any) -> dict[str, Entry]:
    """By the parameters' names. It can be collective."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for weight in unused_heads(model):
        names.pop(id(weight), None)
    state = model.sharded_state_dict(metadata={"dp_cp_group": group})
    return {
        names[id(entry.data)]: Entry(entry)
        for entry in nested_values(state)
        if isinstance(entry, ShardedTensor | ShardedTensorFactory) and id(entry.data) in names
    }


def _named(sharded: Any, data: Tensor) -> Iterator[Piece]:
    """Checkpoints stack layers and experts. Here each has a name of its own."""
    name, whole = sharded.key, tuple(map(int, sharded.global_shape))
    offset = tuple(map(int, sharded.global_offset))
    values = data.numpy().reshape((1,) * sharded.prepend_axis_num + tuple(data.shape))
    for fused, alone in _NORMS.items():
        name = name.replace(f"{fused}.layer_norm_", f"{alone}.")
    if sharded.prepend_axis_num and (stacked := re.search(r"\blayers\.(?!\d)", name)):
        name = f"{name[: stacked.end()]}{offset[0]}.{name[stacked.end() :]}"
        values, offset, whole = values[0], offset[1:], whole[1:]
    replica = sharded.replica_id
    copy = str(replica[:-1]) if isinstance(replica, tuple) else ""
    if ".experts.experts." in name:
        for number, expert in enumerate(values, offset[0]):
            own = name.replace(".experts.experts.", f".experts.{number}.")
            yield Piece(own, expert, offset[1:], whole[1:], copy)
    else:
        yield Piece(name, np.atleast_1d(values), offset or (0,), whole or (1,), copy)


def _samples_in(piece: Piece) -> Field:
    size, ends = math.prod(piece.whole), np.arange(-_AT_EACH_END, _AT_EACH_END)
    drawn = np.random.RandomState(0).random_sample(_SAMPLES) * size
    chosen = np.arange(size) if size <= _SAMPLES else np.append(drawn.astype(int), ends % size)
    within = np.stack(np.unravel_index(chosen, piece.whole), axis=1) - piece.offset
    own = np.flatnonzero(((within >= 0) & (within < piece.values.shape)).all(1))
    return Field(sketches.first_sample(piece.name) + own, piece.values[tuple(within[own].T)])


class Held(NamedTuple):
    """The elements of a flat parameter from `start` on."""

    values: Tensor
    start: int

    def pick(self, indices: np.ndarray) -> np.ndarray:
        own = torch.from_numpy(indices.astype(np.int64) - self.start).to(self.values.device)
        return on_host(self.values[own])


def _held(parameter: Any, tensor: Tensor, span: slice = slice(None)) -> Held:
    """`tensor` is the parameter or its gradient, and `span` a part of what this rank has of it."""
    start = span.start or 0
    if hasattr(parameter, "megatron_fsdp_slice"):
        start = parameter.megatron_fsdp_slice.start
    elif hasattr(parameter, "placements") and parameter.placements[-1].is_shard(0):
        mesh = parameter.device_mesh
        rows = -(-len(parameter) // mesh.size(-1))
        start = rows * mesh.get_coordinate()[-1] * math.prod(parameter.shape[1:])
    return Held(flat(tensor)[span], start)


class Snapshot:
    """Taken just before an optimizer's step, and finished after it."""

    def __init__(self, chunks: list[tuple[Any, dict[str, Entry]]], optimizer: Any) -> None:
        self._is_torchs = isinstance(optimizer, torch.optim.Optimizer)
        stepper = SimpleNamespace(optimizer=optimizer) if self._is_torchs else optimizer
        parts = {id(part.parameter): part for part in parts_of(stepper)}
        self.lr = max((float(part.group.get("lr") or 0) for part in parts.values()), default=0)
        self._scale = 1.0 if self._is_torchs else float(optimizer.get_loss_scale())
        self.pieces: dict[str, list[Any]] = {"weights": [], "gradients": []}
        self._sketches: dict[str, list[np.ndarray]] = {"weights": [], "gradients": []}
        self._sampled: list[tuple[Any, Field, list[np.ndarray]]] = []
        self.left_out = 0
        for model, entries in chunks:
            unused = {id(weight) for weight in unused_heads(model)}
            for name, parameter in model.named_parameters():
                part = parts.pop(id(parameter), None)
                if name in entries:
                    self._take(entries[name], parameter, part)
                elif id(parameter) not in unused:
                    self.left_out += 1
        self.left_out += len(parts)

    def _take(self, entry: Entry, parameter: Any, part: Any) -> None:
        weights = _held(parameter, parameter)
        self._sketch("weights", entry, weights)
        if not parameter.requires_grad:
            self._sketch("gradients", entry, weights, factor=0)
        if part is None and not (self._is_torchs and parameter.requires_grad):
            return
        span = part.span if part else slice(None)
        order = ["grad", "decoupled_grad", "main_grad"]
        if not self._is_torchs and not hasattr(parameter, "placements"):
            order.reverse()
        found = next((g for n in order if (g := getattr(parameter, n, None)) is not None), None)
        weights = _held(parameter, parameter, span)
        gradient = weights if found is None else _held(parameter, found, span)
        factor = 0 if found is None else 1 / self._scale
        self._sketch("gradients", entry, gradient, factor)
        at, indices = entry.samples()
        own = (indices >= weights.start) & (indices < weights.start + len(weights.values))
        if part and own.any():
            samples = Field(at[own], indices[own])
            before = [held.pick(samples.values) for held in (gradient, weights, _master(part))]
            before[0] = before[0] * factor
            self._sampled.append((part, samples, before))

    def _sketch(self, kind: str, entry: Entry, held: Held, factor: float = 1) -> None:
        if not len(held.values):
            return
        span = slice(held.start, held.start + len(held.values))
        values, counts = np.zeros(entry.size, np.float32), None
        if len(held.values) < entry.size:
            values[span] = 1
            counts = [int(np.count_nonzero(piece.values)) for piece in entry.pieces(values)]
        values[span] = on_host(held.values) if factor else 0
        if factor not in (0, 1):
            values *= factor
        for number, piece in enumerate(entry.pieces(values)):
            if count := counts[number] if counts else piece.values.size:
                part = str((piece.offset, span.start, span.stop))
                self.pieces[kind].append([piece.name, piece.whole, piece.copy, part, count])
                self._sketches[kind].append(sketches.of_piece(*piece[1:4]))

    def finish(self) -> dict[str, Field]:
        """A sample is its gradient, weight, master before and after, and the master's rounding."""
        fields = {
            kind: Field(np.arange(len(rows)), np.stack(rows).astype(np.float32))
            for kind, rows in self._sketches.items()
            if rows
        }
        samples = []
        for part, (at, indices), before in self._sampled:
            master = _master(part)
            rounding = np.full(len(at), torch.finfo(master.values.dtype).eps, np.float32)
            samples.append(Field(at, np.stack([*before, master.pick(indices), rounding], axis=1)))
        return fields | ({"samples": Field.joined(samples)} if samples else {})


def _master(part: Any) -> Held:
    """What the optimizer steps, or the model's own weights while that is swapped out."""
    weights = _held(part.parameter, part.parameter, part.span)
    if not local(part.stepped).untyped_storage().nbytes():
        return weights
    return Held(flat(part.stepped), weights.start)
