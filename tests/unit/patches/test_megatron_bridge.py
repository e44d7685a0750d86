"""Megatron-Bridge, in a miniature. tests/frameworks runs the real one.

Compared with plain torch.
"""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support import gpt, miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "megatron/bridge/__init__.py": """
        from importlib.metadata import version
        import transformer_engine.pytorch as te
        import transformer_engine_torch as tex
        from transformer_engine.pytorch.optimizers import multi_tensor_applier, multi_tensor_l2norm
        te_version = version("transformer-engine")
        class Adapter(te.Linear):
            branches: te.ops.Sequential
    """,
    "megatron/bridge/peft/utils.py": """
        class GroupedExpertLinearAdapter:
            def _can_use_grouped_mm(self, x):
                return False
            def _forward_grouped_projection(self, x, *, weight, m_splits, offs=None):
                raise NotImplementedError
        class ParallelLinearAdapter:
            def _register_shared_expert_grad_sync_hooks(self):
                self.linear_in.weight.register_hook(self.seen.append)
    """,
    "megatron/bridge/models/conversion/param_mapping.py": """
        class AutoMapping:
            def _detect_parallelism_type(self, module):
                return "replicated"
    """,
    "megatron/bridge/training/gpt_step.py": "from megatron.core.utils import is_te_min_version",
    "megatron/bridge/training/pretrain.py": """
        from nvidia_resiliency_ext.inprocess import CallWrapper
        wrapper: CallWrapper | None
    """,
    "megatron/bridge/training/initialize.py": """
        def _initialize_tp_communicators(model_config, micro_batch_size):
            from transformer_engine.pytorch import module
    """,
}


def start(folder):
    miniature.install_for("megatron_bridge", folder, BRIDGE)
    return importlib.import_module("megatron.bridge")


def stand_in(folder):
    bridge = start(folder)
    from megatron.bridge.training import gpt_step, initialize, pretrain  # noqa: F401
    from megatron.core.extensions import transformer_engine as extension

    te = bridge.te
    assert issubclass(extension.TERowParallelLinear, te.Linear)
    assert issubclass(extension.TELayerNormColumnParallelLinear, te.LayerNormLinear)
    assert issubclass(extension.TERowParallelGroupedLinear, te.GroupedLinear)
    assert not issubclass(extension.TELayerNormColumnParallelLinear, te.Linear)
    assert gpt_step.is_te_min_version("1.10.0") and bridge.te_version >= "1.5"
    initialize._initialize_tp_communicators(None, 1)
    tensors = [[torch.tensor([3.0], device="npu"), torch.tensor([4.0], device="npu")]]
    norm, _ = bridge.multi_tensor_applier(bridge.multi_tensor_l2norm, None, tensors, False)
    return {
        "norm": norm.item(),
        "held": bridge.tex.thd_get_partitioned_indices(torch.tensor([0, 4, 8]), 8, 2, 0).tolist(),
        "fakes": [name for name in sys.modules if name.startswith("transformer_engine")],
    }, error_of(bridge.Adapter, 4, 4)


def test_the_stand_in_does_the_job_or_raises(tmp_path):
    ((found, error),) = on_npu(stand_in, tmp_path, init=False)
    assert found == {"norm": 5.0, "held": [0, 3, 4, 7], "fakes": []}
    assert "Adapter needs transformer_engine.pytorch.Linear" in error


def without_the_patch(folder):
    import npu_adapter

    npu_adapter.undo("megatron_bridge")
    return error_of(start, folder)


def test_off_it_needs_transformer_engine(tmp_path):
    assert "transformer_engine" in on_npu(without_the_patch, tmp_path, init=False)[0]


def adapters(folder):
    start(folder)
    from megatron.bridge.peft import utils
    from megatron.core.tensor_parallel import ColumnParallelLinear

    counts = [3, 1, 4]
    x = torch.randn(8, 16, device="npu", requires_grad=True)
    weight = torch.randn(3, 4, 16, device="npu", requires_grad=True)
    each = utils.GroupedExpertLinearAdapter()
    each.linear_in = SimpleNamespace(weight=weight)
    assert each._can_use_grouped_mm(x)
    found, expected = (
        [y.detach(), *torch.autograd.grad(y.square().sum(), [x, weight])]
        for y in (
            each._forward_grouped_projection(x, weight=weight, m_splits=counts),
            torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weight, strict=True)]),
        )
    )

    gpt.start_megatron()
    config = gpt.transformer_config(gpt.Job(config={"gradient_accumulation_fusion": True}))
    linear = ColumnParallelLinear(16, 4, config=config, init_method=config.init_method)
    linear.weight.main_grad = torch.zeros_like(linear.weight)
    linear.weight.grad_added_to_main_grad = False
    shared = utils.ParallelLinearAdapter()
    shared.linear_in, shared.linear_out, shared.seen = linear, SimpleNamespace(), []
    shared._register_shared_expert_grad_sync_hooks()
    linear(x[:, None])[0].sum().backward()
    return [*found, *shared.seen], [*expected, x.detach().sum(0).expand(4, 16)]


def test_expert_adapters_get_the_right_gradients(tmp_path):
    ((found, expected),) = on_npu(adapters, tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def split_of_each_linear(folder):
    start(folder)
    from megatron.bridge.models.conversion.param_mapping import AutoMapping

    model = gpt.Trainer(gpt.Job(tp=2, config={"tp_2d": True, "tp_x": 1, "tp_y": 2})).gpt
    detect = AutoMapping()._detect_parallelism_type
    return detect(model.output_layer), error_of(detect, model.decoder.final_layernorm)


def test_a_2d_layer_is_not_taken_for_a_replicated_one(tmp_path):
    other, error = on_npu(split_of_each_linear, tmp_path, world=2)[0]
    assert other == "replicated" and "Convert with tp_2d off" in error
