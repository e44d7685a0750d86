"""Megatron's flash decoding skips an attention output gate and ``no_rope_freq``, and on 0.12
interleaved rotation. Up to 0.16 it ignores a pipeline's micro-batches too. It would give other
tokens.

Retire it when flash decoding computes what the layer does.
"""

from typing import Any

from npu_adapter.log import warn_on_rank_zero
from npu_adapter.mcore.options.declarations import CheckConfig
from npu_adapter.patching import Fix, Original, Patch, Target, around, bind
from npu_adapter.patching.releases import find_megatron

_ENGINE = "megatron.core.inference.engines.static_engine:StaticInferenceEngine"

PATCH = Patch(
    "flash_decode_guard",
    "Disables --flash-decode where it would give other tokens.",
    [
        Target(
            f"{_ENGINE}.__init__(self, text_generation_controller, ...)",
            around(f"{__name__}:check_micro_batches"),
            shared=True,
        )
    ],
    after=["generation"],
    options=[CheckConfig(f"{__name__}:check_flash_decode")],
    fix=Fix(
        [], "--flash-decode ignores output gates, --no-rope-freq and a pipeline's micro-batches."
    ),
)


def check_flash_decode(config: Any) -> None:
    if not config.flash_decode:
        return
    skipped = ["attention_output_gate", "no_rope_freq"]
    if find_megatron().release == (0, 12):
        skipped.append("rotary_interleaved")
    for field in skipped:
        if getattr(config, field, None):
            _disable_flash_decode(config, field)


def check_micro_batches(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.utils import get_model_config

    original(self, *args, **kwargs)
    controller = bind(original, (self, *args), kwargs).arguments["text_generation_controller"]
    wrapper = controller.inference_wrapped_model
    config = get_model_config(wrapper.model)
    # Until 0.16, a pipeline cuts a batch of more tokens than this into micro-batches.
    settings = getattr(wrapper, "inference_wrapper_config", None)
    limit = getattr(settings, "inference_batch_times_seqlen_threshold", -1)
    is_cut = config.pipeline_model_parallel_size > 1 and 0 <= limit < self.scheduler.max_batch_size
    if is_cut and config.flash_decode:
        _disable_flash_decode(config, "micro-batches")


def _disable_flash_decode(config: Any, ignored: str) -> None:
    warn_on_rank_zero(
        f"flash_decode is disabled, since Megatron's flash decoding ignores {ignored}"
    )
    config.flash_decode = False
