"""Where Megatron meets 2D tensor parallelism. Without ``config.tp_2d`` all pass through."""

from __future__ import annotations

from typing import Any

from megatron.core.utils import get_model_config

from npu_adapter.mcore.tp_2d import shards
from npu_adapter.patches.features.tp_2d import checks, model, steps
from npu_adapter.patching import Original, bind

_saved_args: Any = None


def _is_2d(config: Any) -> bool:
    return getattr(config, "tp_2d", False)


def load_base_checkpoint(
    original: Original, load_dir: Any, args: Any = None, *more: Any, **kwargs: Any
) -> Any:
    """Megatron calls it twice: for the saved arguments, and then for the tensors that it wants."""
    global _saved_args
    if _saved_args and args and "optimizer" in (kwargs.get("sharded_state_dict") or {}):
        checks.check_saved_layout(_saved_args, args)
    result = original(load_dir, args, *more, **kwargs)
    _saved_args = (result[0] or {}).get("args")
    return result


def init_attention(
    original: Original, self: Any, config: Any, submodules: Any, *args: Any, **kwargs: Any
) -> None:
    if _is_2d(config):
        config, submodules = model.attention_parts(config, submodules)
    original(self, config, submodules, *args, **kwargs)


def init_mlp(
    original: Original, self: Any, config: Any, submodules: Any, *args: Any, **kwargs: Any
) -> None:
    if _is_2d(config):
        config, submodules = model.mlp_parts(config, submodules)
    original(self, config, submodules, *args, **kwargs)


def init_block(original: Original, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    original(self, config, *args, **kwargs)
    if _is_2d(config):
        model.finish_block(self)


def get_rotary_seq_len(original: Original, *args: Any, **kwargs: Any) -> int:
    length, given = original(*args, **kwargs), bind(original, args, kwargs).arguments
    # A later stage measures what it received, which is 1/X of the sequence.
    received = getattr(given["transformer"], "input_tensor", None) is not None
    if _is_2d(given["transformer_config"]) and received and given["packed_seq_params"] is None:
        return length * getattr(given["transformer_config"], "tp_x", 1)
    return length


def communicate(original: Original, *self: Any, tensor_shape: Any, **kwargs: Any) -> Any:
    """Every schedule ends up here, while the interleaved one works its shapes out inline."""
    config = self[0].config if self else kwargs["config"]
    if _is_2d(config):
        tensor_shape = model.stage_shape(tensor_shape, config)
    return original(*self, tensor_shape=tensor_shape, **kwargs)


def finalize_model_grads(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if _is_2d(get_model_config(model[0])):
        shards.sum_copies_gradients(model)
        steps.mark_complete(model)
    return result


def get_optimizer(original: Original, config: Any, model_chunks: Any, *args: Any, **kw: Any) -> Any:
    if not any(_is_2d(getattr(m, "config", None)) for c in model_chunks for m in c.modules()):
        return original(config, model_chunks, *args, **kw)
    if config.optimizer not in ("adam", "sgd"):
        raise steps.refuse_optimizer(config.optimizer)
    optimizer = original(config, model_chunks, *args, **kw)
    steps.watch_optimizer(optimizer, model_chunks)
    return optimizer


def apply_swiglu_sharded_factory(
    original: Original, original_sh_ten: Any, *args: Any, **kwargs: Any
) -> Any:
    return shards.keep_column_cut(original(original_sh_ten, *args, **kwargs), original_sh_ten)
