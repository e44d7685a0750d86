"""Megatron cuts each weight one way, so a rank's traffic does not fall as the tensor-parallel group
grows. With `config.tp_2d` the layers are cut both ways, over `tp_x` by `tp_y` ranks. Without it
every target here passes straight through.

Retire it when Megatron has 2D tensor parallelism of its own.
"""

import functools
import importlib
from typing import Any

from npu_adapter.flags import Flag, flag_targets
from npu_adapter.patch import Patch, Target

_FLAGS = (
    Flag(
        "--tp-2d", action="store_true", help="Cut weights both ways, over --tp-x by --tp-y ranks."
    ),
    Flag("--tp-x", type=int, default=1, help="With --tp-2d: the ranks that split the sequence."),
    Flag("--tp-y", type=int, default=1, help="With --tp-2d: the ranks that split the hidden size."),
)


def _load(name: str) -> Any:
    return importlib.import_module(f"npu_adapter.parallel.tp_2d.{name}")


def _is_2d(config: Any) -> bool:
    return getattr(config, "tp_2d", False)


def _check_config(config: Any) -> None:
    _load("checks").check_config(config)


def _config_keywords(original: Any) -> Any:
    # Plain attributes, not fields: a saved config must stay one that stock Megatron reads.
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        ours = {flag.name: kwargs.pop(flag.name) for flag in _FLAGS if flag.name in kwargs}
        original(self, *args, **kwargs)
        if ours:
            vars(self).update(ours)
            _check_config(self)

    return init


def _validate_args(original: Any) -> Any:
    @functools.wraps(original)
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        result = original(args, *more, **kwargs)
        _load("checks").check_arguments(args)
        return result

    return validate_args


def _checkpoint_load(original: Any) -> Any:
    saved_args = None

    # Megatron calls it twice: for the saved arguments, and then for the tensors that it wants.
    @functools.wraps(original)
    def load(load_dir: Any, args: Any = None, *more: Any, **kwargs: Any) -> Any:
        nonlocal saved_args
        if saved_args and args and "optimizer" in (kwargs.get("sharded_state_dict") or {}):
            _load("checks").check_saved_layout(saved_args, args)
        result = original(load_dir, args, *more, **kwargs)
        saved_args = (result[0] or {}).get("args")
        return result

    return load


def _built_from(parts: str, original: Any) -> Any:
    @functools.wraps(original)
    def init(self: Any, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> None:
        if _is_2d(config):
            config, submodules = getattr(_load("model"), parts)(config, submodules)
        original(self, config, submodules, *args, **kwargs)

    return init


def _block(original: Any) -> Any:
    @functools.wraps(original)
    def init(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        _check_config(config)
        original(self, config, *args, **kwargs)
        if _is_2d(config):
            _load("model").finish_block(self)

    return init


def _rotary_length(original: Any) -> Any:
    @functools.wraps(original)
    def get_rotary_seq_len(
        self: Any,
        inference_context: Any,
        transformer: Any,
        transformer_input: Any,
        transformer_config: Any,
        packed_seq_params: Any = None,
        **kwargs: Any,
    ) -> int:
        given = inference_context, transformer, transformer_input, transformer_config
        length = original(self, *given, packed_seq_params, **kwargs)
        # A later stage measures what it received, which is 1/X of the sequence.
        received = getattr(transformer, "input_tensor", None) is not None
        if _is_2d(transformer_config) and received and packed_seq_params is None:
            return length * getattr(transformer_config, "tp_x", 1)
        return length

    return get_rotary_seq_len


def _sends(original: Any) -> Any:
    # Every schedule ends up here, while the interleaved one works its shapes out inline.
    @functools.wraps(original)
    def communicate(*self: Any, tensor_shape: Any, **kwargs: Any) -> Any:
        config = self[0].config if self else kwargs["config"]
        if _is_2d(config):
            tensor_shape = _load("model").stage_shape(tensor_shape, config)
        return original(*self, tensor_shape=tensor_shape, **kwargs)

    return communicate


def _finalize(original: Any) -> Any:
    @functools.wraps(original)
    def finalize_model_grads(model: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.utils import get_model_config

        result = original(model, *args, **kwargs)
        if _is_2d(get_model_config(model[0])):
            _load("shards").sum_copies_gradients(model)
        return result

    return finalize_model_grads


def _gated_checkpoint(original: Any) -> Any:
    @functools.wraps(original)
    def apply_swiglu_sharded_factory(original_sh_ten: Any, *args: Any, **kwargs: Any) -> Any:
        factory = original(original_sh_ten, *args, **kwargs)
        return _load("shards").keep_column_cut(factory, original_sh_ten)

    return apply_swiglu_sharded_factory


def _target(path: str, wrap: Any, *parameters: str, **bounds: Any) -> Target:
    return Target(f"megatron.{path}", wrap, parameters=[*parameters, ...], shared=True, **bounds)


_P2P = "core.pipeline_parallel.p2p_communication"
_SENT = "tensor_send_next", "tensor_send_prev", "recv_prev", "recv_next", "tensor_shape"
_PARTS = "self", "config", "submodules"

PATCH = Patch(
    "tp_2d",
    "Trains a whole GPT with 2D tensor parallelism when config.tp_2d or --tp-2d asks for it.",
    [
        *flag_targets(*_FLAGS, then=_check_config),
        _target("training.arguments:validate_args", _validate_args, "args"),
        _target(
            "training.checkpointing:_load_base_checkpoint", _checkpoint_load, "load_dir", "args"
        ),
        _target(
            "core.transformer.transformer_config:TransformerConfig.__init__",
            _config_keywords,
            "self",
        ),
        _target(
            "core.transformer.attention:SelfAttention.__init__",
            functools.partial(_built_from, "attention_parts"),
            *_PARTS,
        ),
        _target(
            "core.transformer.mlp:MLP.__init__",
            functools.partial(_built_from, "mlp_parts"),
            *_PARTS,
        ),
        _target(
            "core.transformer.transformer_block:TransformerBlock.__init__", _block, "self", "config"
        ),
        _target(
            "core.models.common.embeddings.rotary_pos_embedding:RotaryEmbedding.get_rotary_seq_len",
            _rotary_length,
            *("self", "inference_context", "transformer", "transformer_input"),
            *("transformer_config", "packed_seq_params"),
        ),
        _target(f"{_P2P}:_communicate", _sends, *_SENT, "config", until="0.13"),
        _target(f"{_P2P}:P2PCommunicator._communicate", _sends, "self", *_SENT, since="0.14"),
        _target("core.distributed.finalize_model_grads:finalize_model_grads", _finalize, "model"),
        _target(
            "core.transformer.mlp:apply_swiglu_sharded_factory",
            _gated_checkpoint,
            "original_sh_ten",
        ),
    ],
)
