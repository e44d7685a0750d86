"""The linears of the TransformerEngine spec, on Megatron's own.

They keep TransformerEngine's class names, parameter names and order, and the attributes that weight
bridges and LoRA wrappers read.
"""

from __future__ import annotations

import contextlib
import functools
from abc import ABCMeta
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.tensor_parallel import layers, mappings, random
from megatron.core.utils import get_pg_rank
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.compat import make_sharded_tensors
from npu_adapter.mcore.fp8 import linear as fp8_linear
from npu_adapter.mcore.fp8.scope import now as fp8_now
from npu_adapter.mcore.layers.parameter_marks import COLUMN, ROW, mark_linear, mark_sharded
from npu_adapter.mcore.te.base import InitMethod, LinearBase, with_replicas
from npu_adapter.mcore.te.initialization import initialize_shard, placement, remember_marks
from npu_adapter.mcore.te.norm import build_norm
from npu_adapter.ops import released
from npu_adapter.patching.in_call import swapped
from npu_adapter.torch_compat import parameter_slots


class _Dense(LinearBase):
    weight_names, bias_names = ("weight",), ("bias",)


class _Split(_Dense):
    """What TransformerEngine's tensor-parallel linears have beyond Megatron's.

    `input_size` and `output_size` are the layer's, `in_features` and `out_features` this rank's.
    """

    _mode: str
    _axes: dict[str, int]
    weight: Any
    bias: Any
    tp_group: Any
    is_expert: bool

    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        config = options.pop("config")
        with _created_as_placed(config):
            super().__init__(input_size, output_size, config=config, **options)  # type: ignore[call-arg]
        self.use_bias, self.init_method = self.bias is not None, options["init_method"]
        self.stride, self.ub_name = options.get("stride", 1), options.get("tp_comm_buffer_name")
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
        self.tp_rank = get_pg_rank(self.tp_group)
        self._tp_group = self.tp_group
        mark_linear(self, self._axes, self.stride)
        if self.use_bias and not config.perform_initialization:
            nn.init.zeros_(self.bias)
        remember_marks(self)  # type: ignore[arg-type]

    def _initialize(self) -> None:
        how = self.config, self.init_method, self.tp_group, self._axes["weight"]
        initialize_shard(self.weight, *how, stride=self.stride, is_expert=self.is_expert)
        if self.use_bias:
            nn.init.zeros_(self.bias)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        inherited = super().sharded_state_dict  # type: ignore[misc]
        return inherited(prefix, sharded_offsets, with_replicas(metadata))

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = self._tp_group = tp_group

    @property
    def parallel_mode(self) -> str | None:
        """None where the caller does the communication. Overlapped shared experts set that."""
        return None if self.explicit_expert_comm else self._mode

    @parallel_mode.setter
    def parallel_mode(self, mode: str | None) -> None:
        self.explicit_expert_comm: bool = mode is None


class TEColumnParallelLinear(_Split, layers.ColumnParallelLinear):
    _mode, _axes = "column", COLUMN

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if fp8_now.recipe:
            return fp8_linear.column(self, x, *args, **kwargs)
        # The all-gather of sequence parallelism takes no strided view, and MLA passes one.
        return super().forward(x.contiguous(), *args, **kwargs)


class TERowParallelLinear(_Split, layers.RowParallelLinear):
    _mode, _axes = "row", ROW

    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, **options)
        # Where the caller communicates, Megatron's insists on this, even without a bias to add.
        self.skip_bias_add = self.skip_bias_add or not self.use_bias

    def forward(self, x: Tensor) -> Any:
        if fp8_now.recipe:
            return fp8_linear.row(self, x)
        return super().forward(x)  # Megatron's has another name for the argument.


