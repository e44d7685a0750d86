"""Reference: stock Megatron's `DSAttention` on the CPU, with torch's linears in its indexer."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.parity.test_sparse_attention import DENSE, sparse, train
from tests.support import gpt, sparse_attention
from tests.support.kernels import BF16, F32, needs_emulator
from tests.support.rank import device, megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of
from tests.support.runs import assert_same_run

pytestmark = [pytest.mark.megatron(since="0.16"), needs_emulator]

TOKENS, HIDDEN, TOP = 24, 32, 6
TOY = {"heads": 4, "head": 8, "rope": 4, "latent": 16, "dtype": F32}
REAL = {"heads": 32, "head": 128, "rope": 64, "latent": 512, "dtype": BF16}
SPARSE = {"dsa_indexer_use_sparse_loss": True}
SHARED = {"dsa_indexer_topk_freq": 2}
PACK, RAGGED = [8, 4, 12], [0, 1, 0, 9, 1, 1, 12, 0]
#: What needs `pack`, `cp` or a setting of GLM's came with 0.19.
CASES = {
    "dense loss": {},
    "sparse loss": {"config": SPARSE},
    "no loss": {"config": {"dsa_indexer_loss_coeff": 0.0}},
    "evaluation": {"training": False},
    "tp": {"tp": 2},
    "tp, sparse loss": {"tp": 2, "config": SPARSE},
    "shorter than the top-k": {"tokens": 5, "config": SPARSE},
    "two tokens": {"tokens": 2, "tp": 2},
    "an odd length, tp": {"tokens": 23, "tp": 2},
    "frozen indexer": {"frozen": "indexer"},
    "frozen base": {"frozen": "base", "config": SPARSE},
    "pack": {"pack": PACK},
    "padding, by token": {"pack": PACK, "real": 10, "config": {"calculate_per_token_loss": True}},
    "padding, sparse loss": {"pack": PACK, "real": 10, "config": SPARSE},
    "cp": {"cp": 2},
    "cp, pack": {"cp": 2, "pack": PACK, "config": SPARSE},
    "cp, pack, dense loss": {"cp": 2, "pack": PACK},
    "shared": {"config": SHARED, "pack": PACK},
    "shared, sparse loss": {"config": SHARED | SPARSE, "cp": 2},
    "shared, evaluation": {"config": SHARED, "pack": PACK, "training": False},
    "empty and one-token documents": {"pack": RAGGED, "config": SPARSE},
    "the same, tp, dense loss": {"pack": RAGGED, "tp": 2, "real": 10},
    "the same, shared": {"pack": RAGGED, "config": SHARED | SPARSE, "real": 10},
    "cp, an empty document": {"cp": 2, "pack": [4, 0, 20], "real": 7},
    "nothing but padding": {"pack": PACK, "real": 0, "tp": 2},
    "no relu": {"config": {"dsa_indexer_scoring_relu": False}},
}
EARLY = list(CASES)[:11]
ON_KERNELS = ["dense loss", "sparse loss", "tp, sparse loss", "cp, pack", "shared, sparse loss"]
ON_KERNELS += ["shorter than the top-k", "empty and one-token documents"]


def layers_of(sizes, case):
    from megatron.core.transformer import MLATransformerConfig, ModuleSpec, build_module
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.experimental_attention_variant import dsa

    config = MLATransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        num_attention_heads=sizes.heads,
        q_lora_rank=HIDDEN,
        kv_lora_rank=sizes.latent,
        qk_pos_emb_head_dim=sizes.rope,
        rope_type="rope",
        params_dtype=sizes.dtype,
        context_parallel_size=case.get("cp", 1),
        dsa_indexer_n_heads=16,
        dsa_indexer_head_dim=sizes.head,
        dsa_indexer_topk=TOP,
        **{"dsa_indexer_loss_coeff": 0.5, **case.get("config", {})},
    )
    sparse_attention.keep_the_weights_in_fp32(config)
    indexer = ModuleSpec(dsa.DSAIndexer, submodules=dsa.DSAIndexerSubmodules())
    spec = ModuleSpec(dsa.DSAttention, submodules=dsa.DSAttentionSubmodules(indexer))
    options = {"attn_mask_type": AttnMaskType.causal, "attention_type": "self"}
    options |= {"softmax_scale": sizes.head**-0.5, "cp_comm_type": "allgather", "config": config}
    spec = sparse_attention.on_local_layers(spec)
    count = 2 if "dsa_indexer_topk_freq" in case.get("config", {}) else 1
    torch.manual_seed(0)
    layers = [build_module(spec, layer_number=number + 1, **options) for number in range(count)]
    return torch.nn.ModuleList(layers).to(device()).train(case.get("training", True))


def inputs_of(sizes, case):
    """Each rank has numbers of its own, but for what tensor parallelism duplicates."""
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.enums import AttnMaskType

    tokens = case.get("tokens", TOKENS) // case.get("cp", 1)
    heads = sizes.heads // case.get("tp", 1)
    batch = 1 if "pack" in case else 2

    def numbers(*shape):
        return torch.randn(tokens, batch, *shape).to(device(), sizes.dtype)

    torch.manual_seed(0 if "tp" in case else dist.get_rank())
    inputs = {"x": numbers(HIDDEN), "qr": numbers(HIDDEN), "attention_mask": None, "value": None}
    if megatron_release() >= (0, 19):
        inputs["key"] = numbers(1, sizes.latent + sizes.rope)
    torch.manual_seed(7 + dist.get_rank())
    if megatron_release() >= (0, 19):
        inputs["query"] = numbers(heads, sizes.latent + sizes.rope) / 2
        inputs["up_v_weight"] = torch.randn(heads, 8, sizes.latent).to(device(), sizes.dtype)
    else:
        inputs |= {name: numbers(heads, sizes.head + sizes.rope) for name in ("query", "key")}
        inputs["value"] = numbers(heads, sizes.head)
    if "pack" in case:
        ends = torch.tensor([0, *case["pack"]]).cumsum(0).int().to(device())
        longest = {"max_seqlen_q": max(case["pack"]), "max_seqlen_kv": max(case["pack"])}
        packed = PackedSeqParams("thd", cu_seqlens_q=ends, cu_seqlens_kv=ends, **longest)
        if "real" in case:
            packed.real_token_mask_q = (torch.arange(tokens) % 12 < case["real"]).to(device())
        inputs["packed_seq_params"] = packed
    return inputs | {"attn_mask_type": AttnMaskType.causal}


def run(sizes, case):
    from megatron.core.transformer.experimental_attention_variant import dsa

    layers, inputs = layers_of(sizes, case), inputs_of(sizes, case)
    names = [
        name for name in ("query", "key", "value", "up_v_weight") if inputs.get(name) is not None
    ]
    leaves = [inputs[name].requires_grad_(case.get("frozen") != "base") for name in names]
    layers.requires_grad_(case.get("frozen") != "indexer")
    dsa.DSAIndexerLossLoggingHelper.tracker.clear()
    output = sum(layer(**inputs) for layer in layers)
    output.backward(torch.randn(output.shape).to(output))
    results = dict(zip(names, (leaf.grad for leaf in leaves), strict=True))
    results |= {name: parameter.grad for name, parameter in layers.named_parameters()}
    results |= {"output": output, "loss": dsa.DSAIndexerLossLoggingHelper.tracker.get("values")}
    return {name: x.detach().cpu() for name, x in results.items() if x is not None}


@contextlib.contextmanager
def with_a_small_top_k():
    """At their smallest top-k, the kernels would leave no key out of so few."""
    from npu_adapter.emulator.operators import dsa_limits
    from npu_adapter.ops.dsa_kernels import limits

    with mock.patch.object(limits, "COUNTS", [TOP]), mock.patch.object(dsa_limits, "COUNTS", [TOP]):
        yield


def run_all():
    from megatron.core import parallel_state

    if on_npu_side():
        import npu_adapter
        from npu_adapter.ops.fallback import fallbacks

        npu_adapter.undo("rope")  # It rounds less, which moves products across the indexer's ReLU.
        for fix in ("dsa_indexer_rope", "dsa_indexer_loss") * (megatron_release() < (0, 19)):
            npu_adapter.undo(fix)
    results, layout = {}, None
    names = list(CASES) if megatron_release() >= (0, 19) else EARLY
    for name in sorted(names, key=lambda n: (CASES[n].get("tp", 1), CASES[n].get("cp", 1))):
        case = CASES[name]
        if layout != (layout := (case.get("tp", 1), case.get("cp", 1))):
            parallel_state.destroy_model_parallel()
            gpt.start_megatron(layout[0], context_parallel_size=layout[1])
        for sizes in [TOY, REAL][: 1 + (name in ON_KERNELS)]:
            call = functools.partial(run, SimpleNamespace(**sizes), case)
            if not on_npu_side():
                results[name, sizes["dtype"]] = call()
                continue
            fallbacks.clear()
            with with_a_small_top_k():
                results[name, sizes["dtype"]] = call(), {name for name, _ in fallbacks}
    return results


@pytest.mark.feature("Sparse attention")
def test_outputs_losses_and_gradients_match_stock():
    wrong, is_absorbed = {}, release_of(installed_version()) >= (0, 19)
    for ours, stock in zip(on_npu(run_all, world=2), on_reference(run_all, world=2), strict=True):
        assert ours.keys() == stock.keys()
        for (name, dtype), (found, fallbacks) in ours.items():
            assert found.keys() == stock[name, dtype].keys(), name
            for part, wanted in stock[name, dtype].items():
                error = (found[part].float() - wanted).norm()
                if not error <= (2e-5 if dtype == F32 else 2e-2) * wanted.float().norm():
                    wrong[name, dtype, part] = float(error / wanted.float().norm())
            assert ("npu_lightning_indexer" in fallbacks) == (dtype == F32), name
            if dtype == BF16:
                # Without the layer around it, the dense loss meets only absorbed heads.
                on_kernels = ("dense" in name) != is_absorbed
                assert any("loss" in each for each in fallbacks) != on_kernels, (name, fallbacks)
                assert any("flash" in each for each in fallbacks) != is_absorbed, (name, fallbacks)
    assert not wrong


def train_and_count(job):
    from npu_adapter import emulator

    return train(job)[0], emulator.usage().launches.get("npu_lightning_indexer", 0)


@pytest.mark.feature("Sparse attention")
def test_with_every_key_a_model_trains_on_the_indexers_kernel_as_with_dense_attention():
    job = sparse(dsa_indexer_n_heads=16, dsa_indexer_head_dim=128, dsa_indexer_topk=1024)
    ((run, launches),) = on_npu(train_and_count, job)
    assert launches
    assert_same_run(run, on_reference(train, DENSE)[0][0], 1e-2, relative=True)
