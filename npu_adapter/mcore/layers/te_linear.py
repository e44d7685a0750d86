"""The linears of the TransformerEngine spec, on Megatron's own.

They keep TransformerEngine's class names, parameter names and order, and the attributes that weight
bridges and LoRA wrappers read.
"""

from __future__ import annotations

import contextlib
from abc import ABCMeta
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers, random
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers.extra_state import ExtraState
from npu_adapter.mcore.layers.initialization import initialize_shard, remember_marks, restore_marks
from npu_adapter.mcore.layers.norm import build_norm
from npu_adapter.mcore.layers.placement import placement
from npu_adapter.patching.in_call import swapped
from npu_adapter.torch_compat import parameter_slots


class _Split(ExtraState):
    """What TransformerEngine's tensor-parallel linears have beyond Megatron's."""

    _mode: str
    _axis: int
    weight: Any
    bias: Any
    config: Any
    is_expert: bool

    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        config = options.pop("config")
        with _created_as_placed(config):
            super().__init__(input_size, output_size, config=config, **options)  # type: ignore[call-arg]
        self.use_bias = self.bias is not None
        # With defer_embedding_wgrad_compute, Megatron's linear stores its input here, although
        # only the output layer's is ever used.
        self.embedding_activation_buffer: deque[Tensor] = deque(maxlen=0)
        if self.weight is None:
            raise UnsupportedError(
                f"{type(self).__name__} holds its own weight, as TransformerEngine's does. "
                "Use ColumnParallelLinear for skip_weight_param_allocation."
            )
        self.out_features, self.in_features = self.weight.shape
        self.tp_size = input_size * output_size // self.weight.numel()
        self._init_method, self._stride = options["init_method"], options.get("stride", 1)
        # Megatron marks a weight only while it initialises it, and loaders turn that off.
        if not hasattr(self.weight, "tensor_model_parallel"):
            layers.set_tensor_model_parallel_attributes(self.weight, True, self._axis, self._stride)
            if self.use_bias:
                nn.init.zeros_(self.bias)
        remember_marks(self)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        # Megatron 0.12's linears hold no group.
        group = getattr(self, "tp_group", None) or (
            parallel_state.get_expert_tensor_parallel_group()
            if self.is_expert
            else parallel_state.get_tensor_model_parallel_group()
        )
        initialize_shard(
            self.weight,
            self.config,
            self._init_method,
            group,
            self._axis,
            stride=self._stride,
            is_expert=self.is_expert,
        )
        if self.use_bias:
            nn.init.zeros_(self.bias)
        restore_marks(self)  # type: ignore[arg-type]

    @property
    def parallel_mode(self) -> str | None:
        """None where the caller does the communication. Overlapped shared experts set that."""
        return None if self.explicit_expert_comm else self._mode

    @parallel_mode.setter
    def parallel_mode(self, mode: str | None) -> None:
        self.explicit_expert_comm: bool = mode is None


class TEColumnParallelLinear(_Split, layers.ColumnParallelLinear):
    _mode, _axis = "column", 0


class TERowParallelLinear(_Split, layers.RowParallelLinear):
    _mode, _axis = "row", 1


class TELayerNormColumnParallelLinear(_Split, layers.ColumnParallelLinear):
    """A norm and then a column-parallel linear. The norm's parameters are ``layer_norm_*``."""

    _mode, _axis = "column", 0
    _norm: Any
    return_layernorm_output = False

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.eps, self.normalization = config.layernorm_epsilon, config.normalization
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        norm = build_norm(config, input_size, self.eps, **placement(config))
        # Not a child: its parameters would be listed under a second name.
        object.__setattr__(self, "_norm", norm)
        # The norm's come first: the distributed optimizer saves its state in this order.
        slots = parameter_slots(self)
        linear = dict(slots)
        slots.clear()
        slots.update(
            layer_norm_weight=norm.weight, layer_norm_bias=getattr(norm, "bias", None), **linear
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._current_norm().reset_parameters()

    def _current_norm(self) -> Any:
        # FSDP and load_state_dict(assign=True) put other parameters in place of ours.
        slots = parameter_slots(self._norm)
        for name in slots:
            slots[name] = getattr(self, f"layer_norm_{name}")
        return self._norm

    def forward(self, x: Tensor) -> tuple[Any, Tensor | None]:
        normed = self._current_norm()(x)
        output, bias = super().forward(normed)
        if not self.return_layernorm_output:
            return output, bias
        if bias is not None:
            raise UnsupportedError(
                "return_layernorm_output has no place for a bias that is returned apart. "
                "Build the layer with skip_bias_add=False, or without a bias."
            )
        return (output, normed), None


class TELinear(ExtraState, nn.Module, metaclass=ABCMeta):
    """A linear of which every tensor-parallel rank holds the whole."""

    parallel_mode = None
    tp_size = 1
    _tp_group: Any = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        **_: Any,  # Names of communication buffers, and groups that only a split layer needs.
    ) -> None:
        if parallel_mode not in ("duplicated", None) or is_expert:
            raise UnsupportedError(
                "TELinear supports only parallel_mode='duplicated', outside experts. "
                "Use TEColumnParallelLinear or TERowParallelLinear."
            )
        super().__init__()
        self.config, self.skip_bias_add, self.use_bias = config, skip_bias_add, bias
        self.in_features, self.out_features = input_size, output_size
        weight = torch.empty(output_size, input_size, **placement(config))
        self._init_method = init_method
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_zeros(output_size)) if bias else None
        for parameter in self.parameters():
            # With a share of the sequence each, ranks must sum their gradients.
            vars(parameter).update(
                allreduce=True,
                tensor_model_parallel=False,
                sequence_parallel=config.sequence_parallel,
            )
        remember_marks(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.config.perform_initialization and not self.weight.is_meta:
            on_host = self.config.use_cpu_initialization
            weight = torch.empty_like(self.weight, device="cpu" if on_host else None)
            with _same_on_every_rank(weight.device.type):
                self._init_method(weight)
            self.weight.detach().copy_(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        restore_marks(self)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        if not (self.config.gradient_accumulation_fusion and self.weight.requires_grad):
            return nn.functional.linear(x, self.weight, added), returned
        output = layers.linear_with_grad_accumulation_and_async_allreduce(
            x,
            self.weight,
            added,
            gradient_accumulation_fusion=True,
            allreduce_dgrad=False,
            sequence_parallel=False,
        )
        return output, returned

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        groups = {}
        if self._tp_group is not None:
            groups = {"tp_group": self._tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets, **groups)

    def backward_dw(self) -> None:
        """Nothing is left to do: the weight's gradient is never delayed."""

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


# As in Megatron's extension, whose users test for TELinear to find all three.
TELinear.register(TEColumnParallelLinear)
TELinear.register(TERowParallelLinear)


@contextlib.contextmanager
def _created_as_placed(config: Any) -> Iterator[None]:
    """Megatron's linears know the host and the device, but not the meta device."""
    if placement(config)["device"] != "meta":
        yield
        return
    # On its host route, upstream names no device.
    on_meta = {"use_cpu_initialization": True, "perform_initialization": False}
    with swapped(config, **on_meta), torch.device("meta"):
        yield


def _same_on_every_rank(device: str) -> contextlib.AbstractContextManager[Any]:
    tracker = random.get_cuda_rng_tracker()
    if device != "npu" or not tracker.is_initialized():
        return contextlib.nullcontext()
    return tracker.fork(random.get_data_parallel_rng_tracker_name())
