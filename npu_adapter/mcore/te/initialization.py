"""What a layer's constructor and its ``reset_parameters`` share.

Megatron-FSDP materialises a module that was born on the meta device with ``to_empty``, which makes
new parameters without their attributes, and then calls ``reset_parameters``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from npu_adapter.torch_compat import AfterConversion


def remember_marks(module: nn.Module) -> None:
    """Marks are the attributes, such as ``allreduce``, that Megatron reads from a parameter."""
    parameters = module.named_parameters(recurse=False)
    vars(module)["_marks"] = {name: dict(vars(parameter)) for name, parameter in parameters}


def restore_marks(module: nn.Module) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        for mark, value in vars(module).get("_marks", {}).get(name, {}).items():
            vars(parameter).setdefault(mark, value)


class KeepsMarks(AfterConversion):
    """Restores them also where a loader follows ``to_empty``. Put it before the module."""

    def after_conversion(self) -> None:
        restore_marks(self)  # type: ignore[arg-type]


def initialize_shard(
    weight: Tensor,
    config: Any,
    init_method: Callable[[Tensor], Any],
    group: Any,
    dim: int,
    *,
    stride: int = 1,
    is_expert: bool,
) -> None:
    """Draw this rank's part of a weight that `group` splits along `dim`, as Megatron does."""
    from megatron.core.tensor_parallel import layers

    if weight.is_meta or not config.perform_initialization:
        return
    unmarked = weight.detach()  # Megatron refuses to mark a tensor twice.
    if not config.use_cpu_initialization:
        layers._initialize_affine_weight_gpu(unmarked, init_method, dim, is_expert=is_expert)
        return
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    whole = list(weight.shape)
    whole[dim] *= ranks
    share = {"rank": rank, "world_size": ranks}
    layers._initialize_affine_weight_cpu(
        unmarked, *whole, weight.shape[dim], dim, init_method, stride, **share
    )


class Placement(TypedDict):
    device: str
    dtype: torch.dtype


def placement(config: Any) -> Placement:
    """The device and dtype that TransformerEngine's layers get from this config."""
    device = "cpu" if config.use_cpu_initialization else "npu"
    if getattr(config, "init_model_with_meta_device", False):
        device = "meta"
    return {"device": device, "dtype": config.params_dtype}
