"""Gradients and optimizer state under Megatron-FSDP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from npu_adapter.log import is_rank_zero, warn_once
from npu_adapter.mcore.optimizer import torch_state
from npu_adapter.patching.in_call import bind, swapped

Method = Callable[..., Any]


def without_fusion(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Autograd delivers the weight gradients, and Megatron-FSDP adds them up itself."""
    given = bind(original, args, kwargs).arguments
    layers = list(given["module"].modules())
    owners: list[Any] = [
        given["config"],
        *layers,
        *(getattr(layer, "config", None) for layer in layers),
    ]
    for owner in owners:
        if getattr(owner, "gradient_accumulation_fusion", False):
            owner.gradient_accumulation_fusion = False
            if is_rank_zero():
                warn_once(
                    "--gradient-accumulation-fusion is disabled under Megatron-FSDP, where it "
                    "needs TransformerEngine. Only speed changes."
                )
    return original(*args, **kwargs)


def scale_on_arrival(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron-FSDP scales gradients as it reduces them, and gets that wrong in two cases.

    A group of one rank adds up its micro-batches in the buffer that is scaled, so the scale is
    repeated or missed. And up to 0.20 an average in the collective drops the experts' scale.
    """
    original(self, *args, **kwargs)
    _scale_by_hooks(self, every_group=self.ddp_config.average_in_collective)


def scale_all_on_arrival(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """Up to 0.15 a scale outside the collective, as in bf16, hits the earlier micro-batches."""
    original(self, *args, **kwargs)
    _scale_by_hooks(self, every_group=True)


def _scale_by_hooks(owner: Any, every_group: bool) -> None:
    for group in owner.parameter_groups:
        helpers = (getattr(group, name, None) for name in ("hfsdp_helper_gbuf", "hsdp_gbuf"))
        buffers = [b for b in (*helpers, group.main_grad_buffer) if b is not None]
        scale = buffers[0].gradient_scaling_factor if buffers else None
        if scale in (None, 1):
            continue
        if every_group or buffers[0].data_parallel_group.size() == 1:
            for buffer in buffers:
                buffer.gradient_scaling_factor = 1.0
            for param in group.params:
                if param.requires_grad:
                    param.register_hook(functools.partial(torch.mul, other=scale))


class _Overwritten:
    def __init__(self, shard: torch.Tensor) -> None:
        self._shard = shard

    def __iadd__(self, reduced: torch.Tensor) -> _Overwritten:
        self._shard.copy_(reduced)
        return self


def reduce_in_place(
    original: Method, self: Any, bucket_group: list[int], *args: Any, **kwargs: Any
) -> Any:
    """0.16 adds the reduced gradient to the rank's shard, even where that was its source."""
    with contextlib.ExitStack() as stack:
        for buffer in map(self.get_fsdp_buffer, bucket_group):
            if not buffer.is_data_distributed:
                shard = functools.partial(_Overwritten, buffer.get_shard_from_local_buffer())
                stack.enter_context(swapped(buffer, get_shard_from_local_buffer=shard))
        return original(self, bucket_group, *args, **kwargs)


def _hooks_saw_the_last_micro_batch(fsdp: Any) -> bool:
    return getattr(fsdp, "is_last_microbatch", False) or fsdp.model_auto_sync


def _synchronize(original: Method, fsdp: Any, is_reduced: bool) -> None:
    """Gradients that are not sharded are reduced once: by the hooks, or else now.

    Megatron goes by ``overlap_grad_reduce`` alone, though its hooks also go by ``no_sync``.
    """
    config = fsdp.ddp_config
    strategies = [v for k, v in vars(config).items() if k.endswith("parallel_sharding_strategy")]
    if any("grads" in strategy for strategy in strategies if strategy):
        return original(fsdp)
    with swapped(config, overlap_grad_reduce=is_reduced):
        return original(fsdp)


def reduce_once(original: Method, self: Any) -> None:
    _synchronize(original, self, _hooks_saw_the_last_micro_batch(self))


def reduce_at_least_once(original: Method, self: Any) -> None:
    overlaps = self.ddp_config.overlap_grad_reduce
    _synchronize(original, self, overlaps and _hooks_saw_the_last_micro_batch(self))


def skip_frozen(original: Method, self: Any, root_module: Any) -> None:
    """A frozen parameter refuses the hook that Megatron puts on each."""
    with contextlib.ExitStack() as stack:
        for param in root_module.parameters():
            if not param.requires_grad:
                stack.enter_context(
                    swapped(param, register_post_accumulate_grad_hook=lambda _: None)
                )
        original(self, root_module)


def reduce_trained_groups(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    trained = [group for group in self.parameter_groups if group.main_grad_buffer is not None]
    with swapped(self, parameter_groups=trained):
        original(self, *args, **kwargs)


def preprocess(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Megatron looks SwiGLU's weights up through a Float16Module, which an fp32 model lacks."""
    model = bind(original, args, kwargs).arguments["model"]
    parameters, look_up = dict(model.named_parameters()), model.get_parameter

    def get_parameter(name: str) -> Any:
        shorter = name.removeprefix("module.")
        return look_up(shorter if name not in parameters and shorter in parameters else name)

    with swapped(model, get_parameter=get_parameter):
        return original(*args, **kwargs)


def _is_adam(optimizer: Any) -> bool:
    return optimizer.optimizer is not None and torch_state.is_adam(optimizer.optimizer)


def allocate_state(original: Method, self: Any) -> None:
    """Megatron steps with zero gradients for this, which decays the weights and the moments."""
    if _is_adam(self):
        torch_state.allocate(self.optimizer)
    else:
        original(self)


def sharded_state(original: Method, self: Any, is_loading: bool = False) -> Any:
    """A rank never steps a parameter of which it holds nothing, so it has no state for it."""
    if _is_adam(self):
        torch_state.allocate(self.optimizer)
        _share_the_step(self.optimizer)
    return original(self, is_loading)


def _share_the_step(adam: Any) -> None:
    """Any rank's copy of a count may be the one that is saved."""
    params = [param for group in adam.param_groups for param in group["params"]]
    if not params:
        return
    step = max(int(state["step"]) for state in adam.state.values())
    if isinstance(first := params[0], DTensor):
        largest = torch.tensor([step], dtype=torch.int32, device=first.device)
        for group in first.device_mesh.get_all_groups():
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        step = int(largest)
    torch_state.set_step(adam, step)
