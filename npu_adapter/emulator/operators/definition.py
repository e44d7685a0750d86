"""How to add an operator. norm.py is the model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from npu_adapter.emulator.native import runtime

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

#: By operator, what `define` was told of its arithmetic.
FLOPS: dict[Any, Callable[[Any], float] | None] = {}
_libraries: dict[str, torch.library.Library] = {}
_aten = torch.library.Library("aten", "IMPL")


@dataclass(frozen=True)
class Gradient:
    """An autograd formula, as in the vendor's derivatives.yaml.

    ``formula(saved, *gradients)`` gets one gradient per differentiable output, and returns
    gradients by argument name. ``saved`` holds every argument that is not a tensor, every
    result that is not one (``result0``, ``result1``, ...), and the tensors named in ``saves``.
    An output in ``optional`` may be None, and where it has no gradient the formula gets None.
    """

    formula: Callable[..., Mapping[str, Any]]
    saves: Sequence[str]
    outputs: Sequence[int] = (0,)
    optional: Sequence[int] = ()


def define(
    schema: str,
    kernel: Callable[..., Any],
    *,
    shapes: Callable[..., Any] | None = None,
    gradient: Gradient | None = None,
    flops: Callable[[Any], float] | None = None,
) -> None:
    """Add ``torch.ops.npu.<name>`` with the real schema, and expose it as ``torch_npu.<name>``.

    ``kernel`` is plain torch code that checks the card's limits with ``Page.require``. It gets
    every argument, defaults filled in and device tensors as CPU tensors on the same memory, so the
    call counts as one launch and only its results count as device memory. ``shapes`` serves meta
    and fake tensors, where the kernel itself cannot, and checks every limit that needs no values.
    Without ``gradient``, backward leaves ``.grad`` at None, as the real library does. ``flops``
    gives a plan the arithmetic of a call, whose arguments it gets as attributes; without it the
    operator costs the bytes that it reads and writes. A second definition replaces the first.
    """
    name = schema.partition("(")[0]
    if name in _libraries:
        _libraries[name]._destroy()
    library = _libraries[name] = torch.library.Library("npu", "FRAGMENT")
    library.define(schema)
    op = _find(torch.ops.npu, name)
    FLOPS[op] = flops
    library.impl(name, _on_device(op, kernel, count=True), "PrivateUse1")
    library.impl(name, _with_defaults(op, shapes or kernel), "Meta")
    if gradient is not None:
        library.impl(name, _with_gradient(op, gradient), "AutogradPrivateUse1")
    setattr(sys.modules["torch_npu"], op.overloadpacket.__name__, op.overloadpacket)


def override(
    name: str, kernel: Callable[..., Any], limits: Callable[..., None], *, count: bool = True
) -> None:
    """Give a stock operator a kernel of the same kind. With ``count=False`` it counts itself.

    ``limits`` gets the same arguments first, also in a plan, and reads no values.
    """
    op = _find(torch.ops.aten, name)
    check, launch = _with_defaults(op, limits), _on_device(op, kernel, count)

    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return launch(*args, **kwargs)

    _aten.impl(name, checked, "PrivateUse1")


def decompose(name: str, function: Callable[..., Any]) -> None:
    """Express a stock operator by others, on device tensors. Autograd sees those others."""
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _aten.impl(name, _with_defaults(_find(torch.ops.aten, name), function), key)


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def count_launch(name: str, count: int = 1) -> None:
    runtime.launches.add(name, count)


def reserve_random(elements: int | None = None) -> tuple[int, int]:
    """Return the default generator's seed and offset, and advance it as one kernel does.

    Give `elements` for a kernel that an A5 advances by their number.
    """
    generator = runtime.default_generator(runtime.current_device())
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + (12 if elements is None else runtime.random_offset(elements, 4)))
    return seed - (seed >> 63 << 64), offset  # Schemas carry the seed as a signed integer.


def host_generator(seed: int, offset: int) -> torch.Generator:
    """A CPU generator that is determined by a reserved seed and offset."""
    return torch.Generator("cpu").manual_seed(hash((seed, offset)))


def _find(namespace: Any, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def _bind(op: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }


def _call(function: Callable[..., Any], op: Any, values: dict[str, Any]) -> Any:
    arguments = op._schema.arguments
    positional = [values[a.name] for a in arguments if not a.kwarg_only]
    return function(*positional, **{a.name: values[a.name] for a in arguments if a.kwarg_only})


def _with_defaults(op: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(function, op, _bind(op, args, kwargs))


def _holds_tensor(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, torch.Tensor)


def _on_device(op: Any, kernel: Callable[..., Any], count: bool) -> Callable[..., Any]:
    name = op._schema.name

    def launch(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device = next(tensor.device for tensor in tensors if tensor.device.type == "npu")
        _check_devices(op, _bind(op, args, kwargs), device)
        originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def to_host(tensor: torch.Tensor) -> torch.Tensor:
            host = runtime.on_host(tensor)
            originals[id(host)] = (host, tensor)
            return host

        def to_device(result: torch.Tensor) -> torch.Tensor:
            if id(result) in originals and op._schema.is_mutable:
                return originals[id(result)][1]
            if getattr(result, "stays_on_host", False):
                return result
            moved = torch.empty(result.shape, dtype=result.dtype, device=device)
            runtime.on_host(moved).copy_(result)
            return moved

        if count:
            count_launch(name)
        if planner := runtime.planner():
            planned = planner.answer(op, list(_bind(op, args, kwargs).values()))
            if planned is not None:
                return planned[0] if len(planned) == 1 else planned or None
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
            torch.accelerator.device_index(device.index),
        ):
            on_host = tree_map_only(torch.Tensor, to_host, _bind(op, args, kwargs))
            results = tree_map_only(torch.Tensor, to_device, _call(kernel, op, on_host))
        # tests/contract listens, and replays the call on the real wheel.
        sys.audit("npu_adapter.emulator.launch", op, args, kwargs, results)
        return results

    return launch


def stays_on_host(result: torch.Tensor) -> torch.Tensor:
    """Mark a kernel's result as one that the real operator returns as a CPU tensor."""
    vars(result)["stays_on_host"] = True
    return result


