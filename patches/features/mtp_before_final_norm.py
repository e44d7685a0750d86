"""Megatron's multi-token prediction reads the decoder's output after the final norm.
MindSpeed-LLM's reads it before, which is another model with the same weights.

Retire it when MindSpeed-LLM's scripts are no longer carried over.
"""

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.options.declarations import CheckConfig, Flag
from npu_adapter.patching import Original, Patch, Target, around

_FLAG = "--mtp-before-final-norm"

PATCH = Patch(
    "mtp_before_final_norm",
    f"Adds {_FLAG}: multi-token prediction as in MindSpeed-LLM.",
    [
        Target(
            "megatron.core.models.gpt.gpt_model:GPTModel.__init__(self, config, ...)",
            around(f"{__name__}:init_model"),
            shared=True,
        )
    ],
    since="0.16",
    after=["rope_scaling_factor"],
    options=[
        Flag(
            _FLAG,
            action="store_true",
            help="Multi-token prediction reads the hidden states before the final norm.",
        ),
        CheckConfig(f"{__name__}:check_config"),
    ],
    feature=[f"{__name__}:Bypass.hand_over"],
)


class Bypass:
    """Two hooks, which carry the norm's input to the predicting layer."""

    hidden: Any = None

    def take(self, norm: Any, args: Any) -> None:
        (self.hidden,) = args

    def hand_over(self, layer: Any, args: Any, kwargs: Any) -> Any:
        hidden, self.hidden = self.hidden, None
        # The normed ones may have been detached on purpose, or given a gradient for recomputation.
        if hidden.requires_grad != (needs_gradient := kwargs["hidden_states"].requires_grad):
            hidden = hidden.detach().requires_grad_(needs_gradient)
        return args, {**kwargs, "hidden_states": hidden}


def init_model(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not (getattr(self.config, "mtp_before_final_norm", False) and self.mtp_process):
        return
    if self.decoder.final_layernorm is None:
        raise UnsupportedError(f"{_FLAG} needs the predicting layer on the last layer's stage.")
    bypass = Bypass()
    self.decoder.final_layernorm.register_forward_pre_hook(bypass.take)
    self.mtp.layers[0].register_forward_pre_hook(bypass.hand_over, with_kwargs=True)


def check_config(config: Any) -> None:
    if not (getattr(config, "mtp_before_final_norm", False) and config.mtp_num_layers):
        return
    if config.mtp_num_layers > 1:
        raise UnsupportedError(f"{_FLAG} supports only --mtp-num-layers 1.")
    # The first does not call the layer as a whole. The others feed it something else.
    for field in "overlap_moe_expert_parallel_comm", "enable_mhc_connections", "is_hybrid_model":
        if getattr(config, field, False):
            raise UnsupportedError(f"{_FLAG} does not work with {field}. Give only one.")
