"""Describes a state dict to Megatron's ``dist_checkpointing``, and rebuilds it after a load."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from npu_adapter import torch_compat
from npu_adapter.checkpoint import copies, names
from npu_adapter.checkpoint.agreement import gather
from npu_adapter.checkpoint.pieces import Piece, pieces_of, summed, with_local, without_partial
from npu_adapter.errors import AdapterError, UnsupportedError

Path = tuple[Any, ...]
Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offset and shape.

_OBJECT: Box = ((), ())


class _Holding(NamedTuple):
    """What one rank tells the others of one entry."""

    kind: tuple[tuple[int, ...], torch.dtype] | None  # The whole's shape; None for an object.
    boxes: list[Box]
    digest: bytes | None = None  # Of a value that does not say how it is spread over the ranks.


def to_megatron(
    state_dict: Mapping[Any, Any],
    prefix: str = "",
    *,
    fold_layers: bool = True,
    resize_vocabulary: bool = False,
) -> dict[Any, Any]:
    """Return a sharded state dict for Megatron's ``dist_checkpointing.save`` and ``load``.

    Every rank calls this. The ranks exchange names, shapes and checksums, and no values: the
    result views the input's memory, so a load into it fills the input's tensors.

    Args:
        state_dict: DTensors, ShardedTensors, tensors and objects, nested in any way. Plain
            tensors and objects under one name must be equal on all ranks, or the save raises.
        prefix: Put before each name in the checkpoint. The dict's own keys stay as they are.
        fold_layers: Store ``decoder.layers.N.*`` along a first axis if the layers are alike.
        resize_vocabulary: Let a load drop the checkpoint's surplus rows of an embedding or an
            output layer, and fill missing ones with zeros. Otherwise it raises.
    """
    mapping = _megatron_mapping()
    leaves: dict[Path, Any] = {}
    _walk(_require_mapping(state_dict, "state_dict"), (), leaves.__setitem__)
    pieces: dict[Path, list[Piece]] = {}
    holdings: dict[str, _Holding] = {}
    problem = None
    try:
        for path, value in leaves.items():
            name = _name(prefix, path)
            if isinstance(value, mapping.ShardedBase | mapping.LocalNonpersistentObject):
                continue
            if name in holdings:
                raise UnsupportedError(f"two entries would be stored as {name}. Rename one.")
            if _is_stored_as_tensor(name, value):
                pieces[path] = pieces_of(summed(value))
                boxes = [(piece.offset, tuple(piece.data.shape)) for piece in pieces[path]]
                is_laid_out = isinstance(value, DTensor) or torch_compat.is_sharded_tensor(value)
                digest = None if is_laid_out else _digest(name, value)
                holdings[name] = _Holding((tuple(value.shape), value.dtype), boxes, digest)
            else:
                holdings[name] = _Holding(None, [_OBJECT], _digest(name, value))
        _refuse_megatron_parallelism(holdings)
    except UnsupportedError as error:
        problem = str(error)
    layout = _Layout(holdings, problem, fold_layers)

    def convert(path: Path, value: Any) -> Any:
        name = _name(prefix, path)
        if isinstance(value, mapping.ShardedBase):
            return dataclasses.replace(value, key=prefix + value.key)
        if isinstance(value, mapping.LocalNonpersistentObject):
            return value
        if names.is_never_stored(name, value) or pieces.get(path) == []:
            return mapping.LocalNonpersistentObject(None)
        if path not in pieces:
            key, layer, layers = layout.stored[name]
            replica = layout.replica(name, _OBJECT)
            return mapping.ShardedObject(key, value, layers or (1,), layer or (0,), replica)
        resizable = resize_vocabulary and names.has_vocabulary_rows(name)
        shards = [layout.describe(mapping, name, piece, resizable) for piece in pieces[path]]
        return shards[0] if len(shards) == 1 else shards

    def convert_and_mark(path: Path, value: Any) -> Any:
        entry = convert(path, value)
        # Every entry, so that ranks which lack the unequal one raise too.
        if layout.unequal and entry is not value:
            for part in entry if isinstance(entry, list) else [entry]:
                copies.mark_unfit_to_save(part, layout.unequal)
        return entry

    return _walk(state_dict, (), convert_and_mark)


def from_megatron(loaded: Mapping[Any, Any], like: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return what Megatron loaded, with the structure, layouts and devices of `like`.

    Args:
        loaded: What ``dist_checkpointing.load`` returned for ``to_megatron(like)``.
        like: The state dict that `to_megatron` was given.
    """
    return _restore(loaded, _require_mapping(like, "like"), ())


