"""The bias of ERNIE's router."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.patching import Original, swapped

# As published, and under the name that transformers gives it in memory.
_ERNIE_BIAS = ("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias")


def _is_ernie(config: Any) -> bool:
    return config.llm_model_type == "ernie4_5_moe"


def router_with_ernies_bias(
    original: Callable[..., None], router: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    """Under Megatron's name for it, which keeps it in fp32. Nothing updates it."""
    original(router, config, *args, **kwargs)
    if _is_ernie(config):
        del router.expert_bias
        zeros = torch.zeros(config.num_moe_experts, dtype=torch.float32, device="npu")
        router.register_buffer("expert_bias", zeros)


class _BiasedChoice(NamedTuple):
    """Takes the place of a router's replay, through which Megatron asks for the top k."""

    bias: Tensor
    replay: Any

    def get_replay_topk(
        self, logits: Tensor, topk: int, groups: Any, group_topk: Any, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        scores = logits.detach().float().softmax(-1) + self.bias
        if self.replay is None:
            _, experts = choose(scores, topk, groups, group_topk)
        else:
            _, experts = self.replay.get_replay_topk(scores, topk, groups, group_topk, choose)
        return logits.gather(1, experts), experts


def route_with_ernies_bias(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    """ERNIE adds a bias to the softmax to choose experts. Megatron does so only to a sigmoid."""
    if not _is_ernie(router.config):
        return original(router, *args, **kwargs)
    with swapped(router, router_replay=_BiasedChoice(router.expert_bias, router.router_replay)):
        return original(router, *args, **kwargs)


def convert_ernies_bias(
    original: Callable[..., None],
    bridge: Any,
    mg_mlp: Any,
    hf_state_dict: dict[str, Any],
    to_mcore: bool,
    **kwargs: Any,
) -> None:
    original(bridge, mg_mlp, hf_state_dict, to_mcore, **kwargs)
    if _is_ernie(bridge.config):
        key = next((key for key in _ERNIE_BIAS if key in hf_state_dict), _ERNIE_BIAS[0])
        bridge._set_state_dict(mg_mlp, "router.expert_bias", hf_state_dict, key, to_mcore)
        if not to_mcore and key in hf_state_dict:
            hf_state_dict[key] = hf_state_dict[key].view(1, -1)
