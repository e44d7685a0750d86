"""The scale of the loss of multi-token prediction (MTP)."""

import contextlib
import sys
from collections.abc import Iterator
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
    given = bind(original, args, kwargs).arguments
    config, group = given["config"], given["cp_group"]
    targets = given.get("input_ids") if given["labels"] is None else given["labels"]
    # On 0.20 these two take their count from elsewhere.
    counts_itself = given.get("mtp_input_mask") is not None or (
        getattr(config, "attention_cp_layout", None) == "contiguous"
    )
    if group is None or group.size() == 1 or targets is None or counts_itself:
        return original(*args, **kwargs)
    module = sys.modules[original.__module__]
    weight: Tensor | float = 1.0
    if config.calculate_per_token_loss:
        # The gradients will be divided by the main loss's tokens.
        mask = torch.ones_like(targets) if given["loss_mask"] is None else given["loss_mask"]
        if given["labels"] is None:
            packing = given["packed_seq_params"]
            mask, _ = module.roll_tensor(mask, cp_group=group, packed_seq_params=packing)
        weight = _mean_over(group, mask.sum())
    with (
        swapped(config, calculate_per_token_loss=False),
        _counting_whole_sequences(module, config, group, weight),
    ):
        return original(*args, **kwargs)
