"""Reference: stock Megatron on one rank."""

import zlib

import pytest
import torch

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


@pytest.mark.megatron(since="0.13", until="0.17")
def test_off_the_norm_misses_a_share_and_experts_miss_a_replica():
    norm, experts = faults([SPLIT[0], EXPERTS[0]], disable=["parameter_marks"])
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


class TiedAndPredicting(specs.Trainer):
    def build_gpt(self):
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.transformer import multi_token_prediction

        if not on_npu_side():
            # From 0.20, Megatron tests the layer against classes that need TransformerEngine.
            multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False
        is_te = self.job.spec == "te"
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(self.config, is_te)
        gpt = GPTModel(
            self.config,
            spec,
            self.job.vocabulary,
            self.job.sequence,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
            share_embeddings_and_output_weights=True,
            mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(self.config, spec, is_te),
        )
        # Megatron cannot list this model's shards, by which the weights are otherwise filled.
        gpt.sharded_state_dict = lambda **_: {}
        for name, parameter in gpt.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.2)
        return gpt

    def model_inputs(self, rows):
        inputs = super().model_inputs(rows)
        return {**inputs, "loss_mask": torch.ones_like(inputs["labels"]).float()}


def gradient_of_the_table(job):
    run = TiedAndPredicting(job)
    run.run(2)
    return run.gpt.embedding.word_embeddings.weight.main_grad


PREDICTING = specs.configured(specs.MODELS["gpt"], mtp_num_layers=1, mtp_loss_scaling_factor=1.0)


@pytest.mark.megatron(since="0.16")
def test_a_tied_table_keeps_the_gradient_of_its_lookup_on_the_last_stage():
    job = PREDICTING.but(pp=2)
    stock = on_reference(gradient_of_the_table, job, world=2)
    fused = specs.configured(job, gradient_accumulation_fusion=True)
    found = on_npu(gradient_of_the_table, fused, world=2)
    torch.testing.assert_close(found, stock, rtol=1e-3, atol=1e-5)


class WithRates(TiedAndPredicting):
    def build_optimizer(self):
        optimizer = super().build_optimizer()
        for group in optimizer.param_groups:  # As Megatron's scheduler does.
            group["lr"] = group["max_lr"]
        return optimizer


def movement_of_the_table(job):
    run = WithRates(job)
    table = run.gpt.embedding.word_embeddings.weight
    before = table.detach().clone()
    run.run(1)
    return (table.detach() - before).abs().max().item()


@pytest.mark.megatron(since="0.16")
def test_both_copies_of_the_table_take_the_decoupled_rate():
    rates = {"decoupled_lr": 0.1, "decoupled_min_lr": 0.0, "weight_decay": 0.0}
    moved = on_npu(movement_of_the_table, PREDICTING.but(pp=2, optimizer=rates), world=2)
    assert moved == pytest.approx([0.1, 0.1], rel=1e-3)  # Adam's first step is its rate.
