"""What the TransformerEngine spec needs besides its layers."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from npu_adapter.mcore.compat import takes
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching import Original, bind


class QuantizedTensor:
    """MLA tests each operand against this class, which is None without TransformerEngine."""


def final_norm_follows_layers(
    original: Original, config: Any, spec: Any, *args: Any, **kwargs: Any
) -> Any:
    from megatron.core.extensions import transformer_engine as extension

    block = original(config, spec, *args, **kwargs)
    attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
    projection = getattr(getattr(attention, "submodules", None), "linear_proj", None)
    if projection is extension.TERowParallelLinear:
        block.layer_norm = extension.TENorm
    return block


def without_op_fuser(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The option is also a keyword of the functions that build specs."""
    call = bind(original, args, kwargs)
    settings = SimpleNamespace(use_transformer_engine_op_fuser=call.arguments["use_te_op_fuser"])
    replace_speed_only(settings)
    call.arguments["use_te_op_fuser"] = settings.use_transformer_engine_op_fuser
    return original(*call.args, **call.kwargs)


def layer_for_inference(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.models.gpt import gpt_layer_specs

    settings = SimpleNamespace(transformer_impl="inference_optimized")
    replace_speed_only(settings)
    if settings.transformer_impl == "inference_optimized":
        return original(*args, **kwargs)
    build = getattr(gpt_layer_specs, original.__name__.replace("inference", "transformer_engine"))
    given = bind(original, args, kwargs).arguments
    return build(**{name: value for name, value in given.items() if takes(build, name)})
