"""Megatron-Bridge through its own API, after a plain ``import npu_adapter``.

Reference: transformers on the CPU, with LoRA written out in plain torch.
"""

import shutil
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.frameworks.verl import bridge_jobs as jobs
from tests.frameworks.verl.inputs import OFFLINE
from tests.frameworks.verl.jobs import false_alarms
from tests.support.checkpoints import assert_same
from tests.support.ranks import compared_with, on_npu

DENSE, MOE = "qwen3", "qwen3_moe"
CONVERSIONS = [(DENSE, "tp"), (MOE, "tp"), (MOE, "ep")]
# The last says whether the experts share an adapter.
ADAPTATIONS = [
    (DENSE, "tp", True),
    (DENSE, "overlapped", True),
    (MOE, "ep", True),
    (MOE, "ep_in_pieces", False),
    (MOE, "tp_ep", False),
    *((MOE, layout, shared) for layout in ("tp_etp1", "tp_etp2") for shared in (True, False)),
]
MERGED = ["shared_experts.linear_fc1", "shared_experts.linear_fc2", "router"]
MISSING = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return lambda *case: str(folder / "-".join(map(str, case)))


@pytest.fixture(scope="module")
def results(model, exports):
    compared_with("transformers")
    cases = {}
    for kind, layout in CONVERSIONS:
        cases["back", kind, layout] = jobs.round_trip, model(kind), layout, exports(kind, layout)
        cases["logits", kind, layout] = jobs.logits, model(kind), layout
    for case in ADAPTATIONS:
        cases[case] = jobs.lora, model(case[0]), *case[1:], exports(*case)
    cases |= {name: (jobs.adapted_and_merged, name) for name in MERGED}
    cases["router export"] = jobs.exported_router, model(MOE), exports("router")
    cases["copies"] = jobs.first_values, "ep", True
    cases["shards"] = jobs.first_values, "tp_etp2", False
    cases["missing"] = jobs.loading, without_a_tensor(model(DENSE), exports("missing"))
    cases["2d"] = jobs.in_2d, model(DENSE)
    ranks = on_npu(jobs.run, cases, world=2, env=OFFLINE, timeout=1200)
    return {**ranks[0], "output": ranks.output}


def without_a_tensor(folder, target):
    kept = {name: tensor for name, tensor in tensors_in(folder).items() if name != MISSING}
    save_file(kept, Path(shutil.copytree(folder, target), "model.safetensors"))
    return target


def tensors_in(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(("kind", "layout"), CONVERSIONS)
def test_weights_come_back_bit_for_bit(results, model, exports, kind, layout):
    assert_same(tensors_in(exports(kind, layout)), tensors_in(model(kind)))


@pytest.mark.parametrize(("kind", "layout"), CONVERSIONS)
def test_logits_are_those_of_transformers(results, model, kind, layout):
    expected = reference(model(kind))(jobs.TOKENS[:, :-1]).logits
    found = results["logits", kind, layout]
    print(f"largest difference: {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def trained_in_torch(folder, shared):
    """Return losses, gradient norms and last logits. Fused projections share their A."""
    model = reference(folder).requires_grad_(False)
    frozen, adapters, first_factors = dict(model.named_parameters()), {}, {}
    linears = {
        "self_attention.linear_qkv": ("q_proj", "k_proj", "v_proj"),
        "self_attention.linear_proj": ("o_proj",),
        "mlp.linear_fc1": ("gate_proj.weight", "up_proj.weight"),
        "mlp.linear_fc2": ("down_proj.weight",),
        "mlp.experts.linear_fc1": ("experts.gate_up_proj",),
        "mlp.experts.linear_fc2": ("experts.down_proj",),
    }
    for name, weight in frozen.items():
        for linear in (key for key, parts in linears.items() if any(p in name for p in parts)):
            owner = f"decoder.layers.{name.split('.')[2]}.{linear}.adapter"
            experts = () if shared else weight.shape[:-2]
            generator = torch.Generator().manual_seed(zlib.crc32(owner.encode()))
            a = torch.randn(*experts, jobs.RANK, weight.shape[-1], generator=generator) * 0.1
            b = torch.zeros(*experts, weight.shape[-2], jobs.RANK, requires_grad=True)
            adapters[name] = first_factors.setdefault(owner, a.requires_grad_()), b
    trained = [*first_factors.values(), *(b for _, b in adapters.values())]
    optimizer = torch.optim.SGD(trained, jobs.RATE)

    def forward():
        scale = jobs.ALPHA / jobs.RANK
        merged = {name: frozen[name] + scale * b @ a for name, (a, b) in adapters.items()}
        return torch.func.functional_call(model, merged, jobs.TOKENS[:, :-1]).logits

    losses, norms = [], []
    for _ in range(jobs.STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward().mT, jobs.TOKENS[:, 1:])
        loss.backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in trained]).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms, forward()


@pytest.mark.parametrize(("kind", "layout", "shared"), ADAPTATIONS)
def test_lora_trains_as_in_plain_torch(results, model, kind, layout, shared):
    losses, norms, logits = trained_in_torch(model(kind), shared)
    found = results[kind, layout, shared]
    assert losses[-1] < losses[0] - 0.1
    assert found["losses"] == pytest.approx(losses, rel=1e-5)
    assert found["norms"] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(found["logits"], logits, rtol=0, atol=1e-4)


def test_adapted_experts_get_their_pieces_joined(results):
    assert "hides little, because the experts hold a" in results["output"]


@pytest.mark.parametrize("case", ADAPTATIONS, ids=str)
def test_the_merged_export_computes_what_was_trained(results, exports, case):
    assert torch.equal(results[case]["logits after the export"], results[case]["logits"])
    exported = reference(exports(*case))(jobs.TOKENS[:, :-1]).logits
    torch.testing.assert_close(exported, results[case]["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MERGED)
def test_adapters_of_overlapped_shared_experts_and_routers_act_as_if_merged(results, name):
    found, expected = results[name]
    assert all(tensor.abs().max() > 1e-4 for tensor in expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_routers_adapter_is_exported_whole(results, exports):
    exported = reference(exports("router"))(jobs.TOKENS[:, :-1]).logits
    assert not torch.allclose(results["router export"], results["logits", MOE, "tp"], atol=1e-2)
    torch.testing.assert_close(exported, results["router export"], rtol=0, atol=1e-4)


def test_an_adapters_copies_start_alike_and_its_shards_do_not(results):
    assert torch.equal(*results["copies"]) and not torch.equal(*results["shards"])


def test_a_tensor_that_the_checkpoint_lacks_stops_the_load(results):
    assert "no values to decoder.layers.1.self_attention.linear_proj.weight." in results["missing"]


def test_a_2d_model_is_refused(results):
    assert "Convert with tp_2d off" in results["2d"]


def test_fusion_stays_on_and_nothing_asks_for_nvidias_packages(results):
    assert results["back", DENSE, "tp"] and results["warnings"]
    assert not false_alarms("\n".join([*results["warnings"], results["output"]]))
