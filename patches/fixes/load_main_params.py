"""``--load-main-params-from-ckpt`` raises with more than ten local experts. With expert parallelism
it takes the experts' master weights from their rounded weights, or raises if there are virtual
stages.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_CHAIN = "megatron.core.optimizer.optimizer:ChainedOptimizer"

PATCH = Patch(
    "load_main_params",
    "Loads every expert's master weights under --load-main-params-from-ckpt.",
    [
        Target(
            f"{_OPTIMIZER}._build_model_param_to_state_dict_param_map(self, state_dict)",
            around(f"{__name__}:match_whole_names"),
            until="0.16",
        ),
        Target(
            f"{_CHAIN}._split_state_dict(self, state_dict)",
            around(f"{__name__}:split_state_dict"),
            until="0.17",
        ),
    ],
    since="0.14",
    fix=Fix(
        ["#3569", "#3676"],
        "With EP, --load-main-params-from-ckpt rounds the experts' master weights.",
    ),
)


class _Key(str):
    """Megatron asks whether a key contains a parameter's name, as weight10 does weight1."""

    def __contains__(self, name: Any) -> bool:
        return self.endswith(name)


def _with_keys(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {_Key(k) if isinstance(k, str) else k: _with_keys(v) for k, v in state.items()}


def match_whole_names(original: Original, self: Any, state_dict: dict[str, Any]) -> Any:
    return original(self, _with_keys(state_dict))


def split_state_dict(original: Original, self: Any, state_dict: Any) -> list[Any]:
    """Megatron deals the model's chunks out to its optimizers, but the experts' optimizer has the
    same chunks as the dense one."""
    if state_dict is None or not self.model_chunks:
        return original(self, state_dict)
    if len(self.model_chunks) == 1:
        return [state_dict] * len(self.chained_optimizers)
    prefix = "model" if "model0" in state_dict else "model_"
    weights = {chunk: state_dict[f"{prefix}{i}"] for i, chunk in enumerate(self.model_chunks)}
    owned = (getattr(part, "model_chunks", ()) for part in self.chained_optimizers)
    return [{f"{prefix}{i}": weights[c] for i, c in enumerate(chunks)} or None for chunks in owned]
