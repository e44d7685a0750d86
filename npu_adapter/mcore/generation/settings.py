"""The engines' settings: those that only change speed on a GPU, and those that cannot work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import is_rank_zero, warn_once
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching.in_call import bind
from npu_adapter.patching.releases import find_megatron

_LATENT_BLOCK = 64


def _say(message: str) -> None:
    if is_rank_zero():
        warn_once(message)


def _replace(settings: Any) -> None:
    # Without a notice, since Megatron asks for these by itself. Both serve CUDA graphs.
    settings.num_cuda_graphs = None
    if getattr(settings, "static_kv_memory_pointers", False):
        settings.static_kv_memory_pointers = False
    replace_speed_only(settings)


def check_inference_config(original: Callable[..., Any], self: Any, *args: Any) -> None:
    _replace(self)
    original(self, *args)


def init_context(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, (self, *args), kwargs).arguments
    if "inference_config" in call:
        settings = call["inference_config"]
        has_latents = getattr(call["model_config"], "cache_mla_latents", False)
    else:  # Keywords, before 0.17.
        settings, has_latents = SimpleNamespace(**call), call["cache_mla_latent"]
        call = vars(settings)
    _replace(settings)
    size = "chunk_size_tokens" if "chunk_size_tokens" in call else "block_size_tokens"
    if has_latents and getattr(settings, size) != _LATENT_BLOCK:
        _say(f"Megatron caches MLA's latents in blocks of {_LATENT_BLOCK} tokens only")
        setattr(settings, size, _LATENT_BLOCK)
    original(call.pop("self"), **call)


def context_from_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In 0.16 the static engine's context is not told that the model caches latents."""
    call = bind(original, args, kwargs)
    config = call.arguments["model"].config
    if getattr(config, "cache_mla_latents", False):
        call.arguments["cls"] = functools.partial(
            call.arguments["cls"],
            cache_mla_latent=True,
            kv_lora_rank=config.kv_lora_rank,
            qk_pos_emb_head_dim=config.qk_pos_emb_head_dim,
        )
    return original(*call.args, **call.kwargs)


def init_static_engine(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.utils import get_model_config

    original(self, *args, **kwargs)
    controller = bind(original, (self, *args), kwargs).arguments["text_generation_controller"]
    wrapper = controller.inference_wrapped_model
    config = get_model_config(wrapper.model)
    if getattr(config, "cache_mla_latents", False) and getattr(self, "legacy", True):
        raise UnsupportedError(
            "Megatron's legacy static engine does not support --cache-mla-latents. "
            "Leave the flag out, or use the dynamic engine."
        )
    # Until 0.16, a pipeline cuts a batch of more tokens than this into micro-batches.
    settings = getattr(wrapper, "inference_wrapper_config", None)
    limit = getattr(settings, "inference_batch_times_seqlen_threshold", -1)
    is_cut = config.pipeline_model_parallel_size > 1 and 0 <= limit < self.scheduler.max_batch_size
    if is_cut and config.flash_decode:
        _disable_flash_decode(config, "micro-batches")


def init_engine(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron finds these faults in the first step. The static engine goes on without this one."""
    from megatron.core.utils import get_model_config

    call = bind(original, (self, *args), kwargs)
    config = get_model_config(call.arguments["controller"].inference_wrapped_model.model)
    if config.multi_latent_attention and not getattr(config, "cache_mla_latents", False):
        raise UnsupportedError(
            "Megatron's dynamic engine supports MLA only with --cache-mla-latents, from 0.14 on. "
            "Set that, or use the static engine."
        )
    if config.flash_decode:
        raise UnsupportedError(
            "--flash-decode is for the static engine. The dynamic one always decodes on the paged "
            "kernel: leave the flag out."
        )
    if call.arguments.get("enable_cuda_graph"):
        call.arguments["enable_cuda_graph"] = False
    original(*call.args, **call.kwargs)


def add_request(original: Callable[..., Any], self: Any, request: Any, **kwargs: Any) -> Any:
    """A cached prefix has no log-probabilities, and those of later tokens would take its place."""
    asked = request.sampling_params
    if request.enable_prefix_caching and asked.return_log_probs and not asked.skip_prompt_log_probs:
        _say(
            "requests for the prompt's log-probabilities bypass the prefix cache. "
            "To use it, set skip_prompt_log_probs."
        )
        request.enable_prefix_caching, request.precomputed_block_hashes = False, []
    return original(self, request, **kwargs)


def refuse_engine(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "The dynamic engine of Megatron 0.12 runs only on a package that NVIDIA has not published. "
        "Use StaticInferenceEngine, or Megatron 0.13 or later."
    )


def check_flash_decode(config: Any) -> None:
    """Megatron's flash decoding skips parts of these layers, and would give other tokens."""
    if not config.flash_decode:
        return
    skipped = ["attention_output_gate", "no_rope_freq"]
    if find_megatron().release == (0, 12):
        skipped.append("rotary_interleaved")
    for field in skipped:
        if getattr(config, field, None):
            _disable_flash_decode(config, field)


def _disable_flash_decode(config: Any, ignored: str) -> None:
    _say(f"flash_decode is disabled, since Megatron's flash decoding ignores {ignored}")
    config.flash_decode = False
