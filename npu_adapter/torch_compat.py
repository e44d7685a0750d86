"""Every use of torch's private parts. tests/unit/test_private_parts.py has a test for each.

Activation imports this module, so what ``import torch`` does not load is imported on use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree

if TYPE_CHECKING:
    from torch._dynamo.exc import BackendCompilerFailed
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor


def version_counter(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view."""
    return tensor._base


def fused_adamw(weights: list[Tensor], *others: list[Tensor], count: Tensor, **rates: Any) -> None:
    """`others` are the gradients and the two moments. torch's optimizer wants a count for each."""
    tensors: list[Any] = [weights, *others, [], [count] * len(weights)]
    torch._fused_adamw_(*tensors, amsgrad=False, maximize=False, **rates)


@contextmanager
def without_modes() -> Iterator[None]:
    """Operators pass by every dispatch mode and function mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `kind` in nested dicts, lists and tuples."""
    return _pytree.tree_map_only(kind, function, tree)


class AfterConversion:
    """Calls `after_conversion` once ``to``, ``to_empty`` or the like has changed a module's own
    parameters, which may be new objects. Put it before the module among the base classes."""

    def after_conversion(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        module = super()._apply(*args, **kwargs)  # type: ignore[misc]
        self.after_conversion()
        return module


def forward_hooks(modules: Iterable[nn.Module]) -> Iterator[Callable[..., Any]]:
    """The hooks that see these modules' arguments or results, global ones included."""
    yield from nn.modules.module._global_forward_pre_hooks.values()
    yield from nn.modules.module._global_forward_hooks.values()
    for module in modules:
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def backward_hooks(modules: Iterable[nn.Module]) -> Iterator[Callable[..., Any]]:
    """Those that see the gradients of their arguments or results."""
    yield from nn.modules.module._global_backward_pre_hooks.values()
    yield from nn.modules.module._global_backward_hooks.values()
    for module in modules:
        yield from module._backward_pre_hooks.values()
        yield from module._backward_hooks.values()


def parameters_replaced(module: nn.Module, by: dict[str, Tensor]) -> AbstractContextManager[Any]:
    """Within it, other tensors stand under these names of ``named_parameters``."""
    from torch.nn.utils.stateless import _reparametrize_module

    return _reparametrize_module(module, by)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, in order. Changing the dictionary changes the module."""
    return module._parameters


def factories() -> list[Callable[..., Any]]:
    """The functions to which ``with torch.device(...)`` applies."""
    from torch.utils._device import _device_constructors

    return list(_device_constructors())


def register_factory(wrapper: Callable[..., Any], name: str) -> None:
    """Call this before `wrapper` takes the place of the factory ``torch.<name>``."""
    from torch.jit._builtins import _register_builtin
    from torch.utils._device import _device_constructors

    # `with torch.device(...)` caches the factories by identity, and must get the originals.
    _device_constructors()
    _register_builtin(wrapper, f"aten::{name}")


def finished_work(result: list[Tensor]) -> dist.Work:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The group's backend, without the wrapper of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def timeout_of(group: dist.ProcessGroup, device: str) -> timedelta | None:
    options = getattr(group._get_backend(torch.device(device)), "options", None)
    return getattr(options, "_timeout", None)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def group_around(
    backend: Any, device: str, store: dist.Store, rank: int, size: int
) -> dist.ProcessGroup:
    """A process group that the job's registry of groups does not know."""
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


@contextmanager
def new_groups_named(name: str) -> Iterator[None]:
    original = dist.distributed_c10d._process_group_name
    vars(dist.distributed_c10d)["_process_group_name"] = lambda *_, **__: name
    try:
        yield
    finally:
        dist.distributed_c10d._process_group_name = original


def collective_device(group: dist.ProcessGroup) -> str:
    """A type of device whose tensors the group takes."""
    return dist.distributed_c10d._get_object_coll_device(group)


def flatten_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._flatten()


def concatenate_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return type(outer)._concatenate([outer, inner])


def local_shard(tensor: DTensor) -> Tensor:
    """Unlike ``to_local()``, the very tensor, and outside autograd."""
    return tensor._local_tensor


def dtensor_around(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Any],
    shape: Sequence[int],
    stride: tuple[int, ...],
) -> DTensor:
    """Unlike ``DTensor.from_local``, this leaves an offloaded shard on the host."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def is_sharded_tensor(value: Any) -> TypeGuard[ShardedTensor]:
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    return isinstance(value, ShardedTensor)


def group_of_shards(tensor: ShardedTensor) -> Any:
    return tensor._process_group or dist.group.WORLD


def map_shards(function: Callable[[Tensor], Tensor], like: ShardedTensor) -> ShardedTensor:
    from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor

    shards = [Shard(function(shard.tensor), shard.metadata) for shard in like.local_shards()]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, like.metadata(), like._process_group
    )


def compiler_failure() -> type[BackendCompilerFailed]:
    """What a compiled function raises if its backend fails."""
    from torch._dynamo.exc import BackendCompilerFailed

    return BackendCompilerFailed


def compiled_autograd(compiler: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    from torch._dynamo.compiled_autograd import _enable

    return _enable(compiler, dynamic=False)


def finish_backward(module: FSDPModule) -> None:
    """Run the callback with which FSDP2 ends a backward pass, if it is still due."""
    state = module._get_fsdp_state()
    if state._state_ctx.post_backward_final_callback_queued:
        state._root_post_backward_final_callback()
