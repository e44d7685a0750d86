"""Puts `SlicedAdam` behind Megatron's precision-aware optimizer, and behind --swap-optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.optimizer.sliced_adam import DEFAULT_SLICES, MASTER, SlicedAdam
from npu_adapter.mcore.te.installed import has_transformer_engine
from npu_adapter.patching.in_call import Original, swapped

_PRECISION, _SWAP = "--use-precision-aware-optimizer", "--swap-optimizer"


def _is_ours(config: Any) -> bool:
    """The offloading optimizer takes the same flag, and so does a real TransformerEngine."""
    if not config.use_precision_aware_optimizer or config.optimizer_cpu_offload:
        return False
    return _is_swapped(config) or not has_transformer_engine()


def _is_swapped(config: Any) -> bool:
    return getattr(config, "swap_optimizer", False)


def check_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Megatron looks for TransformerEngine unless it offloads, and gives up the remainders."""
    if not _is_ours(self):
        return original(self, *args, **kwargs)
    _refuse_outside_changes(self, _SWAP if _is_swapped(self) else _PRECISION)
    kept = {k: v for k, v in vars(self).items() if k == "store_param_remainders"}
    with swapped(self, optimizer_cpu_offload=True, **kept):
        return original(self, *args, **kwargs)


def build(original: Original, config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import optimizer as module

    if config.optimizer_cpu_offload and config.use_precision_aware_optimizer:
        _refuse_outside_changes(model_chunks[0].config, "--optimizer-cpu-offload")
    if not _is_ours(config):
        return original(config, model_chunks, *args, **kwargs)
    _check_job(config, model_chunks)
    # With an FP8 recipe named, Megatron keeps fp32 masters itself, even where FP8 is off.
    config.fp8_recipe = None
    vars(config)["use_precision_aware_optimizer_no_fp8_or_ds_fp8"] = True
    remainders = getattr(config, "store_param_remainders", True) and config.bf16
    dtypes = {
        MASTER: torch.int16 if remainders else config.main_params_dtype,
        "exp_avg": config.exp_avg_dtype,
        "exp_avg_sq": config.exp_avg_sq_dtype,
    }

    def adam(params: Any, adam_w_mode: bool = True, **given: Any) -> SlicedAdam:
        settings = {name: given[name] for name in ("lr", "betas", "eps", "weight_decay")}
        return SlicedAdam(params, dtypes=dtypes, adam_w_mode=adam_w_mode, **settings)

    with swapped(module, Adam=adam, USING_PYTORCH_OPTIMIZER=False):
        built = original(config, model_chunks, *args, **kwargs)
    for param, shard in _half_shards(built):
        # --log-params-norm reads this, and leaves out a parameter for which it is None.
        param.main_param, param.main_param_sharded = shard, True
    return built


def reload_weights(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron would leave the old masters, and the next step would undo the load."""
    if not isinstance(self.optimizer, SlicedAdam) or _is_sharded(self.ddp_config):
        return original(self, *args, **kwargs)
    state_dict = args[0] if args else kwargs.get("state_dict")
    sources = state_dict and self._build_model_param_to_state_dict_param_map(state_dict)
    for param, shard in _half_shards(self):
        if sources:
            span = self._get_model_param_range_map(param)["param"]
            self.optimizer.set_wide(shard, MASTER, sources[param].view(-1)[span.start : span.end])
        elif self.optimizer.state.get(shard):
            self.optimizer.set_wide(shard, MASTER, shard)
    return None


def _half_shards(optimizer: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    groups = (getattr(optimizer, f"{kind}_float16_groups", []) for kind in ("model", "shard"))
    for params, shards in zip(*groups, strict=True):
        yield from zip(params, shards, strict=True)


def build_swapped(
    original: Original, config: Any, model_chunks: Any, *args: Any, **kwargs: Any
) -> Any:
    model_config = getattr(model_chunks[0], "config", None)
    if not _is_swapped(model_config):
        return original(config, model_chunks, *args, **kwargs)
    slices = _slices(model_config)
    check_swap(config)
    if not config.use_precision_aware_optimizer:
        # Whole fp32 masters, so that the steps are those of the same job without the flag.
        config.use_precision_aware_optimizer, config.store_param_remainders = True, False
    config.swap_optimizer = True
    built = original(config, model_chunks, *args, **kwargs)
    if built.optimizer is not None:
        built.optimizer.keep_on_host(slices)
    return built


# What cannot work.


def check_arguments(args: Any) -> None:
    if _is_swapped(args):
        _slices(args)
        check_swap(args)


def check_swap(settings: Any) -> None:
    if settings.optimizer != "adam" or not settings.use_distributed_optimizer:
        raise UnsupportedError(f"{_SWAP} needs --optimizer adam and --use-distributed-optimizer.")
    if settings.optimizer_cpu_offload:
        raise UnsupportedError(
            f"{_SWAP} steps on the NPU, and --optimizer-cpu-offload on the host. Give only one."
        )


def _slices(settings: Any) -> int:
    slices = getattr(settings, "swap_optimizer_times", DEFAULT_SLICES)
    if not isinstance(slices, int) or slices < 1:
        raise ValueError(f"--swap-optimizer-times is {slices!r}. Give a whole number above 0.")
    return slices


def _is_sharded(ddp_config: Any) -> bool:
    flags = ("use_megatron_fsdp", "use_custom_fsdp")
    return any(getattr(ddp_config, flag, False) for flag in flags)


def _refuse_outside_changes(settings: Any, flag: str) -> None:
    for field in ("qk_clip", "embedding_min_norm"):
        if getattr(settings, field, None):
            raise UnsupportedError(
                f"--{field.replace('_', '-')} rescales Megatron's fp32 master weights, and with "
                f"{flag} it has none. Give only one."
            )


def _check_job(config: Any, model_chunks: Any) -> None:
    flag = _SWAP if _is_swapped(config) else _PRECISION
    for settings in (config, model_chunks[0].config):
        _refuse_outside_changes(settings, flag)
    if not config.use_distributed_optimizer:
        raise UnsupportedError(f"{flag} needs --use-distributed-optimizer.")
    ddp_config = model_chunks[0].ddp_config
    if config.fp16 and not ddp_config.grad_reduce_in_fp32:
        raise UnsupportedError(
            f"{flag} unscales gradients in place, where those in fp16 would underflow. Add "
            "--accumulate-allreduce-grads-in-fp32."
        )
    if not _is_sharded(ddp_config):
        return
    if _is_swapped(config):
        raise UnsupportedError(f"Megatron-FSDP keeps the master weights itself. Remove {_SWAP}.")
    if not getattr(ddp_config, "megatron_fsdp_use_decoupled_grad", False):
        raise UnsupportedError(
            f"With {flag}, Megatron-FSDP clips gradients only from Megatron 0.18, and with "
            "megatron_fsdp_use_decoupled_grad. Use that, or remove the flag."
        )
    weights = getattr(ddp_config, "megatron_fsdp_main_params_dtype", torch.float32)
    if weights != torch.float32 or torch.float16 in (config.exp_avg_dtype, config.exp_avg_sq_dtype):
        raise UnsupportedError(
            f"Megatron-FSDP saves the optimizer's tensors as they are, so {flag} needs its main "
            "weights in fp32, and the moments in fp32 or bf16."
        )