HOST_ARGUMENTS: dict[str, Sequence[str]] = {}
"""By operator (``npu::name``), the tensor arguments that the real kernel reads on the host."""


def _check_devices(op: Any, values: dict[str, Any], device: torch.device) -> None:
    for name, value in values.items():
        if _holds_tensor(value) and name not in HOST_ARGUMENTS.get(op._schema.name, ()):
            for tensor in tree_leaves(value):
                require(
                    tensor.device == device,
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device} and {tensor.device}! ({name} of {op._schema.name})",
                )


def _with_gradient(op: Any, gradient: Gradient) -> Callable[..., Any]:
    def below_autograd(values: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return _call(op, op, values)

    def forward(ctx: Any, values: dict[str, Any], *_tensors: torch.Tensor) -> Any:
        returned = below_autograd(values)
        results = returned if isinstance(returned, tuple) else (returned,)
        known = {**values, **{f"result{i}": result for i, result in enumerate(results)}}
        ctx.inputs = {k: len(tree_leaves(v)) for k, v in values.items() if _holds_tensor(v)}
        ctx.plain = {k: v for k, v in known.items() if not _holds_tensor(v)}
        saved, ctx.layout = tree_flatten(
            {name: known[name] for name in gradient.saves if name not in ctx.plain}
        )
        ctx.save_for_backward(*saved)
        others = [result for i, result in enumerate(results) if i not in gradient.outputs]
        ctx.mark_non_differentiable(*(r for r in others if isinstance(r, torch.Tensor)))
        ctx.set_materialize_grads(False)
        ctx.like = {
            i: {"size": results[i].shape, "dtype": results[i].dtype, "device": results[i].device}
            for i in gradient.outputs
            if i not in gradient.optional
        }
        return returned

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        saved = tree_unflatten(ctx.saved_tensors, ctx.layout)
        incoming = [
            torch.zeros(**ctx.like[i]) if gradients[i] is None and i in ctx.like else gradients[i]
            for i in gradient.outputs
        ]
        found = gradient.formula(SimpleNamespace(**ctx.plain, **saved), *incoming)
        flat: list[Any] = []
        for name, count in ctx.inputs.items():
            flat += [None] * count if found.get(name) is None else tree_leaves(found[name])
        return (None, *flat)

    title = op.overloadpacket.__name__.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(title, (torch.autograd.Function,), methods)

    def record(*args: Any, **kwargs: Any) -> Any:
        values = _bind(op, args, kwargs)
        tensors = tree_leaves([value for value in values.values() if _holds_tensor(value)])
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return function.apply(values, *tensors)
        return below_autograd(values)

    return record
