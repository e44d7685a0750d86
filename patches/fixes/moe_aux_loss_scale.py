"""With ``calculate_per_token_loss``, the routers' losses are divided by the tensor- and
context-parallel sizes (to 0.18), and ``seq_aux_loss`` by the micro-batch size too (0.16 to 0.18). A
padding mask makes them count other ranks' tokens again (to 0.19). Without that option, they are
divided by the context-parallel size (to 0.15).
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind, swapped

_ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
_ATTACH = (
    f"{_ROUTER}.attach_and_log_load_balancing_loss(self, activation, aux_loss_coeff, aux_loss, ...)"
)
_PER_TOKEN = "calculate_per_token_loss"
_Z_LOSS = f"{_ROUTER}.apply_z_loss(self, logits, ...)"

PATCH = Patch(
    "moe_aux_loss_scale",
    "Gives the routers' balancing loss and z-loss one weight in every layout.",
    [
        Target(
            f"{_ROUTER}.apply_load_balancing_loss(self, activation, ...)",
            around(f"{__name__}:apply_load_balancing_loss"),
            until="0.13",
        ),
        Target(_ATTACH, around(f"{__name__}:attach_scaled"), since="0.14", until="0.15"),
        Target(
            _ATTACH,
            around(f"{__name__}:attach_by_total_tokens", only_if=_PER_TOKEN),
            since="0.16",
            until="0.18",
        ),
        Target(
            _ATTACH,
            around(f"{__name__}:attach_by_mean_tokens", only_if=_PER_TOKEN),
            since="0.19",
            until="0.19",
        ),
        Target(
            f"{_ROUTER}._apply_seq_aux_loss",
            around(f"{__name__}:apply_seq_aux_loss", only_if=_PER_TOKEN),
            since="0.16",
            until="0.18",
        ),
        Target(_Z_LOSS, around(f"{__name__}:apply_older_z_loss"), until="0.15"),
        Target(
            _Z_LOSS,
            around(f"{__name__}:apply_z_loss", only_if=_PER_TOKEN),
            since="0.16",
            until="0.18",
        ),
    ],
    fix=Fix(
        ["#5047", "#5798"],
        "With --calculate-per-token-loss, the routers' losses shrink with TP, CP and the "
        "micro-batch size. Up to 0.15 they always shrink with CP.",
    ),
)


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
    return _z_loss_times(_sharing_a_batch(self.config), original, self, args, kwargs)


def _z_loss_times(factor: int, original: Original, router: Any, args: Any, kwargs: Any) -> Any:
    coefficient = router.config.moe_z_loss_coeff
    if coefficient is None:
        return original(router, *args, **kwargs)
    with swapped(router.config, moe_z_loss_coeff=coefficient * factor):
        return original(router, *args, **kwargs)


def apply_seq_aux_loss(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Megatron weighs this loss by the tokens of one sequence of the micro-batch."""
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
    from torch import Tensor

    call = bind(original, (router, *args), kwargs)
    count = call.arguments["valid_token_count"]
    if count is None:
        count = len(call.arguments["activation"])
    elif isinstance(count, Tensor):
        # With a padding mask, Megatron counts the rank's tokens after a sum in place over ranks.
        count = count / call.arguments["reduce_group"].size()
    call.arguments["valid_token_count"] = count * ranks
    return original(*call.args, **call.kwargs)