class _Layout:
    """What all ranks hold, from which follow the copies, the grids and the number of layers."""

    def __init__(self, own: dict[str, _Holding], problem: str | None, fold_layers: bool) -> None:
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._kinds: dict[str, Any] = {}
        self._holders: dict[str, dict[Box, list[int]]] = {}
        self.unequal: str | None = None
        digests: dict[str, bytes | None] = {}
        for rank, (holdings, refusal) in enumerate(gather((own, problem))):
            if refusal:
                raise UnsupportedError(f"on rank {rank}, {refusal}")
            for name, (kind, boxes, digest) in holdings.items():
                if self._kinds.setdefault(name, kind) != kind:
                    raise UnsupportedError(
                        f"{name} is {self._kinds[name]} on one rank and {kind} on rank {rank}. "
                        "Make it a DTensor, or give each rank's value a key of its own."
                    )
                if digests.setdefault(name, digest) != digest:
                    self.unequal = self.unequal or name
                holders = self._holders.setdefault(name, {})
                for box in boxes:
                    holders.setdefault(box, []).append(rank)
        self.stored = names.stored_names(self._kinds, fold_layers)
        self._shapes: dict[str, set[tuple[int, ...]]] = {}
        for name, kind in self._kinds.items():
            if kind is not None:
                self._check_covered(name, kind[0])
                shapes = self._shapes.setdefault(self.stored[name].key, set())
                shapes.update(shape for _, shape in self._holders[name])

    def replica(self, name: str, box: Box) -> int:
        return self._holders[name][box].index(self._rank)

    def describe(self, mapping: Any, name: str, piece: Piece, resizable: bool) -> Any:
        key, layer, layers = self.stored[name]
        whole = (*layers, *self._kinds[name][0])
        # An axis of its own: Megatron's prepended axes do not go with uneven shards.
        data = piece.data[None] if layers else piece.data
        grid = None
        if len(self._shapes[key]) == 1:
            grid = tuple(size // part for size, part in zip(whole, data.shape, strict=True))
        elif not hasattr(mapping.ShardedTensor, "has_regular_grid"):
            raise UnsupportedError(
                f"{name} is sharded unevenly, which Megatron's checkpoints hold from 0.15 on. "
                "Upgrade it, or shard over a number of ranks that divides the tensor."
            )
        return mapping.ShardedTensor(
            key,
            data,
            data.dtype,
            tuple(data.shape),
            whole,
            (*layer, *piece.offset),
            grid,
            replica_id=self.replica(name, (piece.offset, tuple(piece.data.shape))),
            allow_shape_mismatch=resizable and bool(whole),
        )

    def _check_covered(self, name: str, whole: tuple[int, ...]) -> None:
        held = sum(math.prod(shape) for _, shape in self._holders[name])
        if held != math.prod(whole):
            raise UnsupportedError(
                f"the ranks' different shards of {name} hold {held} values, and the tensor has "
                f"{math.prod(whole)}. Pass it on every rank that has a part, in one layout."
            )


def _digest(name: str, value: Any) -> bytes | None:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    try:
        return copies.digest(value)
    except Exception as error:  # pickle raises many kinds, and the other ranks must hear of it.
        raise UnsupportedError(f"{name} cannot be stored ({error}). Leave it out.") from error


def _megatron_mapping() -> Any:
    if not importlib.util.find_spec("megatron") or not importlib.util.find_spec("megatron.core"):
        raise AdapterError("to_megatron needs Megatron. Run: pip install megatron-core")
    return importlib.import_module("megatron.core.dist_checkpointing.mapping")


def _refuse_megatron_parallelism(holdings: Mapping[str, _Holding]) -> None:
    """Megatron's own shards are plain tensors under equal names, and would pass for copies."""
    from megatron.core import parallel_state as state

    if not state.model_parallel_is_initialized() or not any(map(names.is_in_layer, holdings)):
        return
    if state.get_model_parallel_group().size() * state.get_expert_model_parallel_world_size() > 1:
        raise UnsupportedError(
            "Megatron's own tensor, pipeline or expert parallelism is on, and a plain state dict "
            "does not show how it splits the layers. Use the model's sharded_state_dict()."
        )


def _require_mapping(value: Any, argument: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise UnsupportedError(f"{argument} is a {type(value).__name__}. Pass a state dict.")
    return value


def _name(prefix: str, path: Path) -> str:
    return prefix + ".".join(map(str, path))


def _is_stored_as_tensor(name: str, value: Any) -> bool:
    if not isinstance(value, Tensor) or name.endswith("_extra_state"):
        return False
    return isinstance(value, DTensor) or torch_compat.is_sharded_tensor(value) or value.numel() > 0


def _children(value: Any, path: Path) -> Mapping[Any, Any] | None:
    """The entries of a container, or None for a value that is stored in one piece."""
    if path and str(path[-1]).endswith("_extra_state"):
        return None
    if isinstance(value, Mapping):
        return value if value or not path else None
    if isinstance(value, list | tuple) and _holds_tensors(value):
        # Megatron cannot put a list together again if its members are stored in different ways.
        return dict(enumerate(value))
    return None


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor) or hasattr(value, "replica_id")


def _walk(value: Any, path: Path, visit: Callable[[Path, Any], Any]) -> Any:
    if (children := _children(value, path)) is None:
        return visit(path, value)
    return {key: _walk(child, (*path, key), visit) for key, child in children.items()}


def _restore(loaded: Any, like: Any, path: Path) -> Any:
    if (children := _children(like, path)) is None:
        if hasattr(loaded, "replica_id"):
            raise _not_loaded(path, "has not been loaded")
        as_tensor = _is_stored_as_tensor(_name("", path), like)
        return _restore_tensor(loaded, like, path) if as_tensor else loaded
    restored = {}
    for key, child in children.items():
        if not isinstance(loaded, Mapping) or key not in loaded:
            raise _not_loaded((*path, key), "is missing")
        restored[key] = _restore(loaded[key], child, (*path, key))
    if isinstance(like, Mapping):
        return restored
    return getattr(like, "_make", type(like))(restored.values())


def _restore_tensor(loaded: Any, like: Tensor, path: Path) -> Tensor:
    parts = [] if loaded is None else loaded if isinstance(loaded, list) else [loaded]
    restored = _with_memory(like, Tensor.detach)
    pieces = pieces_of(restored)
    sizes = [part.numel() if isinstance(part, Tensor) else None for part in parts]
    if sizes != [piece.data.numel() for piece in pieces]:
        raise _not_loaded(path, "has other shards than the state dict that it should be like")
    # Megatron loads in place where it can, and then no second copy of the model is needed.
    if [part.data_ptr() for part in parts] != [piece.data.data_ptr() for piece in pieces]:
        restored = _with_memory(like, torch.empty_like)
        for piece, part in zip(pieces_of(restored), parts, strict=True):
            piece.data.copy_(part.reshape(piece.data.shape))
    return restored


def _with_memory(like: Tensor, memory: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor in the layout of `like`. Its partial sums were stored complete."""
    if isinstance(like, DTensor):
        return with_local(like, memory(torch_compat.local_shard(like)), without_partial(like))
    if torch_compat.is_sharded_tensor(like):
        return torch_compat.map_shards(memory, like)
    return memory(like)


def _not_loaded(path: Path, problem: str) -> AdapterError:
    return AdapterError(
        f"{_name('', path)} {problem}. Pass from_megatron what dist_checkpointing.load returned "
        "for to_megatron(state), and that same state."
    )
