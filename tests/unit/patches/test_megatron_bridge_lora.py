"""Megatron-Bridge's adapters, in a miniature. tests/frameworks runs the real ones.

Compared with the product of the whole factors, in plain torch.
"""

import importlib

import pytest
import torch
import torch.distributed as dist

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "megatron/bridge/__init__.py": "",
    "megatron/bridge/models/conversion/peft_bridge.py": """
        class MegatronPeftBridge:
            def build_adapter_conversion_tasks(self, megatron_model): ...
    """,
    "megatron/bridge/peft/utils.py": """
        import torch
        from megatron.core import parallel_state, tensor_parallel
        def pad_seq_to_mult(x, mult):
            return x.detach(), 0
        class ParallelLinearAdapter(torch.nn.Module):
            is_expert = base_linear_is_parallel = True
            def __init__(self, in_features, out_features, dim, config, is_row,
                         disable_tensor_parallel_comm=False):
                super().__init__()
                self.config, self.input_is_parallel = config, is_row
                self.tp_group = parallel_state.get_expert_tensor_parallel_group()
                self.ep_group = parallel_state.get_expert_model_parallel_group()
                how = dict(config=config, init_method=torch.nn.init.normal_, bias=False,
                           skip_bias_add=True, is_expert=True)
                row = tensor_parallel.RowParallelLinear
                column = tensor_parallel.ColumnParallelLinear
                self.linear_in = (row(in_features, dim, input_is_parallel=True, **how) if is_row
                                  else column(in_features, dim, gather_output=True, **how))
                self.linear_out = column(dim, out_features, gather_output=is_row, **how)
                self.activation = torch.nn.Identity()
            def _uses_grouped_expert_sharding(self):
                return True
            def forward(self, x):
                hidden, _ = self.linear_in(pad_seq_to_mult(x, 2)[0])
                return self.linear_out(self.activation(hidden))[0]
        class GroupedExpertLinearAdapter:
            def __init__(self, in_features, out_features, dim): ...
            def _gather_along_last_dim(self, tensor): ...
    """,
}


def build(tp, ep, etp, is_row=False):
    from megatron.bridge.peft.utils import ParallelLinearAdapter
    from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel

    sizes = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, **sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = ModelParallelConfig(tensor_model_parallel_size=tp, **sizes)
    return ParallelLinearAdapter(6, 10, 4, config, is_row)


def of_each_rank(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor.detach().contiguous())
    return parts


def split_and_whole(is_row):
    """The dispatcher sums a row-parallel layer's output, and a column-parallel one's gradient."""
    adapter, rank = build(2, 1, 2, is_row), dist.get_rank()
    a, b, axis = adapter.linear_in.weight, adapter.linear_out.weight, int(is_row)
    torch.manual_seed(0)
    x, of_y = torch.randn(5, 6).npu().requires_grad_(), torch.randn(5, 10).npu()
    y = adapter(x.chunk(2, 1)[rank].contiguous() if is_row else x)
    of_x, of_a, of_b = torch.autograd.grad(y, [x, a, b], of_y if is_row else of_y.chunk(2, 1)[rank])
    found = [sum(of_each_rank(y)) if is_row else torch.cat(of_each_rank(y), 1)]
    found += [sum(of_each_rank(of_x)), torch.cat(of_each_rank(of_a), axis)]
    found += [torch.cat(of_each_rank(of_b))]
    a, b = (torch.cat(of_each_rank(w), dim).requires_grad_() for w, dim in [(a, axis), (b, 0)])
    whole = x @ a.T @ b.T
    return found, [whole.detach(), *torch.autograd.grad(whole, [x, a, b], of_y)]


def layouts(folder):
    miniature.install_for("megatron_bridge_lora", folder, BRIDGE)
    importlib.import_module("megatron.bridge")
    shared, replicated = build(1, 2, 1).linear_in.weight, build(2, 1, 1).linear_in.weight
    marks = torch.equal(*of_each_rank(shared)), shared.shared, replicated.allreduce
    return marks, [split_and_whole(is_row) for is_row in (False, True)]


def test_an_experts_adapter_is_one_product_in_each_layout(tmp_path):
    for rank, (marks, pairs) in enumerate(on_npu(layouts, tmp_path, world=2)):
        assert marks == (True, rank > 0, False)
        for found, expected in pairs:
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def errors_of_dora(folder):
    miniature.install_for("megatron_bridge_lora", folder, BRIDGE)
    from megatron.bridge.models.conversion.peft_bridge import MegatronPeftBridge
    from megatron.bridge.peft.utils import ParallelLinearAdapter

    ParallelLinearAdapter.init_weight_magnitude = None
    export = MegatronPeftBridge().build_adapter_conversion_tasks
    return [error_of(build, 2, 1, 2, True), error_of(export, [build(2, 1, 2)])]


def test_dora_is_refused_on_row_parallel_shards_and_in_an_export(tmp_path):
    for on_rows, in_export in on_npu(errors_of_dora, tmp_path, world=2):
        assert "over one rank's shard" in on_rows
        assert "without its magnitudes" in in_export
