"""The loss of sparse attention's indexer misses the loss scale and the mean over micro-batches.
Under sequence parallelism its gradient, whole on each rank, is also summed over the ranks.
On 0.16 its log has no place for the layers of multi-token prediction, and raises."""

import sys
from types import SimpleNamespace
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind, swapped

_DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"

PATCH = Patch(
    "dsa_indexer_loss",
    "Scales the loss of sparse attention's indexer as the other losses are.",
    [
        Target(
            f"{_SCHEDULES}:forward_step_calc_loss(model, output_tensor, loss_func, config, ...)",
            around(f"{__name__}:set_indexer_scale"),
        ),
        Target(
            f"{_DSA}:DSAttention.forward(self, query, ...)", around(f"{__name__}:sparse_attention")
        ),
        Target(
            f"{_DSA}:DSAIndexer.__init__(self, config, ...)", around(f"{__name__}:build_indexer")
        ),
        Target(
            f"{_DSA}:DSAIndexerLossLoggingHelper.save_loss_to_tracker"
            "(loss, layer_number, num_layers, ...)",
            around(f"{__name__}:log_loss"),
            until="0.16",
        ),
    ],
    since="0.16",
    until="0.18",
    shared=True,
    after=["dsa_kernels"],
    fix=Fix(
        ["#4070", "#5099"],
        "The indexer's gradient grows with the micro-batches and with sequence parallelism, and "
        "misses the loss scale.",
    ),
)


def set_indexer_scale(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The schedules tell every auxiliary loss its scale but the indexer's."""
    if _DSA in sys.modules:
        given = bind(original, args, kwargs).arguments
        config = given["config"]
        if getattr(config, "experimental_attention_variant", None) == "dsa":
            import torch

            scale = torch.ones((), device="npu")
            if config.grad_scale_func is not None:
                scale = config.grad_scale_func(scale).reshape(())
            if not config.calculate_per_token_loss:
                scale = scale / given["num_microbatches"]
            sys.modules[_DSA].DSAIndexerLossAutoScaler.set_loss_scale(scale)
    return original(*args, **kwargs)


def log_loss(original: Original, loss: Any, layer_number: Any, num_layers: int, **rest: Any) -> Any:
    """As from 0.17, those layers count from one again."""
    place = layer_number and (layer_number - 1) % num_layers + 1
    return original(loss, place, num_layers, **rest)


def build_indexer(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for parameter in self.parameters():
        parameter.average_gradients_across_tp_domain = True


def sparse_attention(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The indexer's loss is a mean, which `calculate_per_token_loss` would divide again."""
    if not self.config.calculate_per_token_loss:
        return original(self, *args, **kwargs)
    module = sys.modules[_DSA]
    attach = module.DSAIndexerLossAutoScaler.apply

    def attach_sum(output: Any, loss: Any) -> Any:
        return attach(output, loss * output.shape[:2].numel())

    with swapped(module, DSAIndexerLossAutoScaler=SimpleNamespace(apply=attach_sum)):
        return original(self, *args, **kwargs)
