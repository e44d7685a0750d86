"""Reference: stock Megatron on one rank."""

import pytest

from tests.support import specs
from tests.support.differential import Case, faults
from tests.support.gpt import checkpoint_metadata
from tests.support.optimizers import fresh
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs

UNINITIALISED = {"perform_initialization": False}
SPLIT = [Case("llama", spec, "tp", ours=UNINITIALISED) for spec in layer_specs()]
EXPERTS = [
    Case("moe", spec, "sp, whole experts", ours={"moe_grouped_gemm": grouped})
    for spec in layer_specs()
    for grouped in (False, True)
]


@pytest.mark.feature("Uninitialised weights, and experts with their own tensor parallel size")
def test_gradients_and_their_norm_are_those_of_one_rank():
    cases = [*SPLIT, *EXPERTS, Case("moe", "local", "sp", ours=UNINITIALISED | EXPERTS[1].ours)]
    assert faults(cases) == [[]] * len(cases)


@pytest.mark.slow
@pytest.mark.megatron(since="0.13", until="0.17")
def test_off_the_norm_misses_a_share_and_experts_miss_a_replica():
    norm, experts = faults([SPLIT[0], EXPERTS[0]], disable=["parameter_marks", "step_audit"])
    assert [fault.partition(":")[0] for fault in norm] == ["gradient norm"]
    assert any("experts" in fault for fault in experts) and "Traceback" not in str(experts)


GPT_OSS = specs.configured(
    specs.MODELS["gpt"],
    num_moe_experts=4,
    moe_router_load_balancing_type="none",
    moe_token_dispatcher_type="alltoall",
    softmax_type="learnable",
    expert_tensor_parallel_size=1,
).but(groups={"expert_tensor_parallel_size": 1})


class Replaced(specs.Trainer):
    """Each parameter is a new object, as after a loader has materialised the model."""

    def build_gpt(self):
        gpt = super().build_gpt()
        for name, module in gpt.named_modules():
            if name.endswith("linear_fc2") and not on_npu_side():  # Its bias is added in place.
                module.register_forward_hook(lambda _, x, y: (y[0].clone(), y[1]))
        if on_npu_side():
            gpt.to("meta").to_empty(device=device())
            copies = {name: p.detach().clone() for name, p in gpt.named_parameters()}
            gpt.load_state_dict(copies, strict=False, assign=True)
        return gpt


def train_each(jobs, trainer):
    return [fresh(job, trainer).run(job.steps) for job in jobs]


@pytest.mark.slow
@pytest.mark.megatron(since="0.15")
def test_biases_of_experts_and_sinks_train_as_on_one_rank_in_new_parameters():
    split = specs.configured(GPT_OSS.but(tp=2), sequence_parallel=True)
    kinds = [("local", False, 2), ("te", False, 1), ("te", False, 2), ("te", True, 2)]
    jobs = [
        specs.configured(split.but(spec=spec), moe_grouped_gemm=each, expert_model_parallel_size=ep)
        for spec, each, ep in kinds
    ]
    jobs.append(jobs[-1].but(distributed_optimizer=True))
    (stock,) = on_reference(train_each, [GPT_OSS], Replaced)[0]
    for run in on_npu(train_each, jobs, Replaced, world=2)[1]:
        for name, values in stock.items():
            assert run[name] == pytest.approx(values, rel=2e-5)


def marks_beside_shards(jobs):
    """The names of the parameters that are marked as split or not, against their checkpoint."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    wrong, checked = [], 0
    for job in jobs:
        model = fresh(job, specs.Trainer).gpt
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for entry in nested_values(model.sharded_state_dict(metadata=checkpoint_metadata())):
            if name := names.get(id(entry.data)):
                shard = entry.build()[0] if hasattr(entry, "build") else entry
                # Experts are whole here. Each rank's are counted, in a group of their own.
                is_own = ".experts." in name or shard.replica_id[1] == 0
                is_marked = getattr(entry.data, "tensor_model_parallel", False)
                is_summed = getattr(entry.data, "sequence_parallel", False)
                checked += 1
                if is_marked != is_own or (is_own and is_summed):
                    wrong.append(name)
    return wrong, checked


@pytest.mark.megatron(since="0.15")
def test_the_marks_agree_with_the_sharded_state_dict():
    layout = {"sequence_parallel": True, "expert_model_parallel_size": 2, **UNINITIALISED}
    latent = specs.configured(specs.MODELS["mla"], expert_tensor_parallel_size=1)
    jobs = [
        specs.configured(job.but(tp=2, spec=spec, groups=GPT_OSS.groups), **layout, **settings)
        for job, spec, settings in [
            (GPT_OSS, "local", {}),
            (GPT_OSS, "te", {"moe_grouped_gemm": True}),
            (latent, "te", {}),
        ]
    ]
    wrong, checked = on_npu(marks_beside_shards, jobs, world=2)[1]
    assert not wrong and checked > 100
