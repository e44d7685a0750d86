"""Reference: stock Megatron's unfused permutation."""

import pytest
import torch

from tests.support.gpt import Trainer, train, transformer_config
from tests.support.kernels import needs_emulator, unguarded
from tests.support.moe import moe_job, operators_of, stock_run
from tests.support.rank import device, megatron_release
from tests.support.ranks import on_npu, on_reference

BY_MAP, BY_INDEX = "npu::npu_moe_token_permute_with_routing_map", "npu::npu_moe_token_permute"
KERNELS = {BY_INDEX, "npu::npu_moe_token_unpermute"}
BF16, FP32 = torch.bfloat16, torch.float32


def there_and_back(dtype, probs_dtype, dropped=0, weighted=False, padded=False):
    from megatron.core.transformer.moe.moe_utils import permute, unpermute

    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return torch.randint(-4, 5, shape, generator=generator).to(device(), dtype)

    # The last expert gets no token.
    chosen = torch.rand(12, 5, generator=generator).topk(3).indices
    routing_map = torch.zeros(12, 6, dtype=torch.bool).scatter(1, chosen, True)
    routing_map.view(-1)[:dropped] = False
    if padded and megatron_release() < (0, 13):
        # That release takes it that each expert is filled to its capacity, as the router sees to.
        chosen = torch.rand(12, 6, generator=generator).topk(6, 0).indices
        routing_map = torch.zeros_like(routing_map).scatter(0, chosen, True)
    count, routing_map = int(routing_map.sum()), routing_map.to(device())
    tokens, probs = sample(12, 8).requires_grad_(), sample(12, 6).to(probs_dtype).requires_grad_()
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
    **{dtype: ((dtype, dtype), {BY_MAP, *KERNELS}) for dtype in (BF16, torch.float16, FP32)},
    "fp32 probabilities": ((BF16, FP32), KERNELS),
    "weighted": ((BF16, FP32, 9, True), KERNELS),
    "uneven": ((BF16, BF16, 9), KERNELS),
    "no row": ((BF16, BF16, 72), set()),
    "padded": ((BF16, FP32, 0, False, True), set()),
}


def every_case():
    return {name: operators_of(there_and_back, *case) for name, (case, _) in CASES.items()}


def every_case_and_an_old_cann():
    import torch_npu

    def lacking(*args, **kwargs):
        raise RuntimeError("aclnnMoeTokenPermuteWithRoutingMapGetWorkspaceSize not in libopapi.so")

    found = every_case()
    torch_npu.npu_moe_token_permute_with_routing_map = lacking
    return found, there_and_back(BF16, BF16)


@pytest.mark.deterministic
def test_values_and_gradients_equal_upstreams():
    results, upstream = on_npu(every_case_and_an_old_cann), on_reference(every_case)[0]
    ours, by_index = results[0]
    for name, (_, kernels) in CASES.items():
        torch.testing.assert_close(ours[name][0], upstream[name][0], rtol=0, atol=0)
        assert ours[name][1] & {BY_MAP, *KERNELS} == kernels, name
    torch.testing.assert_close(by_index, upstream[BF16][0], rtol=0, atol=0)
    assert "using plain torch" not in results.output


