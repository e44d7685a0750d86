"""A whole GPT in 2D. Of MindSpeed's seven faults, the three inside the norms are in
test_norm_2d.py, and resharding is in training/test_tp_2d_checkpoints.py.

Reference: stock Megatron on one rank.
"""

import collections
import functools
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import RELEASE, without
from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, transformer_config
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run
from tests.support.tp_2d import (
    counted_collectives,
    fresh,
    grid,
    job_2d,
    shards_of,
    whole_tensors,
)

STYLES = {"llama": True, "gpt2": False}
SMALL = {"batch": 2, "micro_batch": 2}
LAYOUTS = {
    "2x2": job_2d(2, 2, **SMALL),
    "1x2": job_2d(1, 2, **SMALL),
    "2x1": job_2d(2, 1, **SMALL),
    "2x2 te": job_2d(2, 2, spec="te", **SMALL),
}
JOBS = {
    **{
        f"{layout} {style}": job.but(llama=llama)
        for layout, job in LAYOUTS.items()
        for style, llama in STYLES.items()
    },
    "2x1 pp2 llama": job_2d(2, 1, pp=2, batch=2),
    "1x2 pp2 gpt2": job_2d(1, 2, pp=2, batch=2, llama=False),
}
NAMES = [
    pytest.param(name, marks=[pytest.mark.megatron(since="0.13")] if job.spec == "te" else [])
    for name, job in JOBS.items()
]


def is_norm(name):
    return "norm" in name


def observed(job):
    # Megatron's config takes fewer KV heads than ranks only from 0.16.
    config = job.config if RELEASE >= (0, 16) else {**job.config, "num_query_groups": 4}
    trainer = fresh(job.but(config=config, optimizer={"clip_grad": 1e6}))
    first = trainer.run(1)
    gradients = shards_of(trainer.gpt, lambda parameter: parameter.main_grad)
    rest = trainer.run(job.steps - 1)
    return {
        **{figure: first[figure] + rest[figure] for figure in first},
        "gradients": gradients,
        "weights": shards_of(trainer.gpt),
        "shapes": {name: tuple(p.shape) for name, p in trainer.gpt.named_parameters()},
    }


def observe_each(jobs):
    return {name: observed(job) for name, job in jobs.items()}


@functools.cache
def runs_on(world, spec):
    jobs = {name: job for name, job in JOBS.items() if (job.tp * job.pp, job.spec) == (world, spec)}
    return on_npu(observe_each, jobs, world=world, deterministic=True)


def ours(name):
    job = JOBS[name]
    return [rank[name] for rank in runs_on(job.tp * job.pp, job.spec)]


@functools.cache
def references():
    jobs = {llama: Job(llama=llama, steps=6, **SMALL) for llama in STYLES.values()}
    return on_reference(observe_each, jobs)[0]


def gradients(name):
    expected = whole_tensors([references()[JOBS[name].llama]["gradients"]])
    return whole_tensors(rank["gradients"] for rank in ours(name)), expected


@pytest.mark.parametrize("name", NAMES)
def test_six_steps_match_one_reference_rank(name):
    for run in ours(name):
        assert_same_run(run, references()[JOBS[name].llama])


@pytest.mark.parametrize("name", NAMES)
def test_every_gradient_matches_under_stock_megatrons_keys(name):
    torch.testing.assert_close(*gradients(name), atol=2e-6, rtol=1e-4)


def test_weights_are_cut_both_ways():
    shapes = ours("2x2 gpt2")[0]["shapes"]
    layer = {name[17:]: shape for name, shape in shapes.items() if "layers.0." in name}
    assert layer == {
        "input_layernorm.weight": (16,),
        "input_layernorm.bias": (16,),
        "self_attention.linear_qkv.weight": (48, 16),
        "self_attention.linear_qkv.bias": (48,),
        "self_attention.linear_proj.weight": (16, 16),
        "self_attention.linear_proj.bias": (16,),
        "pre_mlp_layernorm.weight": (16,),
        "pre_mlp_layernorm.bias": (16,),
        "mlp.linear_fc1.weight": (32, 16),
        "mlp.linear_fc1.bias": (32,),
        "mlp.linear_fc2.weight": (16, 32),
        "mlp.linear_fc2.bias": (16,),
    }
    assert shapes["output_layer.weight"] == (16, 32)


