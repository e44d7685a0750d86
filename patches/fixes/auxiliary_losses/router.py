"""The scale of the routers' losses, and what a router counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from npu_adapter.patching.in_call import bind, swapped

Original = Callable[..., Any]


def _sharing_a_batch(config: Any) -> int:
    return config.tensor_model_parallel_size * config.context_parallel_size


def _missing_before_0_16(router: Any) -> int:
    """The ranks' losses are parts of one sum. Megatron weighs each by the rank's own tokens, or
    else averages the parts over the context-parallel ranks."""
    config = router.config
    if router.calculate_per_token_loss:
        return _sharing_a_batch(config)
    return config.context_parallel_size


# Megatron logs a loss over its coefficient, so a larger coefficient changes only the gradient.


def apply_load_balancing_loss(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    coefficient = self.config.moe_aux_loss_coeff * _missing_before_0_16(self)
    with swapped(self.config, moe_aux_loss_coeff=coefficient):
        return original(self, *args, **kwargs)


def attach_scaled(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, (self, *args), kwargs)
    for name in ("aux_loss_coeff", "aux_loss"):
        call.arguments[name] = call.arguments[name] * _missing_before_0_16(self)
    return original(*call.args, **call.kwargs)


def apply_older_z_loss(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _z_loss_times(_missing_before_0_16(self), original, self, args, kwargs)


def apply_z_loss(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    factor = _sharing_a_batch(self.config) if self.calculate_per_token_loss else 1
    return _z_loss_times(factor, original, self, args, kwargs)


def _z_loss_times(factor: int, original: Original, router: Any, args: Any, kwargs: Any) -> Any:
    coefficient = router.config.moe_z_loss_coeff
    if coefficient is None:
        return original(router, *args, **kwargs)
    with swapped(router.config, moe_z_loss_coeff=coefficient * factor):
        return original(router, *args, **kwargs)


def apply_seq_aux_loss(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Megatron weighs this loss by the tokens of one sequence of the micro-batch."""
    if not self.calculate_per_token_loss:
        return original(self, *args, **kwargs)
    sequences = bind(original, (self, *args), kwargs).arguments["bsz"]
    coefficient = self.get_aux_loss_coeff("seq_aux_loss") * sequences
    with swapped(self, get_aux_loss_coeff=lambda kind: coefficient):
        return original(self, *args, **kwargs)


def attach_by_total_tokens(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _attach_by_tokens(original, self, args, kwargs, self.tp_cp_group.size())


def attach_by_mean_tokens(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """0.19 multiplies by the number of ranks itself."""
    return _attach_by_tokens(original, self, args, kwargs, 1)


def _attach_by_tokens(original: Original, router: Any, args: Any, kwargs: Any, ranks: int) -> Any:
    if not router.calculate_per_token_loss:
        return original(router, *args, **kwargs)
    call = bind(original, (router, *args), kwargs)
    count = call.arguments["valid_token_count"]
    if count is None:
        count = len(call.arguments["activation"])
    elif isinstance(count, Tensor):
        # With a padding mask, Megatron counts the rank's tokens after a sum in place over ranks.
        count = count / call.arguments["reduce_group"].size()
    call.arguments["valid_token_count"] = count * ranks
    return original(*call.args, **call.kwargs)


def balance_without_tokens(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    """A micro-batch of nothing but padding has a loss of zero, where Megatron divides by zero."""
    call = bind(original, args, kwargs)
    if isinstance(count := call.arguments["total_num_tokens"], Tensor):
        call.arguments["total_num_tokens"] = torch.where(count > 0, count, 1)
    return original(*call.args, **call.kwargs)


def scores_in_fp32(original: Original, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Softmax is taken in fp32 anyway. A sigmoid in 16 bits gives ties among the best experts."""
    return original(logits.float(), *args, **kwargs)


def apply_expert_bias(
    original: Original, self: Any, routing_map: Tensor, padding_mask: Tensor | None = None
) -> None:
    """Megatron lines the mask of the tokens up with the experts."""
    original(self, routing_map, None if padding_mask is None else padding_mask.reshape(-1, 1))


def track_moe_metrics(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A stage without experts leaves no room for the losses of multi-token prediction's layers,
    and then waits for ever in a sum of another size."""
    given = bind(original, args, kwargs).arguments
    if given["force_initialize"] and given["mtp_num_layers"]:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        layers = given["num_layers"] + given["mtp_num_layers"]
        for name in given["track_names"] or ():
            if name not in tracker:
                moe_utils.save_to_aux_losses_tracker(name, torch.zeros((), device="npu"), 1, layers)
    return original(*args, **kwargs)
