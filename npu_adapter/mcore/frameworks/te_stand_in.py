"""What a framework gets for ``import transformer_engine``."""

from __future__ import annotations

import contextlib
from abc import ABCMeta
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.te.installed import OFFERED_VERSION
from npu_adapter.translation.stand_ins import module


def transformer_engine() -> ModuleType:
    from megatron.core import utils
    from megatron.core.extensions import transformer_engine as extension

    optimizers = module(
        "transformer_engine.pytorch.optimizers",
        multi_tensor_applier=utils.local_multi_tensor_applier,
        multi_tensor_l2norm=utils.local_multi_tensor_l2_norm,
    )
    pytorch = module(
        "transformer_engine.pytorch",
        Linear=_base_class("Linear", extension.TELinear),
        LayerNormLinear=_base_class("LayerNormLinear", extension.TELayerNormColumnParallelLinear),
        GroupedLinear=_base_class("GroupedLinear", extension.TEGroupedLinear),
        LayerNorm=_base_class("LayerNorm"),
        TransformerLayer=_base_class("TransformerLayer"),
        ops=module("transformer_engine.pytorch.ops", Sequential=_base_class("ops.Sequential")),
        optimizers=optimizers,
        fp8_autocast=_fp8_autocast,
        fp8_model_init=_without_fp8,
    )
    return module("transformer_engine", __version__=str(OFFERED_VERSION), pytorch=pytorch)


def transformer_engine_torch() -> ModuleType:
    from npu_adapter.mcore.attention.partition import thd_get_partitioned_indices

    return module(
        "transformer_engine_torch", thd_get_partitioned_indices=thd_get_partitioned_indices
    )


def _base_class(name: str, *layers: type) -> type:
    """A class to derive from and to test against, of which `layers` count as subclasses."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{type(self).__name__} needs transformer_engine.pytorch.{name}, which runs only on "
            "NVIDIA cards. Use Megatron's layer specs, or the layers in "
            "megatron.core.extensions.transformer_engine."
        )

    base = ABCMeta(name, (nn.Module,), {"__init__": refuse})
    for layer in layers:
        base.register(layer)
    return base


def _without_fp8(enabled: bool = True, **recipe: Any) -> contextlib.nullcontext[None]:
    if enabled:
        raise UnsupportedError(
            "TransformerEngine's own FP8 contexts need NVIDIA's cards. On an A5, set fp8 and "
            "fp8_recipe in Megatron's config."
        )
    return contextlib.nullcontext()


def _fp8_autocast(enabled: bool = True, **recipe: Any) -> contextlib.AbstractContextManager[None]:
    """Frameworks keep single layers out of FP8 with it."""
    from npu_adapter.mcore.fp8.scope import entered

    _without_fp8(enabled)
    return entered(None)
