"""Reference: stock Megatron's unfused permutation."""

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import train, transformer_config
from tests.support.moe import moe_job, operators_of, stock_run
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

KERNELS = {"npu::npu_moe_token_permute", "npu::npu_moe_token_unpermute"}


def there_and_back(dtype, uneven=False, weighted=False, padded=False):
    from megatron.core.transformer.moe.moe_utils import permute, unpermute

    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return torch.randint(-4, 5, shape, generator=generator).to(device(), dtype)

    # The last expert gets no token.
    chosen = torch.rand(12, 5, generator=generator).topk(3).indices
    routing_map = torch.zeros(12, 6, dtype=torch.bool).scatter(1, chosen, True)
    routing_map[0, chosen[0, 0]] = not uneven
    count, routing_map = int(routing_map.sum()), routing_map.to(device())
    tokens, probs = sample(12, 8).requires_grad_(), sample(12, 6).float().requires_grad_()
    rows, row_probs, index, *_ = permute(tokens, routing_map, probs, count, drop_and_pad=padded)
    back = unpermute(
        rows * sample(len(rows), 1),
        index,
        tokens.shape,
        probs if weighted else None,
        routing_map,
        drop_and_pad=padded,
    )
    ((back * sample(12, 8)).sum() + (row_probs * sample(len(rows))).sum()).backward()
    return rows, row_probs, back, tokens.grad, probs.grad


CASES = {
    "bf16": ((torch.bfloat16,), KERNELS),
    "weighted": ((torch.bfloat16, False, True), {"npu::npu_moe_token_permute"}),
    "fp32": ((torch.float32,), set()),
    "uneven": ((torch.bfloat16, True), set()),
    "padded": ((torch.bfloat16, False, False, True), set()),
}


def every_case():
    return {name: operators_of(there_and_back, *case) for name, (case, _) in CASES.items()}


def test_values_and_gradients_equal_upstreams():
    ours, upstream = on_npu(every_case), on_reference(every_case)
    for name, (_, kernels) in CASES.items():
        torch.testing.assert_close(ours[0][name][0], upstream[0][name][0], rtol=0, atol=0)
        assert ours[0][name][1] & KERNELS == kernels, name
    assert ours.output.count("different numbers of experts") == 1


@pytest.mark.feature("Token permutation on its kernels, in bf16")
@pytest.mark.parametrize(("dispatcher", "ep"), [("alltoall", 2), ("allgather", 1)])
def test_training_with_the_fusion_flag_matches_stock(dispatcher, ep):
    config = {"moe_token_dispatcher_type": dispatcher, "expert_model_parallel_size": ep}
    job = moe_job(torch.bfloat16, moe_permute_fusion=True, **config)
    ours, operators = on_npu(operators_of, train, job, world=ep)[0]
    assert operators >= KERNELS
    torch.testing.assert_close(ours, stock_run(torch.bfloat16), rtol=0.02, atol=0)


def ask_for_fusion():
    return error_of(transformer_config, moe_job(moe_permute_fusion=True))


def test_off_the_flag_is_refused():
    assert "fused" in on_npu(ask_for_fusion, disable=["token_permute"])[0]
