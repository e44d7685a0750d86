"""The engines' settings: those that only change speed on a GPU, and those that cannot work."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_on_rank_zero
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching import Original, bind

_LATENT_BLOCK = 64


def _replace(settings: Any) -> None:
    # Without a notice, since Megatron asks for these by itself. Both serve CUDA graphs.
    settings.num_cuda_graphs = None
    if getattr(settings, "static_kv_memory_pointers", False):
        settings.static_kv_memory_pointers = False
    replace_speed_only(settings)


def check_inference_config(original: Original, self: Any, *args: Any) -> None:
    _replace(self)
    original(self, *args)


def init_context(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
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
        warn_on_rank_zero(f"Megatron caches MLA's latents in blocks of {_LATENT_BLOCK} tokens only")
        setattr(settings, size, _LATENT_BLOCK)
    original(call.pop("self"), **call)


def init_static_engine(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.utils import get_model_config

    original(self, *args, **kwargs)
    controller = bind(original, (self, *args), kwargs).arguments["text_generation_controller"]
    config = get_model_config(controller.inference_wrapped_model.model)
    if getattr(config, "cache_mla_latents", False) and getattr(self, "legacy", True):
        raise UnsupportedError(
            "Megatron's legacy static engine does not support --cache-mla-latents. "
            "Leave the flag out, or use the dynamic engine."
        )


def init_engine(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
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


def refuse_engine(original: Original, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "The dynamic engine of Megatron 0.12 runs only on a package that NVIDIA has not published. "
        "Use StaticInferenceEngine, or Megatron 0.13 or later."
    )
