"""The scale of gradients under Megatron-FSDP, and how often they are reduced."""

import contextlib
import functools
from typing import Any

import torch

from npu_adapter.patching import Original, swapped


def scale_on_arrival(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron-FSDP scales gradients as it reduces them, and gets that wrong in two cases.

    A group of one rank adds up its micro-batches in the buffer that is scaled, so the scale is
    repeated or missed. And up to 0.20 an average in the collective drops the experts' scale.
    """
    original(self, *args, **kwargs)
    _scale_by_hooks(self, every_group=self.ddp_config.average_in_collective)


def scale_all_on_arrival(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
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

    def __iadd__(self, reduced: torch.Tensor) -> Any:
        self._shard.copy_(reduced)
        return self


def reduce_in_place(
    original: Original, self: Any, bucket_group: list[int], *args: Any, **kwargs: Any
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


def _synchronize(original: Original, fsdp: Any, is_reduced: bool) -> None:
    """Gradients that are not sharded are reduced once: by the hooks, or else now.

    Megatron goes by ``overlap_grad_reduce`` alone, though its hooks also go by ``no_sync``.
    """
    config = fsdp.ddp_config
    strategies = [v for k, v in vars(config).items() if k.endswith("parallel_sharding_strategy")]
    if any("grads" in strategy for strategy in strategies if strategy):
        return original(fsdp)
    with swapped(config, overlap_grad_reduce=is_reduced):
        return original(fsdp)


def reduce_once(original: Original, self: Any) -> None:
    _synchronize(original, self, _hooks_saw_the_last_micro_batch(self))


def reduce_at_least_once(original: Original, self: Any) -> None:
    overlaps = self.ddp_config.overlap_grad_reduce
    _synchronize(original, self, overlaps and _hooks_saw_the_last_micro_batch(self))