class TELayerNormColumnParallelLinear(_Split, layers.ColumnParallelLinear):
    """A norm and then a column-parallel linear. The norm's parameters are ``layer_norm_*``."""

    _mode, _axes = "column", COLUMN
    _norm: Any
    return_layernorm_output = return_layernorm_output_gathered = False
    #: Frees the norm's result after the matmul, and redoes it in backward.
    recompute_norm = False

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
        remember_marks(self)

    @functools.cached_property
    def ub_overlap_ag_fprop(self) -> bool:  # type: ignore[override]
        """Megatron-Bridge's LoRA reads this. Were it false under the overlap, it would ask for the
        gathered norm output and then gather that again."""
        is_exempt = self.ub_name == "qkv" and self.config.tp_comm_overlap_disable_qkv
        return self.config.tp_comm_overlap and not is_exempt

    def _live_norm(self) -> Any:
        """FSDP and load_state_dict(assign=True) put other parameters in place of ours."""
        slots = parameter_slots(self._norm)
        for name in slots:
            slots[name] = getattr(self, f"layer_norm_{name}")
        vars(self._norm).update(eps=self.eps, zero_centered_gamma=self.zero_centered_gamma)
        return self._norm

    def _initialize(self) -> None:
        super()._initialize()
        self._live_norm().reset_parameters()

    def forward(self, x: Tensor) -> tuple[Any, ...]:
        norm = self._live_norm()
        linear: Any = (
            functools.partial(fp8_linear.column, self) if fp8_now.recipe else super().forward
        )
        # LoRA asks for the norm's result, and reads it after this returns.
        if self.recompute_norm and not self.return_layernorm_output and released.can_release(x):
            normed = released.recomputable(norm.forward, [x], norm)
            output, bias = linear(normed)
            released.release(normed, until=output)
            return output, bias
        normed = norm.forward(x)  # Global hooks are not to see a module of its own.
        is_scattered = self.sequence_parallel and not self.explicit_expert_comm
        if self.return_layernorm_output and self.return_layernorm_output_gathered and is_scattered:
            # One gather serves the linear and the caller. Each rank's gradient is a partial sum.
            normed = mappings.gather_from_sequence_parallel_region(
                normed, tensor_parallel_output_grad=True, group=self.tp_group
            )
            with swapped(self, explicit_expert_comm=True):
                output, bias = linear(normed)
        else:
            output, bias = linear(normed)
        if not self.return_layernorm_output:
            return output, bias
        # The two forms that Megatron's extension returns.
        return ((output, normed), None) if bias is None else (output, bias, normed)


class _ByParallelMode(ABCMeta):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        """``TELinear(parallel_mode="column")`` builds a TEColumnParallelLinear."""
        mode = options.get("parallel_mode")
        if cls is not TELinear or mode not in ("column", "row"):
            return super().__call__(*args, **options)
        for name in ("parallel_mode", "symmetric_ar_type", "gtp_remat_group", "gtp_replica_group"):
            options.pop(name, None)
        if mode == "column":
            return TEColumnParallelLinear(*args, gather_output=False, **options)
        options.pop("skip_weight_param_allocation", None)
        return TERowParallelLinear(*args, input_is_parallel=True, **options)


class TELinear(_Dense, nn.Module, metaclass=_ByParallelMode):
    """A linear of which every tensor-parallel rank holds the whole."""

    parallel_mode = tp_group = None
    tp_size, sequence_parallel = 1, False
    _tp_group: Any = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        **_: Any,  # Names of communication buffers, and groups that only a split layer needs.
    ) -> None:
        if parallel_mode not in ("duplicated", None):
            raise UnsupportedError(
                f"{type(self).__name__} does not support parallel_mode={parallel_mode!r}. "
                "Derive it from TEColumnParallelLinear or TERowParallelLinear."
            )
        super().__init__()
        self.config, self.skip_bias_add, self.use_bias = config, skip_bias_add, bias
        self.init_method, self.is_expert = init_method, is_expert
        self.expert_parallel = config.expert_model_parallel_size > 1
        self.in_features, self.out_features = input_size, output_size
        self.weight = nn.Parameter(torch.empty(output_size, input_size, **placement(config)))
        self.bias = nn.Parameter(self.weight.new_empty(output_size)) if bias else None
        self._initialize()
        ranks = config.expert_tensor_parallel_size if is_expert else None
        mark_sharded(self, {}, config, expert_ranks=ranks)
        remember_marks(self)

    def _initialize(self) -> None:
        if self.config.perform_initialization and not self.weight.is_meta:
            on_host = self.config.use_cpu_initialization
            weight = torch.empty_like(self.weight, device="cpu" if on_host else None)
            with _same_on_every_replica(weight.device.type, self.is_expert):
                self.init_method(weight)
            self.weight.detach().copy_(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if fp8_now.recipe:
            return fp8_linear.whole(self, x)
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
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors(state, prefix, None, sharded_offsets, metadata, self._tp_group)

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


def _same_on_every_replica(device: str, is_expert: bool) -> contextlib.AbstractContextManager[Any]:
    tracker = random.get_cuda_rng_tracker()
    if device != "npu" or not tracker.is_initialized():
        return contextlib.nullcontext()
    if is_expert:
        return tracker.fork(random.get_expert_parallel_rng_tracker_name())
    return tracker.fork(random.get_data_parallel_rng_tracker_name())
