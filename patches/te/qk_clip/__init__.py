"""QK clipping, and the log of the largest attention logit, read a statistic that only
TransformerEngine's attention keeps. The NPU's kernel returns each row's maximum too. Up to 0.18,
the log alone never resets it (Megatron's #5067).

Retire it when Megatron's own attention keeps that statistic.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE
from npu_adapter.mcore.options.declarations import Accepts, CheckConfig, Refusal
from npu_adapter.patching import Patch, Target, around, constant

_CLASS = "megatron.core.transformer.dot_product_attention:DotProductAttention"

PATCH = Patch(
    "qk_clip",
    "Keeps each head's largest attention logit, for --qk-clip and --log-max-attention-logit.",
    [
        Target(f"{_CLASS}.current_max_attn_logits", constant(None), create=True),
        Target(
            f"{_CLASS}.forward(self, query, ...)", around(f"{__name__}.logic:forward"), shared=True
        ),
        Target(
            "megatron.core.optimizer.qk_clip:clip_qk(model, log_max_only)",
            around(f"{__name__}.logic:clip_qk"),
            until="0.18",
        ),
    ],
    since="0.16",
    needs=["attention"],
    options=[
        Accepts("qk_clip", checker="arguments"),
        Accepts("log_max_attention_logit", checker="arguments"),
        CheckConfig(f"{__name__}.logic:check_config"),
    ],
    feature=[f"{__name__}.logic:no_logits_yet"],
    when_off=[
        Refusal(field, only_if=WITHOUT_TE) for field in ("qk_clip", "log_max_attention_logit")
    ],
)
