"""Recomputes a layer's norms and its MLP's activation, in place of keeping their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers.hooks import are_watched
from npu_adapter.ops import released
from npu_adapter.patching import Original, bind, swapped

_FLAGS = ("recompute_activation_function", "recompute_norm")
# The switches of results that pass from one module to another, and those of them that are wanted.
_VISIBLE = ("recompute_input_layernorm", "recompute_pre_mlp_layernorm", "activation_recompute")
_PLANNED = "_planned_recomputations"


def init_layer(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config = self.config
    index = (bind(original, (self, *args), kwargs).arguments.get("layer_number") or 1) - 1
    activation, norms = (_applies(config, flag, index) for flag in _FLAGS)
    if norms:
        self.recompute_input_layernorm = not isinstance(self.input_layernorm, IdentityOp)
        self.recompute_pre_mlp_layernorm = not isinstance(self.pre_mlp_layernorm, IdentityOp)
    if config.recompute_granularity == "selective" and "layernorm" in config.recompute_modules:
        norms = True
    for module in self.modules():
        switches = vars(module)
        # Our linear with a norm inside. Its class cannot be imported on Megatron 0.12.
        if norms and hasattr(type(module), "recompute_norm"):
            switches["recompute_norm"] = True
        # The second is Megatron's own switch, in grouped experts.
        if activation and (isinstance(module, MLP) or hasattr(module, "activation_recompute")):
            switches["activation_recompute"] = True
        if planned := [switch for switch in _VISIBLE if switches.get(switch)]:
            switches[_PLANNED] = planned
            vars(self).setdefault(_PLANNED, [])


def start_layer(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A hook may keep what it sees or add it to the loss, so that is neither freed nor redone."""
    for module in self.modules() if _PLANNED in vars(self) else ():
        if switches := vars(module).get(_PLANNED):
            inner = (each for each in module.modules() if each is not module)
            is_seen = are_watched(inner)
            if is_seen and module is self and getattr(self.config, "tp_2d", False):
                raise UnsupportedError(
                    "A forward hook inside this layer could read a norm's freed result, and 2D "
                    "norms are recomputed by all ranks or none. Remove the hook, or do not "
                    "recompute the norms."
                )
            vars(module).update(dict.fromkeys(switches, not is_seen))
    return original(self, *args, **kwargs)


def _applies(config: Any, flag: str, index: int) -> bool:
    """The count starts after the layers that are recomputed whole, as MindSpeed's does."""
    if not getattr(config, flag, False):
        return False
    count = getattr(config, f"{flag}_num_layers", None)
    if count is not None and not 0 <= count <= config.num_layers:
        raise ValueError(
            f"--{flag.replace('_', '-')}-num-layers is {count}. Set it between 0 and the number "
            f"of layers, {config.num_layers}."
        )
    if config.recompute_granularity == "full":
        if config.recompute_method != "block":
            return False
        index -= config.recompute_num_layers
    return index >= 0 and (count is None or index < count)


def mlp(original: Original, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    # An expert that weighs its tokens also weighs its bias, after the second linear.
    weighs = (args[0] if args else kwargs.get("per_token_scale")) is not None
    if (
        not vars(self).get("activation_recompute")
        or weighs
        or not released.can_release(hidden_states)
    ):
        return original(self, hidden_states, *args, **kwargs)

    def activate(x: Tensor, bias: Tensor | None) -> Tensor:
        # Without its linears, the MLP is its activation, whichever the config chooses.
        with swapped(self, linear_fc1=_Passes(bias), linear_fc2=_Passes(None)):
            return original(self, x, *args, **kwargs)[0]

    function = self.activation_func
    module = function if isinstance(function, nn.Module) else None
    activated = released.recomputable(activate, self.linear_fc1(hidden_states), module)
    output, bias = self.linear_fc2(activated)
    released.release(activated, until=output)
    return output, bias


class _Passes(nn.Module):
    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.returned = (bias,)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, *self.returned


def checkpoint(original: Original, self: Any, run_function: Any, *args: Any, **kwargs: Any) -> Any:
    """Behind frozen layers Megatron's gets no node in the graph, and fails in backward."""
    if any(getattr(x, "requires_grad", False) for x in (*args, *kwargs.values())):
        return original(self, run_function, *args, **kwargs)
    vars(self)["discard_output_and_register_recompute"] = lambda *args, **kwargs: None
    return run_function(*args, **kwargs)


def refill_by_copy(original: Original) -> Callable[[Tensor, Tensor], None]:
    return released.refill
