"""Reference: the uninterrupted run, and stock Megatron loading what we save."""

import copy
import sys

import pytest
import torch

from tests.support import specs
from tests.support.checkpoints import failure_of
from tests.support.ranks import RankFailure, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.13")


def save_midway(job, folder, sharding=None):
    trainer = specs.Trainer(job)
    trainer.run(2)
    trainer.save(folder, sharding)
    return trainer.run(2)["losses"]


def resume(job, folder, sharding=None, patched=True):
    if not patched:
        from megatron.core import dist_checkpointing

        import npu_adapter

        path = "megatron.core.dist_checkpointing.serialization:load"
        dist_checkpointing.load = npu_adapter.original(path)
    trainer = specs.Trainer(job)
    trainer.load(folder, sharding)
    return trainer.run(2)["losses"]


# The MLA model has both gaps in Megatron's renaming: its first layer is dense, its second experts.
@pytest.mark.parametrize(("saver", "loader"), [("te", "local"), ("local", "te")])
@pytest.mark.parametrize(
    "model", ["mla", *(pytest.param(model, marks=pytest.mark.slow) for model in ("moe", "gpt"))]
)
def test_training_goes_on_under_the_other_spec(tmp_path, model, saver, loader):
    job = specs.MODELS[model].but(distributed_optimizer=True)
    expected = on_npu(save_midway, job.but(spec=saver), tmp_path)[0]
    assert on_npu(resume, job.but(spec=loader), tmp_path)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("model", "spec"), [("llama", "te"), ("mla", "local")])
def test_stock_megatron_loads_what_we_save(tmp_path, model, spec):
    job = specs.MODELS[model].but(steps=1)
    expected = on_npu(specs.train, job.but(spec=spec), None, str(tmp_path))[0]["losses"]
    found = on_reference(train_from_nothing_but, job, str(tmp_path))[0]["losses"]
    assert found == pytest.approx(expected, rel=1e-5)


def train_from_nothing_but(job, folder):
    specs.gpt.fill_weights = lambda model: None
    return specs.train(job, folder)


def through_plain_state_dicts(job, patched=True):
    from megatron.core import parallel_state

    if not patched:
        import npu_adapter

        npu_adapter.undo("spec_checkpoints")
    state, losses = None, []
    for spec, grouped in [("te", True), ("local", False), ("te", True)]:
        trainer = specs.Trainer(specs.configured(job.but(spec=spec), moe_grouped_gemm=grouped))
        if state:
            for parameter in trainer.gpt.parameters():
                torch.nn.init.zeros_(parameter)
            keys = list(state)
            trainer.gpt.load_state_dict(state, strict=True)
            assert list(state) == keys
        state = trainer.gpt.state_dict()
        losses.append(trainer.forward_backward())
        parallel_state.destroy_model_parallel()
    return losses


@pytest.mark.parametrize("model", ["gpt", "mla"])
def test_plain_state_dicts_move_both_ways(model):
    ((first, *others),) = on_npu(through_plain_state_dicts, specs.MODELS[model])
    assert others == pytest.approx([first, first], rel=1e-5)


def load_by_position(job, folder):
    """Return what each way of loading the TE spec's state had to say."""
    from megatron.core import parallel_state

    file = str(folder / "distrib_optim.pt")
    saver = specs.Trainer(job.but(spec="te"))
    saver.run(2)
    weights, state = saver.gpt.state_dict(), saver.optimizer.state_dict()
    if job.distributed_optimizer:
        saver.optimizer.save_parameter_state(file)
        saver.save(folder / "gathered", "dp_zero_gather_scatter")

    def load_weights(run):
        run.gpt.load_state_dict(weights)

    def load_state(run):
        run.optimizer.load_state_dict(copy.deepcopy(state))
        if job.distributed_optimizer:
            run.optimizer.load_parameter_state(file)

    def finetune_and_reload(run):
        load_weights(run)
        run.run(1)
        run.optimizer.load_state_dict(run.optimizer.state_dict())

    ways = {
        "own spec": ("te", load_weights, load_state),
        "weights alone": ("local", finetune_and_reload),
        "weights first": ("local", load_weights, load_state),
        "state first": ("local", load_state, load_weights),
    }
    if job.distributed_optimizer:
        ways["sharded"] = "local", lambda r: r.load(folder / "gathered", "dp_zero_gather_scatter")
    found = {}
    for way, (spec, *steps) in ways.items():
        parallel_state.destroy_model_parallel()
        run = specs.Trainer(job.but(spec=spec))
        found[way] = next(filter(None, (failure_of(step, run) for step in steps)), None)
    return found


@pytest.mark.parametrize("distributed", [False, True], ids=["plain", "distributed"])
def test_state_that_goes_by_position_is_refused_under_the_other_spec(distributed, tmp_path):
    job = specs.MODELS["gpt"].but(distributed_optimizer=distributed)
    (found,) = on_npu(load_by_position, job, tmp_path)
    assert found.pop("own spec") is found.pop("weights alone") is None
    for way, failure in found.items():
        assert "--transformer-impl" in str(failure) and "--no-load-optim" in failure, way


def load_what_lacks_a_norm_or_its_metadata(folder):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedTensor
    from torch.distributed.checkpoint import FileSystemReader

    def state(*names):
        keys = (f"decoder.layers.{name}.weight" for name in names)
        return {key: ShardedTensor.from_rank_offsets(key, torch.ones(4)) for key in keys}

    def load(*names):
        template = state("self_attention.linear_kv_down_proj", *names)
        return failure_of(lambda: dist_checkpointing.load(template, folder, strict="ignore_all"))

    dist_checkpointing.save(state("self_attention.linear_kv_down_proj"), folder)
    found = [load("another_norm"), load("input_layernorm")]
    read = FileSystemReader.read_metadata

    def fail_once(*args, **kwargs):
        if sys._getframe(1).f_code.co_name != "saved_entries":
            return read(*args, **kwargs)
        raise OSError("Stale file handle")

    FileSystemReader.read_metadata = fail_once
    return *found, load()


def test_a_lost_norm_and_unread_metadata_stop_even_a_lenient_load(tmp_path):
    ((other, norm, unread),) = on_npu(load_what_lacks_a_norm_or_its_metadata, str(tmp_path))
    assert other is None
    assert "lacks decoder.layers.input_layernorm.weight. With mla_down_proj_fusion" in norm
    assert "Stale file handle" in unread


@pytest.mark.megatron(since="0.15")
def test_flat_optimizer_buffers_of_the_other_spec_are_refused_and_not_scrambled(tmp_path):
    job = specs.MODELS["gpt"].but(distributed_optimizer=True)
    saved = (tmp_path, "dp_reshardable")
    expected = on_npu(save_midway, job.but(spec="te"), *saved, world=2)[0]
    assert on_npu(resume, job.but(spec="te"), *saved)[0] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(RankFailure, match=r"another\s+order.*--no-load-optim"):
        on_npu(resume, job, *saved)
    scrambled = on_npu(resume, job, *saved, False)[0]
    assert scrambled != pytest.approx(expected, rel=1e-2)


def test_off_the_norms_are_not_found(tmp_path):
    job = specs.MODELS["moe"]
    on_npu(save_midway, job.but(spec="te"), tmp_path)
    with pytest.raises(RankFailure, match="layer_norm_weight"):
        on_npu(resume, job, tmp_path, None, False)
    with pytest.raises(RankFailure, match=r"Missing key.*input_layernorm"):
        on_npu(through_plain_state_dicts, job, False)
