"""Wrapping and checkpoints under Megatron's own ``--use-torch-fsdp2``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.distributed.tensor import DTensor

from npu_adapter import torch_compat
from npu_adapter.mcore.optimizer import torch_state
from npu_adapter.patching import Original, bind, swapped


def shard_by_layer(original: Original, *args: Any, **kwargs: Any) -> None:
    """Our TE layers are ColumnParallelLinears too, and Megatron makes a unit of each.

    They would be sharded a second time, after the transformer layer that holds them. So a linear
    is a unit only outside all other units, and if it has weights: a tied output layer has none.
    """
    from megatron.core.tensor_parallel import ColumnParallelLinear

    call = bind(original, args, kwargs)
    units = [u for u in call.arguments["sub_modules_to_wrap"] if u is not ColumnParallelLinear]
    is_local_spec = getattr(call.arguments["config"], "transformer_impl", None) == "local"
    if ColumnParallelLinear in call.arguments["sub_modules_to_wrap"] and not is_local_spec:
        model = call.arguments["module"]
        lone = [m for m in _outside(model, tuple(units)) if isinstance(m, ColumnParallelLinear)]
        units.append(_class_of([m for m in lone if m is not model and m.weight is not None]))
    call.arguments["sub_modules_to_wrap"] = units
    original(*call.args, **call.kwargs)
    # 0.12 does not keep it, yet its optimizer reads it.
    vars(call.arguments["self"]).setdefault("ddp_config", call.arguments["ddp_config"])


def _outside(module: Any, units: tuple[type, ...]) -> Iterator[Any]:
    # A module may name further units for what it holds.
    units = (*units, *getattr(module, "_fsdp_modules", ()))
    if not isinstance(module, units):
        yield module
        for child in module.children():
            yield from _outside(child, units)


def _class_of(modules: list[Any]) -> type:
    """Megatron picks its units with isinstance. This class has just these instances."""

    class Chosen(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return any(instance is module for module in modules)

    return Chosen("LoneLinear", (), {})


def finish_grad_sync(original: Original, self: Any, force_all_reduce: bool = False) -> Any:
    return original(self)


def scale_gradients(original: Original, self: Any, scaling_factor: Any) -> None:
    """For a loss by tokens. Upstream does nothing, and counts on a sum where FSDP2 took a mean."""
    factor = scaling_factor * self.device_mesh.size()
    for gradient in _local_shards(p.grad for p in self.parameters() if p.grad is not None):
        gradient.mul_(factor)


def chained_state_dict(original: Original, self: Any, is_loading: bool = False) -> Any:
    return original(self)


def number_parameters(original: Original, optim_params_iter: Iterable[Any]) -> dict[int, int]:
    """Megatron knows a shard by identity, and in torch 2.13 ``to_local`` returns a new view."""
    return original(_local_shards(optim_params_iter))


def weights_and_masters(original: Original, self: Any) -> tuple[list[Any], ...]:
    """They are copied by a foreach operator, which DTensor lacks."""
    return tuple(map(_local_shards, original(self)))


def _local_shards(tensors: Iterable[Any]) -> list[Any]:
    return [torch_compat.local_shard(t) if isinstance(t, DTensor) else t for t in tensors]


def load_checkpoint(
    original: Original, ddp_model: Any, optimizer: Any, *args: Any, **kw: Any
) -> Any:
    """Megatron fills the moments in place, and skips the call that would bring the step count."""
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    adams = {index: part.optimizer for index, part in enumerate(parts) if _is_sharded_adam(part)}
    for adam in adams.values():
        torch_state.allocate(adam)
    if not adams or not kw.get("skip_load_to_model_and_opt"):
        return original(ddp_model, optimizer, *args, **kw)

    def load_steps(state: Any) -> None:
        for index, adam in adams.items():
            saved = state[index] if len(parts) > 1 else state
            torch_state.set_step(adam, torch_state.saved_step(saved.get("optimizer", saved)))

    # The model's load_state_dict, which is then called as well, does nothing under FSDP2.
    with swapped(optimizer, load_state_dict=load_steps):
        return original(ddp_model, optimizer, *args, **{**kw, "skip_load_to_model_and_opt": False})


def _is_sharded_adam(part: Any) -> bool:
    inner = getattr(part, "optimizer", None)
    if inner is None or not torch_state.is_adam(inner):
        return False
    return any(isinstance(p, DTensor) for group in inner.param_groups for p in group["params"])


def gated_mlp_state(original: Original, self: Any, prefix: str = "", *args: Any, **kw: Any) -> Any:
    """Megatron takes each shard for half gate and half up. FSDP2 cut the two end to end."""
    state = original(self, prefix, *args, **kw)
    for name in ("weight", "bias") if self.config.gated_linear_unit else ():
        parameter, key = getattr(self.linear_fc1, name, None), f"{prefix}linear_fc1.{name}"
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            build = functools.partial(
                _true_places, state[key].build_fn, mesh.get_local_rank(), mesh.size()
            )
            state[key] = dataclasses.replace(state[key], build_fn=build)
    return state


def _true_places(build: Original, rank: int, ranks: int, *args: Any) -> list[Any]:
    gate_and_up = build(*args)
    placed = []
    for index, half in enumerate(gate_and_up):
        # Of all ranks' halves in order, the first `ranks` are the gate.
        matrix, place = divmod(2 * rank + index, ranks)
        offset = list(gate_and_up[matrix].global_offset)
        offset[half.prepend_axis_num] += (place - rank) * half.local_shape[0]
        placed.append(
            dataclasses.replace(gate_and_up[matrix], data=half.data, global_offset=tuple(offset))
        )
    return placed
