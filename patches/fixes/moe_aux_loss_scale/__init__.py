"""With ``calculate_per_token_loss``, the routers' losses are divided by the tensor- and
context-parallel sizes (to 0.18), and ``seq_aux_loss`` by the micro-batch size too (0.16 to 0.18). A
padding mask makes them count other ranks' tokens again (to 0.19). Without that option, they are
divided by the context-parallel size (to 0.15).
"""

from npu_adapter.patching import Fix, Patch, Target, around

_ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
_ATTACH = (
    f"{_ROUTER}.attach_and_log_load_balancing_loss(self, activation, aux_loss_coeff, aux_loss, ...)"
)
_Z_LOSS = f"{_ROUTER}.apply_z_loss(self, logits, ...)"

PATCH = Patch(
    "moe_aux_loss_scale",
    "Gives the routers' balancing loss and z-loss one weight in every layout.",
    [
        Target(
            f"{_ROUTER}.apply_load_balancing_loss(self, activation, ...)",
            around(f"{__name__}.logic:apply_load_balancing_loss"),
            until="0.13",
        ),
        Target(_ATTACH, around(f"{__name__}.logic:attach_scaled"), since="0.14", until="0.15"),
        Target(
            _ATTACH, around(f"{__name__}.logic:attach_by_total_tokens"), since="0.16", until="0.18"
        ),
        Target(
            _ATTACH, around(f"{__name__}.logic:attach_by_mean_tokens"), since="0.19", until="0.19"
        ),
        Target(
            f"{_ROUTER}._apply_seq_aux_loss",
            around(f"{__name__}.logic:apply_seq_aux_loss"),
            since="0.16",
            until="0.18",
        ),
        Target(_Z_LOSS, around(f"{__name__}.logic:apply_older_z_loss"), until="0.15"),
        Target(_Z_LOSS, around(f"{__name__}.logic:apply_z_loss"), since="0.16", until="0.18"),
    ],
    fix=Fix(
        ["#5047", "#5798"],
        "With --calculate-per-token-loss, the routers' losses shrink with TP, CP and the "
        "micro-batch size. Up to 0.15 they always shrink with CP.",
    ),
)
