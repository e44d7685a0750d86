"""The hooks that watch a model's places. Unless they replay, they add nothing to its graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from npu_adapter.comparing import places, replay, sketches
from npu_adapter.comparing.files import Field
from npu_adapter.comparing.micro_batches import MicroBatch, on_host
from npu_adapter.comparing.places import Place

_ELEMENTS = 2**26  # That are widened at a time.


class Tape:
    """What this rank has seen of one step."""

    def __init__(self, against: replay.Replay | None, keeps_inputs: bool) -> None:
        self.against, self.keeps_inputs = against, keeps_inputs
        #: The micro-batch whose forward or backward pass is running.
        self.batch: MicroBatch | None = None
        self.is_forward = False
        #: An activation's gradient times this is its share of the step's gradient.
        self.unit = 1.0
        self.blocks: set[str] = set()
        self.dtypes: set[str] = set()
        #: The features of each field, over all ranks.
        self.widths: dict[str, int] = {}
        self._fields: dict[str, dict[int, Field]] = {}
        self._calls: dict[tuple[str, int], int] = {}

    def add(self, name: str, batch: MicroBatch, at: np.ndarray, values: np.ndarray) -> None:
        self._fields.setdefault(name, {})[batch.number] = Field(at, values)

    def fields(self) -> dict[str, Field]:
        joined = {}
        while self._fields:  # One at a time, since the layers' inputs are large.
            name, parts = self._fields.popitem()
            joined[name] = Field.joined(parts.values())
        return joined

    def call(self, name: str, batch: MicroBatch) -> Any:
        """Return a test of whether this is still the module's last call in the forward pass."""
        key = name, batch.number
        mine = self._calls[key] = self._calls.get(key, 0) + self.is_forward
        return lambda: self._calls[key] == mine


