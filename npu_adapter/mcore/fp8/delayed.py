"""Delayed scaling: a tensor's scale comes from the maxima that it had in earlier passes.

All layers' scales are columns of one table, so an update costs the same few launches for any model.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.ops.fp8 import recipes

#: TransformerEngine's columns for each matmul. Ours leave its outputs' columns alone, as it does.
ROLES = {"fwd": ("input", "weight", "output"), "bwd": ("grad_output", "grad_input")}
#: A layer's scales and history on the host, by TransformerEngine's names and in its order.
State = dict[str, Tensor]


class Rule(NamedTuple):
    is_hybrid: bool
    margin: int
    length: int
    algorithm: str
    is_tp_only: bool

    @classmethod
    def of(cls, config: Any) -> Rule:
        history = config.fp8_amax_history_len, config.fp8_amax_compute_algo
        return cls(config.fp8 == "hybrid", config.fp8_margin, *history, config.tp_only_amax_red)

    def largest(self, direction: str) -> float:
        is_wide = self.is_hybrid and direction == "bwd"
        return torch.finfo(torch.float8_e5m2 if is_wide else torch.float8_e4m3fn).max


class Scales(NamedTuple):
    """Never changed in place: operands and recomputation hold on to them."""

    scale: Tensor
    inverse: Tensor


class Table:
    """Row 0 of `history` gathers this pass's maxima. The last row has the previous pass's."""

    def __init__(self, rule: Rule, direction: str) -> None:
        self.rule, self.largest = rule, rule.largest(direction) / 2**rule.margin
        self.updates = 0
        self.history = torch.zeros(rule.length, 0, dtype=torch.float32, device="npu")
        self._set_scale(self.history[0].clone())

    def _set_scale(self, scale: Tensor) -> None:
        self.scales = Scales(scale, scale.reciprocal())

    def move(self, device: str) -> None:
        if self.history.device.type != device:
            with torch.inference_mode(False):
                self.history = self.history.to(device)
                self.scales = Scales(*(values.to(device) for values in self.scales))

    def add(self, count: int) -> slice:
        start = self.history.shape[1]
        self.history = torch.nn.functional.pad(self.history, (0, count))
        self._set_scale(torch.nn.functional.pad(self.scales.scale, (0, count), value=1.0))
        return slice(start, start + count)

    def write(self, columns: slice, scale: Tensor, history: Tensor) -> None:
        self.history[:, columns] = history.to(self.history.device)
        scales = self.scales.scale.clone()
        scales[columns] = scale.to(scales.device)
        self._set_scale(scales)

    def record(self, columns: slice, amax: Tensor) -> None:
        current = self.history[0, columns]
        torch.maximum(current, amax.float(), out=current)

    def update(self) -> None:
        """As TransformerEngine's fused kernel, which passes over a tensor that was not seen."""
        self.updates += 1
        latest = self.history[0].nan_to_num(0.0, torch.inf)
        if (group := self._group()) is not None and group.size() > 1:
            dist.all_reduce(latest, dist.ReduceOp.MAX, group)
        is_seen = latest != 0
        rolled = torch.cat([self.history[1:], latest[None]])
        amax = latest if self.rule.algorithm == "most_recent" else rolled.amax(0) * is_seen
        self.history = torch.where(is_seen, rolled, self.history)
        self.history[0].zero_()
        self._set_scale(recipes.scale_for(amax, self.largest, self.scales.scale))

    def _group(self) -> Any:
        from megatron.core import parallel_state

        if not parallel_state.model_parallel_is_initialized():
            return None
        return parallel_state.get_amax_reduction_group(True, self.rule.is_tp_only)


class Tables(NamedTuple):
    forward: Table
    backward: Table


_tables: dict[Rule, Tables] = {}


def tables_of(rule: Rule) -> Tables:
    """On the NPU, also after an offload."""
    if rule not in _tables:
        _tables[rule] = Tables(Table(rule, "fwd"), Table(rule, "bwd"))
    for table in _tables[rule]:
        table.move("npu")
    return _tables[rule]


def offload_tables() -> None:
    """Between passes. They can be saved and loaded on the host, and the next pass fetches them."""
    for tables in _tables.values():
        for table in tables:
            table.move("cpu")


class Columns:
    """One layer's part of the tables. It takes it at its first forward pass, in the same order on
    every rank. Until then it holds what a checkpoint had."""

    def __init__(self, rule: Rule, matmuls: int) -> None:
        self.rule, self.matmuls = rule, matmuls
        self._places: dict[str, tuple[Table, slice]] = {}
        self._loaded: State | None = None
        self._has_trained = False
        #: How often each table had been updated when saved scales were written to it.
        self._loaded_at: dict[Table, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a layer takes columns of its own."""
        return {**vars(self), "_places": {}, "_loaded": self.state()}

    def take(self) -> Tables:
        if not self._places:
            with torch.inference_mode(False):
                for (direction, roles), table in zip(
                    ROLES.items(), tables_of(self.rule), strict=True
                ):
                    self._places[direction] = table, table.add(len(roles) * self.matmuls)
                if self._loaded:
                    self.load(self._loaded)
        return tables_of(self.rule)

    def of(self, role: str) -> tuple[Table, slice]:
        """In the table, a role's columns for all matmuls lie side by side."""
        direction = "fwd" if role in ROLES["fwd"] else "bwd"
        table, own = self._places[direction]
        start = own.start + ROLES[direction].index(role) * self.matmuls
        return table, slice(start, start + self.matmuls)

    def record(self, role: str, amax: Tensor, trains: bool) -> None:
        """A pass without gradients starts no update, so its maxima stay on one rank, and a
        checkpoint would lack them. It leaves out the inputs of a layer that trains. A reference
        model has no other passes, and a weight is rounded only by the first pass that meets it.
        A loaded layer shows that it is a reference model's when others train before it."""
        self._has_trained |= trains
        table, own = self.of(role)
        is_reference = not self._has_trained and self._loaded_at.get(table) != table.updates
        if trains or role == "weight" or is_reference:
            table.record(own, amax)

    def state(self) -> State | None:
        if not self._places:
            return self._loaded
        return {
            f"{name}_{direction}": _regrouped(values[..., own].cpu(), len(ROLES[direction]))
            for direction, (table, own) in self._places.items()
            for name, values in (("scale", table.scales.scale), ("amax_history", table.history))
        }

    def load(self, state: State | None) -> None:
        """None starts anew. A history of another length is cut or filled up at its end."""
        self._loaded, self._has_trained = None if self._places else state, False
        self._loaded_at = {table: table.updates for table, _ in self._places.values() if state}
        for direction, (table, own) in self._places.items():
            scale = torch.ones(own.stop - own.start, dtype=torch.float32, device="cpu")
            history = scale.new_zeros(self.rule.length, len(scale))
            if state:
                scale = state[f"scale_{direction}"]
                saved = state[f"amax_history_{direction}"][: len(history)]
                history[: len(saved)] = saved
            table.write(own, _regrouped(scale, self.matmuls), _regrouped(history, self.matmuls))


def _regrouped(values: Tensor, runs: int) -> Tensor:
    """Read the last dimension as so many runs, and interleave them."""
    return values.unflatten(-1, (runs, -1)).mT.flatten(-2).contiguous()


def columns_of(layer: Any, rule: Rule) -> Columns:
    columns = vars(layer).get("_fp8_columns")
    if columns is None or columns.rule != rule:
        columns = vars(layer)["_fp8_columns"] = Columns(rule, getattr(layer, "num_gemms", 1))
    return columns