def test_a_bias_gradient_is_counted_once():
    found, expected = gradients("2x2 gpt2")
    biases = [key for key in expected if key.endswith(".bias") and not is_norm(key)]
    assert len(biases) == 4
    for key in biases:
        assert found[key].norm() / expected[key].norm() == pytest.approx(1, abs=1e-4), key


def test_copies_of_a_norm_stay_equal_through_megatrons_own_schedule():
    trained = whole_tensors(rank["weights"] for rank in ours("2x2 gpt2"))
    expected = whole_tensors([references()[False]["weights"]])
    norms = list(filter(is_norm, expected))
    assert len(norms) == 6
    for key in norms:
        torch.testing.assert_close(trained[key], expected[key], atol=1e-4, rtol=0)


class OnlyNorms(Trainer):
    def build_gpt(self):
        gpt = super().build_gpt()
        for name, parameter in gpt.named_parameters():
            parameter.requires_grad = is_norm(name)
        return gpt


def one_layers_collectives(trainer):
    x = torch.ones(8, 1, 16, device=device(), requires_grad=True)
    layer, mask = trainer.gpt.decoder.layers[0], trainer.model_inputs(x[0])["attention_mask"]
    with counted_collectives() as forward:
        y, _ = layer(x, mask)
    with counted_collectives() as backward:
        y.sum().backward()
    return [collections.Counter(call.name for call in calls) for calls in (forward, backward)]


def dropout_mask(trainer):
    x = torch.ones(64, device=device())
    dropped = trainer.gpt.decoder.layers[0].mlp_bda(True, False)((x, None), x * 0, 0.5)
    return tuple(dropped.bool().tolist())


def initial_weights(job):
    return shards_of(fresh(job).build_gpt())


def refusals(trainer):
    def configured(x=2, y=2, **config):
        return error_of(transformer_config, job_2d(x, y, config, llama=False))

    def called(**inputs):
        return error_of(trainer.gpt.decoder, torch.ones(16, 1, 32, device=device()), None, **inputs)

    def with_attributes(**attributes):
        with mock.patch.dict(vars(trainer.config), attributes):
            return error_of(trainer.build_gpt)

    def with_torchs_norm():
        spec = trainer.layer_spec()
        spec.submodules.input_layernorm = TorchNorm
        with mock.patch.object(trainer, "layer_spec", lambda: spec):
            return error_of(trainer.build_gpt)

    def stepped(optimizer, finalize):
        with mock.patch.object(trainer.config, "finalize_model_grads_func", finalize):
            trainer.model.zero_grad_buffer()
            trainer.forward_backward()
        return error_of(optimizer.step)

    def with_muon():
        with mock.patch.object(trainer, "job", trainer.job.but(optimizer={"optimizer": "muon"})):
            return error_of(trainer.build_optimizer)

    weights, finalize = list(trainer.gpt.parameters()), trainer.config.finalize_model_grads_func
    return {
        "not finalized": stepped(trainer.optimizer, None),
        "not finalized, torch": error_of(torch.optim.SGD(weights).step),
        "adafactor": stepped(torch.optim.Adafactor(weights), finalize),
        "muon": with_muon(),
        "product": configured(tp_y=4),
        "zero": configured(tp_x=0),
        "hidden": configured(1, 4, hidden_size=34, kv_channels=8),
        "ffn": configured(ffn_hidden_size=65),
        "attributes": with_attributes(tp_x=4, tp_y=1, num_query_groups=2),
        "sequence parallel": configured(sequence_parallel=True),
        "experts": configured(num_moe_experts=4, add_bias_linear=False),
        "foreign norm": with_torchs_norm(),
        "generation": called(inference_context=object()),
        "attention bias": called(attention_bias=torch.ones(1, 2, 16, 16)),
        "sequence": error_of(fresh(job_2d(1, 2, pp=2, sequence=15)).train_step),
    }