class Taps:
    """On one chunk of a model. `recorder.tape` is the current `Tape`, or None."""

    def __init__(self, model: Any, recorder: Any) -> None:
        self._model, self._recorder = model, recorder
        for block, module in _blocks(model):
            inner = dict(module.named_modules())
            for place in places.places_in(block):
                target = inner.get(place.module if place.reader is None else place.reader)
                if target is None or type(target).__name__.startswith("Identity"):
                    continue
                if place.reader is not None:
                    hook = functools.partial(self._before, block, place)
                    target.register_forward_pre_hook(hook, with_kwargs=True)
                else:
                    after = self._route if place is places.ROUTER else self._after
                    target.register_forward_hook(functools.partial(after, block, place))

    def _tape(self) -> Tape | None:
        tape = self._recorder.tape
        return tape if tape and tape.batch else None

    def _before(self, block: str, place: Place, module: Any, args: Any, kwargs: Any) -> Any:
        name = "hidden_states" if place is places.INPUT else place.label
        tensor = args[place.argument] if len(args) > place.argument else kwargs.get(name)
        if not (tape := self._tape()) or (numbers := self._locate(tape, place, tensor)) is None:
            return None
        self._watch_value(tape, block, place, tensor, numbers)
        if place is places.INPUT and not block.startswith("mtp"):
            tensor = self._at_boundary(tape, block, tensor, numbers)
        self._watch_gradient(tape, block, place, tensor, numbers)
        if len(args) > place.argument:
            return (*args[: place.argument], tensor, *args[place.argument + 1 :]), kwargs
        return args, {**kwargs, name: tensor}

    def _after(self, block: str, place: Place, module: Any, args: Any, output: Any) -> None:
        results: Any = (*output, None) if isinstance(output, tuple) else (output, None)
        tensor, bias = results[:2]
        if (tape := self._tape()) and (numbers := self._locate(tape, place, tensor)) is not None:
            # One layer adds its bias, and another leaves that to its caller.
            has_bias = isinstance(bias, Tensor) and bias.shape == tensor.shape[-1:]
            self._watch_value(tape, block, place, tensor, numbers, bias if has_bias else None)
            self._watch_gradient(tape, block, place, tensor, numbers)

    def _locate(self, tape: Any, place: Place, tensor: Any) -> np.ndarray | None:
        """The tokens of a tensor ``[tokens, rows, ...]``, or ``[tokens, ...]`` in a pack."""
        batch = tape.batch
        if not isinstance(tensor, Tensor) or tensor.dim() < 3 or not batch.watched.any():
            return None
        if batch.rows > 1 and tensor.shape[1] != batch.rows:
            return None
        return batch.held(len(tensor))

    def _sketch(
        self, tape: Tape, name: str, batch: MicroBatch, place: Place, *given: Any, unit: float = 1
    ) -> None:
        tensor, numbers, bias = given
        rows, own = tensor.detach().cpu().reshape(len(numbers), -1), batch.watched[numbers]
        width = rows.shape[1]
        is_gathered = name.startswith("output_layer") and width == self._model.vocab_size
        shard = batch.layout.tp if place.split and not is_gathered else (0, 1)
        if not own.any() or (is_gathered and batch.layout.tp.rank):
            return
        config = self._model.config
        is_gated = place.module == "mlp.linear_fc1" and config.gated_linear_unit
        factor: Any = unit
        if place is places.QUERIES_AND_KEYS:  # Each group of heads ends with its values.
            group = width * shard[1] // config.num_query_groups
            is_kept = (np.arange(width) + width * shard[0]) % group < group - config.kv_channels
            factor = is_kept * np.float32(unit)
        shift = 0 if bias is None else on_host(bias)
        parts = [
            sketches.of_tokens((on_host(rows[some]) + shift) * factor, *shard, 1 + is_gated)
            for some in torch.from_numpy(np.flatnonzero(own)).split(max(1, _ELEMENTS // width))
        ]
        tape.add(name, batch, batch.start + numbers[own], np.concatenate(parts))
        tape.widths[name] = width * shard[1]

    def _watch_value(
        self, tape: Any, block: str, place: Place, tensor: Tensor, numbers: Any, bias: Any = None
    ) -> None:
        if tape.is_forward and place is not places.QUERIES_AND_KEYS:  # And not recomputing.
            tape.blocks.add(block)
            tape.dtypes.add(str(tensor.dtype).removeprefix("torch."))
            name = f"{place.field(block)} forward"
            self._sketch(tape, name, tape.batch, place, tensor, numbers, bias)

    def _watch_gradient(
        self, tape: Any, block: str, place: Place, tensor: Tensor, numbers: np.ndarray
    ) -> None:
        name, batch = f"{place.field(block)} backward", tape.batch
        is_last_call = tape.call(name, batch)  # Multi-token prediction shares the output layer.

        def watch(gradient: Tensor | None) -> None:
            if gradient is not None and is_last_call():
                self._sketch(tape, name, batch, place, gradient, numbers, None, unit=tape.unit)

        # There the patch mla_gradients has moved the gradient of all heads' keys to the first.
        is_moved = self._model.config.multi_latent_attention and batch.layout.tp.size > 1
        if place.backward and tensor.requires_grad and not (is_moved and place.label == "key"):
            tensor.register_hook(watch)

    def _at_boundary(self, tape: Any, block: str, tensor: Tensor, numbers: np.ndarray) -> Tensor:
        batch, against = tape.batch, tape.against
        if against and batch.replayed[numbers].any():
            sources = np.where(batch.replayed[numbers], batch.source[numbers], -1)
            value = functools.partial(against.put, f"{block} input", sources)
            factor = against.unit / tape.unit
            gradient = functools.partial(against.put, f"{block} gradient", sources, factor=factor)
            return replay.Replaced.apply(tensor, value, gradient)
        own = batch.watched[numbers]

        def keep(kind: str, whole: Tensor | None) -> None:
            if whole is not None:
                rows = whole.detach().cpu().reshape(len(numbers), -1)[torch.from_numpy(own)]
                tape.add(f"{block} {kind}", batch, batch.start + numbers[own], replay.stored(rows))

        is_copy = batch.layout.tp.rank and len(tensor) == len(batch.columns)
        if tape.keeps_inputs and own.any() and not is_copy:
            if tape.is_forward:
                keep("input", tensor)
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(keep, "gradient"))
        return tensor

    def _route(self, block: str, place: Place, router: Any, args: Any, output: Any) -> Any:
        """Routes are kept for all tokens, because one that flips changes an expert's gradient."""
        tape: Any = self._tape()
        if not tape or not args or output[1].dtype != torch.bool:
            return None
        batch, (probs, chosen) = tape.batch, output[:2]
        numbers = batch.held(len(chosen) // batch.rows)
        if numbers is None or len(numbers) != len(chosen):
            return None
        own, name = on_host(chosen), f"{block} routes"
        if tape.is_forward:
            tape.add(name, batch, batch.start + numbers, np.packbits(own, axis=1))
            self._watch_value(tape, block, place, probs, numbers)
        if not tape.against or not replay.can_reroute(router.config):
            return None
        found, packed = tape.against.find(name, batch.source[numbers])
        routes = own.copy()
        if found.any() and packed.shape[1] == (own.shape[1] + 7) // 8:
            routes[found] = np.unpackbits(packed, axis=1, count=own.shape[1])
        if (routes == own).all():
            return None
        return *replay.rerouted(router, args[0], (probs, chosen), routes), *output[2:]


def _blocks(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """Named as in a model without a pipeline."""
    if getattr(model.config, "tp_2d", False):  # It cuts both tokens and features, in its own way.
        return
    stack = "decoder" if hasattr(model, "decoder") else "encoder"
    layers = getattr(model, stack, None)
    for layer in getattr(layers, "layers", ()):
        yield f"{stack}.layers.{layer.layer_number - 1}", layer
    for name in ("final_layernorm", "final_norm"):
        if (norm := getattr(layers, name, None)) is not None:
            yield f"{stack}.final_layernorm", norm
    if not getattr(model.config, "mtp_use_repeated_layer", False):
        for layer in getattr(getattr(model, "mtp", None), "layers", ()):
            for name in ("transformer_layer", "mtp_model_layer"):
                if hasattr(layer, name):
                    yield f"mtp.layers.{layer.layer_number - 1}.{name}", getattr(layer, name)
    if model.post_process and isinstance(getattr(model, "output_layer", None), nn.Module):
        yield "output_layer", model.output_layer
