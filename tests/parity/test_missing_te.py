"""Reference: stock Megatron with the mended router of tests/support/stock_mends.py."""

import pytest
import torch

from tests.support import gpt
from tests.support.errors import error_of
from tests.support.gpt import start_megatron, train
from tests.support.moe import moe_job, stock_run
from tests.support.rank import device, megatron_release
from tests.support.ranks import on_npu


def test_moe_trains_as_upstream_does():
    torch.testing.assert_close(on_npu(train, moe_job())[0], stock_run(), rtol=0, atol=1e-4)


def recomputed_gradient():
    from megatron.core.tensor_parallel.random import CheckpointWithoutOutput

    x = torch.arange(3.0, device=device()).requires_grad_()
    checkpoint = CheckpointWithoutOutput()
    result = checkpoint.checkpoint(torch.square, x).square().sum()
    checkpoint.discard_output_and_register_recompute(result)
    result.backward()
    return x.grad.tolist()


def mended_paths():
    from megatron.core.utils import is_te_min_version

    start_megatron()
    return is_te_min_version("1.0"), recomputed_gradient()


def test_the_version_test_and_recomputation_work():
    assert on_npu(mended_paths) == [(False, [0.0, 4.0, 32.0])]


def faults():
    from megatron.core.utils import is_te_min_version

    errors = (
        error_of(train, moe_job()),
        error_of(is_te_min_version, "1.0"),
        error_of(recomputed_gradient),
    )
    return megatron_release(), errors


def test_off_each_fault_is_back_in_the_releases_that_have_it():
    release, (router, version, recompute) = on_npu(faults, disable=["missing_te"])[0]
    assert ("te_general_gemm" in (router or "")) == ((0, 13) <= release <= (0, 16))
    assert (version is not None) == (release <= (0, 16))
    assert ("FP8GlobalStateManager" in (recompute or "")) == ((0, 13) <= release <= (0, 19))


def wide_logits():
    from megatron.core.tensor_parallel import ColumnParallelLinear

    start_megatron()
    config = gpt.transformer_config(gpt.Job(dtype=torch.bfloat16))
    settings = {"config": config, "init_method": torch.nn.init.normal_, "bias": False}
    linear = ColumnParallelLinear(32, 8, **settings, output_dtype=torch.float32).to(device())
    x = torch.randn(4, 2, 32).to(device(), torch.bfloat16).requires_grad_()
    logits, _ = linear(x)
    logits.mul_(1).sum().backward()  # The loss works on them in place.
    return logits.detach(), x.detach(), linear.weight.detach(), x.grad


@pytest.mark.megatron(since="0.20")
def test_logits_in_fp32_are_not_rounded_to_the_models_dtype():
    logits, x, weight, grad = on_npu(wide_logits)[0]
    torch.testing.assert_close(logits, (x.double() @ weight.double().t()).float())
    torch.testing.assert_close(grad, weight.float().sum(0).bfloat16().expand_as(x))


def sharded_gradients(fused):
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    start_megatron()
    config = gpt.transformer_config(gpt.Job(config={"gradient_accumulation_fusion": fused}))
    block = TransformerBlock(config, get_gpt_layer_with_transformer_engine_spec()).to(device())
    gpt.fill_weights(block)
    settings = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
    )
    model = FullyShardedDataParallel(config, settings, block)
    model.zero_grad_buffer()
    for seed in range(2):
        x = torch.randn(8, 2, 32, generator=torch.Generator().manual_seed(seed)).to(device())
        (model(x.requires_grad_(), None) * x).sum().backward()
    model.finish_grad_sync()
    return [p.grad.to_local().clone() for p in model.parameters()]


@pytest.mark.megatron(since="0.15")  # That of 0.14 needs an older torch's device meshes.
@pytest.mark.deterministic
def test_megatrons_fsdp_takes_a_model_that_was_built_to_fuse_its_gradients():
    fused, plain = on_npu(sharded_gradients, True), on_npu(sharded_gradients, False)
    torch.testing.assert_close(fused[0], plain[0], rtol=0, atol=0)
    assert all(grad.any() for grad in plain[0])
    assert fused.output.count("--gradient-accumulation-fusion") == 1


def device_for_a_layer():
    from megatron.core.extensions.transformer_engine import _get_extra_te_kwargs
    from megatron.core.transformer import TransformerConfig

    shape = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1}
    configs = (TransformerConfig(**shape, use_cpu_initialization=flag) for flag in (False, True))
    return [torch.empty(1, device=_get_extra_te_kwargs(c)["device"]).device.type for c in configs]


@pytest.mark.megatron(since="0.16")
def test_a_layer_is_told_its_device():
    assert on_npu(device_for_a_layer, init=False) == [["npu", "cpu"]]