def what_backward_keeps():
    from megatron.core.transformer.moe.moe_utils import permute, unpermute

    tokens, kept = torch.ones(4, 8, device=device(), requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        for routes in torch.ones(4, 2), torch.ones(4, 2).tril():
            rows, _, index, *_ = permute(tokens, routes.bool().to(device()), None, routes.sum())
            unpermute(rows, index, tokens.shape)
    return {tensor.dtype for tensor in kept}


def test_no_row_is_kept_for_backward():
    assert on_npu(what_backward_keeps)[0] == {torch.bool, torch.int32}


DROPPING = {"moe_expert_capacity_factor": 0.75}
VARIANTS = {
    "alltoall": {},
    "flag": {"moe_permute_fusion": True},
    "fp32 router": {"moe_router_dtype": "fp32"},
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "dropping": {**DROPPING, "moe_token_drop_policy": "position"},
    "padding": {**DROPPING, "moe_pad_expert_input_to_capacity": True},
}


@unguarded
def one_layer_in_every_variant(job, patched):
    """The output and the gradients of two micro-batches, and what they took."""
    from megatron.core import parallel_state

    from npu_adapter import emulator

    # As jobs do by default. Otherwise Megatron's router indexes in a way that needs the AI CPU.
    torch.use_deterministic_algorithms(False)

    def run(config, hook=None):
        trainer = Trainer(job.but(config={**job.config, **config}))
        layer = trainer.gpt.decoder.layers[0].mlp
        if hook:
            hook(layer)
        generator = torch.Generator().manual_seed(torch.distributed.get_rank())
        x = torch.randn(32, 1, 32, generator=generator).to(device(), BF16).requires_grad_()
        emulator.reset_usage()
        for _ in range(2):
            y = layer(x)[0]
            y.backward(x.detach())
        usage = emulator.usage()
        parallel_state.destroy_model_parallel()
        return [y, x.grad, *(p.main_grad for p in layer.parameters())], usage

    def mute_the_first_expert(layer):
        def mute(_, inputs):
            rows, counts, _ = inputs
            rows[: counts[0]] = 0

        layer.experts.register_forward_pre_hook(mute)

    def run_the_experts_by_hand(layer):
        def compute(rows, probs):
            y, bias = layer.experts(*layer.token_dispatcher.dispatch_postprocess(rows, probs))
            return layer.token_dispatcher.combine_preprocess(y), bias

        layer.routed_experts_compute = compute

    variants = {name: config for name, config in VARIANTS.items() if patched or name != "flag"}
    found = {name: run(config) for name, config in variants.items()}
    found["hooked"] = run({}, mute_the_first_expert)
    found["hooked, allgather"] = run(VARIANTS["allgather"], mute_the_first_expert)
    found["by hand"] = run({}, run_the_experts_by_hand)
    return found if patched else {name: tensors for name, (tensors, _) in found.items()}


@needs_emulator
@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize("ep", [1, 2])
def test_a_layer_waits_once_sorts_on_the_ai_core_and_adds_all_experts_at_once(ep):
    config = {"moe_grouped_gemm": True, "gradient_accumulation_fusion": True, "num_layers": 1}
    job = moe_job(BF16, "te", num_moe_experts=8, expert_model_parallel_size=ep, **config)
    upstream = on_npu(one_layer_in_every_variant, job, False, world=ep, disable=["token_permute"])
    patched = on_npu(one_layer_in_every_variant, job, True, world=ep)
    for on, off in zip(patched, upstream, strict=True):
        for name, (found, usage) in on.items():
            # Upstream sums a token's rows in bf16, and the kernel in fp32.
            for ours, theirs in zip(found, off.get(name, off["alltoall"]), strict=True):
                assert (ours - theirs).norm() <= 2**-7 * theirs.norm(), name
            assert usage.syncs.total() == (0 if name == "padding" else 2), (name, usage.syncs)
            assert not usage.ai_cpu, name
            assert usage.launches["npu_grouped_matmul_add_"] == 2 * 2, name


@pytest.mark.feature("Token permutation on its kernels, in bf16")
@pytest.mark.parametrize(("dispatcher", "ep"), [("alltoall", 2), ("allgather", 1)])
def test_training_with_the_fusion_flag_matches_stock(dispatcher, ep):
    config = {"moe_token_dispatcher_type": dispatcher, "expert_model_parallel_size": ep}
    job = moe_job(torch.bfloat16, moe_permute_fusion=True, **config)
    ours, operators = on_npu(operators_of, train, job, world=ep)[0]
    assert operators >= KERNELS
    torch.testing.assert_close(ours, stock_run(torch.bfloat16), rtol=0.02, atol=0)


def fuses():
    return transformer_config(moe_job(moe_permute_fusion=True)).moe_permute_fusion


def test_off_the_flag_is_dropped_with_a_notice():
    results = on_npu(fuses, disable=["token_permute"])
    assert results == [False] and "NPU_ADAPTER_DISABLE=token_permute" in results.output
