"""The scale of the loss of multi-token prediction (MTP)."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.patching import Original, bind, swapped


def _mean_over(group: dist.ProcessGroup | None, count: Tensor) -> Tensor:
    count = count.to(torch.float32, copy=True)
    if group is None or group.size() == 1:
        return count
    dist.all_reduce(count, group=group)
    return count / group.size()


@contextlib.contextmanager
def _counting_whole_sequences(
    module: Any, config: Any, group: dist.ProcessGroup | None, weight: Tensor | float = 1.0
) -> Iterator[None]:
    """Megatron divides MTP's loss by the count that `roll_tensor` returned last, which is of this
    rank's tokens and may be zero. It gets the mean over the ranks that share the sequences."""
    roll, factor = module.roll_tensor, config.mtp_loss_scaling_factor * weight

    def roll_and_count(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        rolled, count = roll(*args, **kwargs)
        if count is None:
            return rolled, None
        mean = _mean_over(group, count)
        divisor = mean.clamp(min=1)
        if not config.calculate_per_token_loss:  # Otherwise only the log reads the count.
            # Megatron divides by no less than one, so the factor makes up for a smaller mean.
            config.mtp_loss_scaling_factor = factor * divisor / torch.where(mean > 0, mean, divisor)
        return rolled, divisor

    with (
        swapped(module, roll_tensor=roll_and_count),
        swapped(config, mtp_loss_scaling_factor=factor),
    ):
        yield


def postprocess(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """``GPTModel._postprocess``, which holds MTP's loss from 0.14 to 0.16."""
    config = self.config
    if not config.mtp_num_layers or not self.post_process:
        return original(self, *args, **kwargs)
    call = bind(original, (self, *args), kwargs)
    if call.arguments["labels"] is None and call.arguments["mtp_in_postprocess"]:
        # Only the main head's logits are asked for.
        call.arguments["mtp_in_postprocess"] = False
        with swapped(self, mtp_process=False), swapped(config, mtp_num_layers=None):
            return original(*call.args, **call.kwargs)
    with _counting_whole_sequences(sys.modules[original.__module__], config, self.cp_group):
        return original(self, *args, **kwargs)


def process_mtp_loss(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    config, group = given["config"], given["cp_group"]
    targets = given.get("input_ids") if given["labels"] is None else given["labels"]
    if group is None or group.size() == 1 or targets is None:
        return original(*args, **kwargs)
    module = sys.modules[original.__module__]

    def rolled(mask: Tensor) -> Tensor:
        packing = given["packed_seq_params"]
        return module.roll_tensor(mask, cp_group=group, packed_seq_params=packing)[0]

    mask = torch.ones_like(targets) if given["loss_mask"] is None else given["loss_mask"]
    if given["labels"] is None:
        mask = rolled(mask)
    # With this option, the gradients will be divided by the main loss's tokens.
    weight = _mean_over(group, mask.sum()) if config.calculate_per_token_loss else 1.0
    if (is_valid := given.get("mtp_input_mask")) is not None:
        shares = _shares(mask, is_valid.bool().to(mask.dtype), rolled, group)
        losses = given["compute_language_model_loss"]
        given["compute_language_model_loss"] = lambda *a, **k: losses(*a, **k) * next(shares)
    with (
        swapped(config, calculate_per_token_loss=False),
        _counting_whole_sequences(module, config, group, weight),
    ):
        return original(*call.args, **call.kwargs)


def _shares(
    mask: Tensor, is_valid: Tensor, rolled: Callable[[Tensor], Tensor], group: dist.ProcessGroup
) -> Iterator[Tensor]:
    """With an input mask, 0.20 counts each layer's tokens itself. This turns its division by the
    rank's own count into one by the mean."""
    all_valid = torch.ones_like(is_valid)
    while True:
        mask, is_valid = rolled(mask), rolled(is_valid)
        all_valid = all_valid * is_valid
        own = (mask * all_valid).sum()
        mean = _mean_over(group, own)
        yield own.clamp(min=1) / torch.where(mean > 0, mean, 1)
