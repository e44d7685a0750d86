"""What all of TransformerEngine's linears have in common, and other packages read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from megatron.core import parallel_state
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.fp8 import saved_state
from npu_adapter.mcore.fp8.kept_weights import kept
from npu_adapter.mcore.fp8.scope import now
from npu_adapter.mcore.layers import delayed_wgrad
from npu_adapter.mcore.te.extra_state import KEY, ExtraState
from npu_adapter.mcore.te.initialization import KeepsMarks

InitMethod = Callable[[Tensor], Any]


class LinearBase(KeepsMarks, ExtraState):
    """Put it before the module among the base classes."""

    config: Any
    use_bias: bool
    skip_bias_add: bool

    # Weights stay in their precision, and we lack user buffers. A delayed weight gradient runs its
    # own hooks.
    fp8_calibration = primary_weights_in_fp8 = False
    ub_overlap_ag_fprop = ub_overlap_ag_dgrad = ub_overlap_rs_fprop = ub_overlap_rs_dgrad = False
    ub_bulk_dgrad = ub_bulk_wgrad = False
    delay_wgrad_compute = save_original_input = False
    symmetric_ar_type = None
    ub_name: str | None = None
    _is_first_microbatch = True

    @property
    def is_first_microbatch(self) -> bool:
        return self._is_first_microbatch

    @is_first_microbatch.setter
    def is_first_microbatch(self, is_first: bool) -> None:
        """Megatron's ``set_is_first_microbatch`` sets it, and a pass in FP8 clears it."""
        vars(self)["_is_first_microbatch"] = is_first
        if is_first:
            kept.announce(self)

    @functools.cached_property
    def disable_parameter_transpose_cache(self) -> bool:
        """FP8 weights are then quantized at each forward pass, and take no memory in between."""
        return self.config.disable_parameter_transpose_cache

    @property
    def fp8(self) -> bool:
        return now.recipe is not None

    @property
    def return_bias(self) -> bool:
        return self.use_bias and self.skip_bias_add

    te_return_bias = return_bias

    @property
    def apply_bias(self) -> bool:
        return self.use_bias and not self.skip_bias_add

    @property
    def fuse_wgrad_accumulation(self) -> bool:
        return self.config.gradient_accumulation_fusion

    def will_execute_quantized(self, is_context_quantized: bool) -> bool:
        return is_context_quantized

    def get_extra_state(self, matmul: int | None = None) -> Tensor | None:
        scales = saved_state.saved(self, matmul)
        return super().get_extra_state() if scales is None else scales

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        numbers = ["", *map(str, range(1, getattr(self, "num_gemms", 1)))]
        keys = [key for number in numbers if (key := prefix + KEY + number) in state]
        saved_state.load(self, [state[key] for key in keys])
        super()._load_from_state_dict(state, prefix, *args)

    def finish_init(self, quantization_config: Any) -> None:
        if quantization_config is not None:
            raise UnsupportedError("Quantized layers need TransformerEngine. Unset quant_recipe.")

    def need_backward_dw(self) -> bool:
        return False

    def backward_dw(self) -> None:
        """Megatron calls this for weight gradients that were put off."""
        delayed_wgrad.backward_dw(self)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Draw the first values. Parameters on the meta device move to the NPU for it."""
        if defer_init:
            return
        module = cast(nn.Module, self)
        if any(parameter.is_meta for parameter in module.parameters()):
            module.to_empty(device="npu")
        self._initialize()

    def _initialize(self) -> None:
        raise NotImplementedError


def with_replicas(metadata: dict[str, Any] | None) -> dict[str, Any]:
    """The metadata of ``sharded_state_dict``, in which the group of replicas is optional."""
    if metadata and metadata.get("dp_cp_group") is not None:
        return metadata
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {**(metadata or {}), "dp_cp_group": replicas}
