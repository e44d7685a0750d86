"""The linears of all local experts as one module, with TransformerEngine's names and interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.utils import divide
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.compat import make_sharded_tensors
from npu_adapter.mcore.fp8 import linear as fp8_linear
from npu_adapter.mcore.fp8.scope import now as fp8_now
from npu_adapter.mcore.layers import delayed_wgrad, late_wgrad
from npu_adapter.mcore.layers.parameter_marks import COLUMN, ROW, mark_sharded
from npu_adapter.mcore.main_grad import experts_accumulate, placeholders, with_main_grad
from npu_adapter.mcore.te.base import InitMethod, LinearBase
from npu_adapter.mcore.te.extra_state import KEY
from npu_adapter.mcore.te.initialization import initialize_shard, placement, remember_marks
from npu_adapter.ops.expert_bias import add_expert_bias
from npu_adapter.ops.grad_accumulation import accumulate_grouped
from npu_adapter.ops.grouped_matmul import grouped_matmul, weight_gradients

_AXES: dict[str | None, dict[str, int]] = {"column": COLUMN, "row": ROW, None: {}}
# So many half-precision values are copied in about the time that the host needs for one launch.
_WORTH_A_LAUNCH = 2**22


class TEGroupedLinear(LinearBase, nn.Module):
    """Holds `weight0`, `bias0`, `weight1`, ... The token dispatcher does all the communication.

    `input_size` and `output_size` are an expert's, `in_features` and `out_features` this rank's.
    """

    saves_none = True
    single_grouped_weight = single_grouped_bias = False
    ub_overlap_ag = ub_overlap_rs = False
    # As TransformerEngine, which is never told of a group whose traffic the dispatcher handles.
    tp_size, sequence_parallel = 1, False

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        tp_comm_buffer_name: str | None = None,
        pg_collection: Any = None,
        tp_group: Any = None,  # Its name until 0.15.
        num_virtual_experts: int = 0,
        **te_hints: Any,
    ) -> None:
        super().__init__()
        if num_virtual_experts:
            raise UnsupportedError(
                "Virtual experts need NVIDIA's kernels. Turn off moe_virtual_expert_load_balance."
            )
        if parallel_mode not in _AXES:
            raise ValueError(f"parallel_mode is {parallel_mode!r}. Choose 'column', 'row' or None.")
        self.config, self.num_gemms, self.init_method = config, num_gemms, init_method
        self.use_bias, self.skip_bias_add = bias, skip_bias_add
        self.ub_name, self.params_dtype = tp_comm_buffer_name, config.params_dtype
        self._pg_collection = pg_collection
        self._tp_group = tp_group or self._group(
            "expt_tp", parallel_state.get_expert_tensor_parallel_group
        )
        self.is_expert, self.expert_parallel = True, config.expert_model_parallel_size > 1
        self.explicit_expert_comm = self._tp_group.size() > 1 or self.expert_parallel
        self.parallel_mode = None if self.explicit_expert_comm else parallel_mode
        self.tp_group = None if self.explicit_expert_comm else self._tp_group

        self._axes = _AXES[parallel_mode]
        self._split_dim = self._axes.get("weight")
        self.input_size, self.output_size = input_size, output_size
        shape = [output_size, input_size]
        if self._split_dim is not None:
            shape[self._split_dim] = divide(shape[self._split_dim], self._tp_group.size())
        self.out_features, self.in_features = shape
        self._create_parameters()
        remember_marks(self)
        self._initialize()

    def _group(self, name: str, default: Callable[[], Any]) -> Any:
        return getattr(self._pg_collection, name, None) or default()

    def _create_parameters(self) -> None:
        """In TransformerEngine's order, which is that of the distributed optimizer's state."""
        where, axes = placement(self.config), {}
        for expert in range(self.num_gemms):
            weight = torch.empty(self.out_features, self.in_features, **where)
            self.register_parameter(f"weight{expert}", nn.Parameter(weight))
            if self.use_bias:
                bias = torch.empty(self.out_features, **where)
                self.register_parameter(f"bias{expert}", nn.Parameter(bias))
            axes.update({f"{name}{expert}": axis for name, axis in self._axes.items()})
        mark_sharded(self, axes, self.config, expert_ranks=self._tp_group.size())
        for index, parameter in enumerate(self.parameters() if self.use_bias else ()):
            # By this the expert_order patch finds the parameters that change places.
            vars(parameter)["grouped_index"] = index

    def _initialize(self) -> None:
        for weight in self._each("weight"):
            group, dim = (None, 0) if self._split_dim is None else (self._tp_group, self._split_dim)
            initialize_shard(weight, self.config, self.init_method, group, dim, is_expert=True)
        for bias in self._each("bias") if self.use_bias else ():
            nn.init.zeros_(bias)

    def _each(self, name: str) -> list[Any]:
        return list(map(functools.partial(getattr, self), _names(name, self.num_gemms)))

    def forward(
        self, x: Tensor, m_splits: Sequence[int] | Tensor
    ) -> tuple[Tensor, list[Tensor] | None]:
        counts = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
        rows = x.reshape(-1, x.shape[-1])
        weights = self._each("weight")
        transposes = map(attrgetter("mT"), map(methodcaller("detach"), weights))
        if fp8_now.recipe:
            y = fp8_linear.product(self, rows, weights, counts)
        elif late := late_wgrad.planned.get(tuple(map(id, weights))):
            y = grouped_matmul(rows, list(transposes), counts)
            adds = experts_accumulate(self.config, weights)
            how = functools.partial(self._accumulate if adds else self._gradients, weights)
            y = late.attach(y, rows, tuple(counts), how, adds)
        elif delayed_wgrad.is_delayed(self, rows, weights):
            y = grouped_matmul(rows, list(transposes), counts)
            gradients = functools.partial(self._gradients, weights, tuple(counts))
            y = delayed_wgrad.with_delayed(y, rows, self, weights, gradients)
        elif experts_accumulate(self.config, weights):
            y = grouped_matmul(rows, list(transposes), counts)
            add = functools.partial(self._accumulate, weights, tuple(counts))
            y = with_main_grad(y, rows, weights, add)
        else:
            y = grouped_matmul(rows, [weight.mT for weight in weights], counts)
        biases = self._each("bias") if self.use_bias else None
        if biases and not self.skip_bias_add:
            y = add_expert_bias(y, biases, counts)
        return y.view(*x.shape[:-1], y.shape[-1]), biases if self.skip_bias_add else None

    def _accumulate(
        self, weights: Sequence[Any], counts: Sequence[int], x: Tensor, grad_output: Tensor
    ) -> None:
        """Add one micro-batch's weight gradients to ``main_grad``."""
        totals = list(map(attrgetter("main_grad"), weights))
        is_small = x.numel() + grad_output.numel() <= _WORTH_A_LAUNCH * len(totals)
        if is_small and x.dtype != totals[0].dtype and _lie_in_reverse(totals):
            # The kernel walks forward through rows and gradients alike, in one launch.
            x, grad_output = [torch.cat(t.split(list(counts))[::-1]) for t in (x, grad_output)]
            totals, counts = totals[::-1], counts[::-1]
        accumulate_grouped(x, grad_output, totals, counts)

    def _gradients(
        self, weights: Sequence[Any], counts: Sequence[int], x: Tensor, grad_output: Tensor
    ) -> Sequence[Tensor]:
        """What autograd is to get for the weights, once their gradients are asked for."""
        if experts_accumulate(self.config, weights):
            self._accumulate(weights, counts, x, grad_output)
            return placeholders(weights)
        return weight_gradients(grad_output, x, tuple(counts)).unbind()

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.use_bias}"
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """With moe_single_grouped_weight, a GPU job saves all experts as one tensor."""
        for key in (f"{prefix}weight", f"{prefix}bias"):
            if key in state and f"{key}0" not in state:
                parts = self._split_grouped_checkpoint_tensor(state.pop(key), key)
                state.update({f"{key}{expert}": part for expert, part in enumerate(parts)})
        super()._load_from_state_dict(state, prefix, *args)

    def _split_grouped_checkpoint_tensor(self, tensor: Tensor, checkpoint_key: str) -> list[Tensor]:
        """Megatron's optimizer calls this too, when it reloads its master weights."""
        shape = self._each("bias" if checkpoint_key.endswith("bias") else "weight")[0].shape
        if tensor.shape not in ((self.num_gemms, *shape), (self.num_gemms * shape[0], *shape[1:])):
            raise ValueError(
                f"{checkpoint_key} has the shape {list(tensor.shape)}, which is not that of "
                f"{self.num_gemms} experts of {list(shape)}."
            )
        return list(tensor.reshape(self.num_gemms, *shape).unbind())

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        experts = range(self.num_gemms)
        axes = {f"{e}.{name}": axis for e in experts for name, axis in self._axes.items()}
        return self._sharded_state_dict_grouped(axes, prefix, sharded_offsets, metadata)

    def _sharded_state_dict_grouped(
        self,
        tp_axis_map: Mapping[str, Any] | None,
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: Any = None,
    ) -> dict[str, Any]:
        """Store each expert as a slice of one tensor, under the keys that SequentialMLP uses.

        `tp_axis_map` gives the axis along which, say, "0.weight" is split.
        """
        experts = self._group("ep", parallel_state.get_expert_model_parallel_group)
        replica = self._group("expt_dp", parallel_state.get_expert_data_parallel_group).rank()
        names = ["weight", "bias"] if self.use_bias else ["weight"]
        split = tp_axis_map or {}
        state = {}
        for local in range(self.num_gemms):
            index = experts.rank() * self.num_gemms + local
            place = (len(sharded_offsets), index, experts.size() * self.num_gemms)
            offsets, key_prefix = (*sharded_offsets, place), prefix
            if (metadata or {}).get("singleton_local_shards"):
                offsets, key_prefix = sharded_offsets, f"{index}.{prefix}"
            own = {name: getattr(self, f"{name}{local}") for name in names}
            axes = {name: split[key] for name in names if (key := f"{local}.{name}") in split}
            own[KEY] = self.get_extra_state(local)
            # Where it reads the global groups, the experts' module has switched those to theirs.
            shards = make_sharded_tensors(own, "", axes, offsets, metadata, self._tp_group)
            replace_prefix_for_sharding(shards, "", key_prefix)
            for name, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], replica)
                state[f"{prefix}{name}{local if local or name in names else ''}"] = shard
        return state


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    # Its own, since mcore-bridge replaces that of the base with one that splits nothing.
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, parallel_mode="column", **kwargs)


class TERowParallelGroupedLinear(TEGroupedLinear):
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, parallel_mode="row", **kwargs)


@functools.cache
def _names(kind: str, experts: int) -> tuple[str, ...]:
    return tuple(f"{kind}{expert}" for expert in range(experts))


def _lie_in_reverse(gradients: Sequence[Tensor]) -> bool:
    """As in Megatron's buffer, without biases between them. Two are not worth two copies."""
    if len(gradients) <= 2:
        return False
    first, second = gradients[:2]
    return first.storage_offset() == second.storage_offset() + second.numel()
