"""The linears of all local experts as one module, with TransformerEngine's names and interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import divide
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers.extra_state import KEY, ExtraState
from npu_adapter.mcore.layers.initialization import initialize_shard, remember_marks, restore_marks
from npu_adapter.mcore.layers.placement import placement
from npu_adapter.ops.grouped_matmul import grouped_matmul


class _GroupedLinear(ExtraState, nn.Module):
    """Holds `weight0`, `weight1`, ... The token dispatcher does all the communication."""

    split_dim: int
    saves_none = True

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        pg_collection: Any = None,
        num_virtual_experts: int = 0,
        **te_hints: Any,
    ) -> None:
        super().__init__()
        if num_virtual_experts:
            raise UnsupportedError(
                "Virtual experts need NVIDIA's kernels. Turn off moe_virtual_expert_load_balance."
            )
        self.config, self.num_gemms = config, num_gemms
        self.use_bias, self.skip_bias_add = bias, skip_bias_add
        self._groups, self._init_method = pg_collection, init_method
        self._tp_group = self._group("expt_tp", parallel_state.get_expert_tensor_parallel_group)
        for expert in range(num_gemms):
            weight = self._new_weight(output_size, input_size)
            self.register_parameter(f"weight{expert}", weight)
        for expert in range(num_gemms if bias else 0):
            zeros = nn.Parameter(weight.new_zeros(len(weight)))
            if self.split_dim == 0:
                layers.set_tensor_model_parallel_attributes(zeros, True, 0, 1)
            self.register_parameter(f"bias{expert}", zeros)
        is_dense_layout = (
            config.expert_model_parallel_size == 1
            and self._tp_group.size() == config.tensor_model_parallel_size
        )
        for parameter in self.parameters():
            # Megatron reduces the gradients of unmarked parameters over the dense replicas.
            vars(parameter)["allreduce"] = is_dense_layout
        remember_marks(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self._each("weight"):
            initialize_shard(
                weight,
                self.config,
                self._init_method,
                self._tp_group,
                self.split_dim,
                is_expert=True,
            )
        for bias in self._each("bias") if self.use_bias else ():
            nn.init.zeros_(bias)
        restore_marks(self)

    def _group(self, name: str, default: Callable[[], Any]) -> Any:
        return getattr(self._groups, name, None) or default()

    def _new_weight(self, rows: int, columns: int) -> nn.Parameter:
        shape = [rows, columns]
        shape[self.split_dim] = divide(shape[self.split_dim], self._tp_group.size())
        weight = nn.Parameter(torch.empty(shape, **placement(self.config)))
        layers.set_tensor_model_parallel_attributes(weight, True, self.split_dim, 1)
        return weight

    def _each(self, name: str) -> list[Tensor]:
        return [getattr(self, f"{name}{expert}") for expert in range(self.num_gemms)]

    def forward(self, x: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[Tensor] | None]:
        rows = x.reshape(-1, x.shape[-1])
        y = grouped_matmul(rows, [weight.mT for weight in self._each("weight")], m_splits)
        if self.use_bias and not self.skip_bias_add:
            expert_of_row = torch.repeat_interleave(torch.tensor(m_splits)).to(y.device)
            y = y + torch.stack(self._each("bias")).to(y.dtype).index_select(0, expert_of_row)
        biases = self._each("bias") if self.use_bias and self.skip_bias_add else None
        return y.view(*x.shape[:-1], y.shape[-1]), biases

    def backward_dw(self) -> None:
        """Megatron calls this for weight gradients that were put off. These never are."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Store each expert as a slice of one tensor, under the keys that SequentialMLP uses."""
        experts = self._group("ep", parallel_state.get_expert_model_parallel_group)
        replica = self._group("expt_dp", parallel_state.get_expert_data_parallel_group).rank()
        axes = {"weight": 0, "bias": 0} if self.split_dim == 0 else {"weight": 1}
        names = ["weight", "bias"] if self.use_bias else ["weight"]
        state = {}
        for local in range(self.num_gemms):
            index = experts.rank() * self.num_gemms + local
            place = (len(sharded_offsets), index, experts.size() * self.num_gemms)
            offsets, key_prefix = (*sharded_offsets, place), prefix
            if (metadata or {}).get("singleton_local_shards"):
                offsets, key_prefix = sharded_offsets, f"{index}.{prefix}"
            own = {name: getattr(self, f"{name}{local}") for name in names}
            shards = self._shard({**own, KEY: self.get_extra_state()}, axes, offsets, metadata)
            replace_prefix_for_sharding(shards, "", key_prefix)
            for name, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], replica)
                state[f"{prefix}{name}{local if local or name in names else ''}"] = shard
        return state

    def _shard(self, state: Any, axes: Any, offsets: Any, metadata: Any) -> dict[str, Any]:
        groups = {"tp_group": self._tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        if "tp_group" in make_sharded_tensors_for_checkpoint.__code__.co_varnames:
            return make_sharded_tensors_for_checkpoint(state, "", axes, offsets, **groups)
        # Before 0.16 it reads the global groups, which the experts' module has switched to theirs.
        return make_sharded_tensors_for_checkpoint(state, "", axes, offsets)


class TEColumnParallelGroupedLinear(_GroupedLinear):
    split_dim = 0


class TERowParallelGroupedLinear(_GroupedLinear):
    split_dim = 1