class TorchNorm(torch.nn.LayerNorm):
    def __init__(self, config, hidden_size, eps, **hints):
        super().__init__(hidden_size, eps)


SEEDED = {"use_cpu_initialization": True}


def details():
    job = job_2d(2, 2, llama=False, **SMALL)
    found = {
        "norms' gradient norm": fresh(job, OnlyNorms).train_step()[1],
        "seeded": initial_weights(job_2d(2, 2, SEEDED, llama=False)),
    }
    trainer = fresh(job)
    return {
        **found,
        "collectives": one_layers_collectives(trainer),
        "mask": dropout_mask(trainer),
        "refusals": refusals(trainer),
    }


@functools.cache
def detail(name=None):
    return [rank[name] for rank in detail()] if name else on_npu(details, world=4, timeout=120)


def test_the_gradient_norm_counts_each_shard_of_a_norm_once():
    _, expected = gradients("2x2 gpt2")
    total = torch.cat([expected[key].flatten() for key in filter(is_norm, expected)]).norm()
    assert detail("norms' gradient norm") == pytest.approx([total.item()] * 4, rel=1e-5)


def test_a_layer_needs_no_all_to_all():
    forward = {"all_gather_into_tensor": 4 + 2, "reduce_scatter_tensor": 4}
    backward = {"all_gather_into_tensor": 8, "reduce_scatter_tensor": 4, "all_reduce": 2}
    assert detail("collectives") == [[forward, backward]] * 4


def test_each_shard_of_the_residual_stream_has_its_own_dropout_mask():
    assert len(set(detail("mask"))) == 4


def test_initialising_on_the_cpu_gives_stock_megatrons_weights():
    expected = whole_tensors(on_reference(initial_weights, Job(llama=False, config=SEEDED)))
    torch.testing.assert_close(whole_tensors(detail("seeded")), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("product", "tp_x (2) times tp_y (4) is 8, but the tensor-parallel size is 4"),
        ("zero", "tp_x is 0"),
        ("not finalized", "until Megatron's finalize_model_grads has run"),
        ("not finalized, torch", "until Megatron's finalize_model_grads has run"),
        ("adafactor", "does not work with the optimizer Adafactor"),
        ("muon", "does not work with the optimizer muon"),
        ("hidden", "hidden_size (34) over tp_y (4)"),
        ("ffn", "ffn_hidden_size (65) over tp_x (2)"),
        ("attributes", "num_query_groups (2) over tp_x (4)"),
        ("sequence parallel", "sequence_parallel=True"),
        ("experts", "num_moe_experts=4"),
        ("foreign norm", "layers.0.input_layernorm is a TorchNorm, which has no 2D form"),
        ("generation", "cannot generate with a KV cache"),
        ("attention bias", "for each of 2 heads"),
        ("sequence", "(15) over tp_y (2)"),
    ],
)
def test_refused_on_every_rank(case, message):
    for rank in detail("refusals"):
        assert message in rank[case]


def build_with_attributes():
    trainer = Trainer(Job())
    vars(trainer.config).update(grid(1, 1))
    return error_of(trainer.build_gpt), error_of(transformer_config, job_2d(1, 1))


def test_off_a_2d_model_is_refused():
    assert on_npu(build_with_attributes) == [(None, None)]
    ((model, keywords),) = on_npu(without, "tp_2d", build_with_attributes)
    assert "needs the patch tp_2d, which is off (undone by npu_adapter.undo)" in model
    assert keywords == model
