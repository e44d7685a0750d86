"""With tied embeddings, multi-token prediction and a pipeline, the last stage allocates an output
weight that it never uses, and then asserts that it has none: no distributed checkpoint can be
saved or loaded. With ``overlap_grad_reduce``, the second step asserts for want of its gradient.
Learned positions are copied to that stage too and never tied, so they are refused.

Retire it when Megatron no longer allocates that weight.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers.unused_heads import unused_heads
from npu_adapter.patching import Fix, Patch, Target, around, bind

PATCH = Patch(
    "tied_head",
    "Trains, saves and loads a pipeline with tied embeddings and multi-token prediction.",
    [
        Target(
            "megatron.core.models.common.language_module.language_module:"
            "LanguageModule.tie_embeddings_and_output_weights_state_dict"
            "(self, sharded_state_dict, output_layer_weight_key, first_stage_word_emb_key, ...)",
            around(f"{__name__}:tie_in_state"),
        ),
        Target(
            "megatron.core.distributed.distributed_data_parallel:"
            "DistributedDataParallel.__init__(self, config, ddp_config, module, ...)",
            around(f"{__name__}:init_data_parallel"),
            shared=True,
        ),
    ],
    feature=[f"{__name__}:tie_in_state"],
    fix=Fix([], None),
)

_THIRD_COPY = 2  # After the embeddings of the first and the last stage.


def tie_in_state(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """As a further replica of the embedding it is never written, and loads from any layout."""
    given = bind(original, (self, *args), kwargs).arguments
    state, name = given["sharded_state_dict"], given["output_layer_weight_key"]
    unused = state.pop(name, None) if getattr(self, "mtp_process", False) else None
    original(self, *args, **kwargs)
    if unused is not None:
        state[name] = dataclasses.replace(
            unused,
            key=given["first_stage_word_emb_key"],
            replica_id=(_THIRD_COPY, *unused.replica_id[1:]),
            allow_shape_mismatch=True,
        )


def init_data_parallel(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """An overlapped reduction waits for every gradient. Other jobs keep their optimizer's shape."""
    given = bind(original, args, kwargs).arguments
    _refuse_learned_positions(given["config"], given["module"])
    for weight in unused_heads(given["module"]) if given["ddp_config"].overlap_grad_reduce else ():
        weight.requires_grad_(False)
    original(*args, **kwargs)


def _refuse_learned_positions(config: Any, module: Any) -> None:
    if not getattr(config, "mtp_num_layers", None) or config.pipeline_model_parallel_size == 1:
        return
    for model in module.modules():
        positions = getattr(model, "position_embedding_type", None)
        if positions == "learned_absolute" and hasattr(model, "mtp_process"):
            raise UnsupportedError(
                "Multi-token prediction in a pipeline keeps a second table of learned positions, "
                "which Megatron never ties to the first. Use rotary positions, or one stage."
            )
