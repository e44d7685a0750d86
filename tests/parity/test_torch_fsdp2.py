"""Reference: stock Megatron without --use-torch-fsdp2, and the uninterrupted run."""

import pytest
import torch

from tests.support import gpt
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

FSDP = f"{LLAMA} --use-torch-fsdp2 --no-gradient-accumulation-fusion"


def layout(iteration, model):
    weight = model.decoder.layers[0].mlp.linear_fc2.weight
    return weight.device_mesh.device_type, weight.to_local().shape[0] / weight.shape[0]


def save_halfway(folder, flags):
    saving = ["--save", folder / "saved", "--save-interval", 2]
    options = {"world": 2, "after_step": layout, "deterministic": True}
    straight, _ = pretrain(folder, [*flags.split(), *saving], **options)
    return straight


def resume(folder, flags, world=2, **options):
    loading = ["--load", folder / "saved", "--ckpt-step", 2]
    return pretrain(folder, [*flags.split(), *loading], world=world, **options)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def straight(folder):
    return save_halfway(folder, FSDP)


@pytest.mark.megatron(since="0.16", training=True)
@pytest.mark.deterministic
def test_a_resume_is_exact(folder, straight):
    assert straight["observed"] == [("npu", 0.5)] * 4
    resumed = resume(folder, FSDP)
    assert (resumed["iterations"], resumed["losses"]) == ([3, 4], straight["losses"][2:])


@pytest.mark.slow
@pytest.mark.megatron(since="0.16", training=True)
def test_trains_as_stock_megatron_does_and_resumes_under_tensor_parallelism(folder, straight):
    (stock,) = pretrain(folder, f"{PLAIN} {LLAMA}", side=on_reference)
    assert straight["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert straight["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)
    resumed = resume(folder, f"{LLAMA} --tensor-model-parallel-size 2")
    assert resumed["losses"] == pytest.approx(stock["losses"][2:], rel=1e-5)
    on_reference(read_common_state, folder / "saved/iter_0000002", training=True)


def read_common_state(folder):
    from megatron.core.dist_checkpointing import load_common_state_dict

    assert load_common_state_dict(str(folder))["optimizer"]["state"]["common_step"] == 2


@pytest.mark.slow
@pytest.mark.megatron(since="0.16", training=True)
@pytest.mark.parametrize(
    "flags", ["--bf16", f"{PLAIN} --ckpt-format torch_dcp"], ids=["bf16", "dcp"]
)
@pytest.mark.deterministic
def test_other_precisions_and_formats_resume_exactly_too(tmp_path, flags):
    straight = save_halfway(tmp_path, f"{FSDP} {flags}")
    assert resume(tmp_path, f"{FSDP} {flags}")["losses"] == straight["losses"][2:]


@pytest.mark.slow
@pytest.mark.megatron(since="0.16", training=True)
def test_without_the_patch_no_step_follows_a_resume(folder, straight):
    with pytest.raises(RankFailure, match=r"force_all_reduce|Param id 0|KeyError: 'step'"):
        resume(folder, f"{FSDP} {PLAIN}", disable=["torch_fsdp2"])


class ShardedTrainer(gpt.Trainer):
    def distribute(self, module):
        from megatron.core import distributed

        self.config.transformer_impl = "local"  # not an argument of the config before 0.14
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        ddp_config = distributed.DistributedDataParallelConfig()
        return distributed.TorchFullyShardedDataParallel(self.config, ddp_config, module)


def gate_and_up(model):
    """The pieces of one weight that this rank would save, by where they start."""
    state = model.sharded_state_dict(metadata=gpt.checkpoint_metadata())
    return {s.global_offset[1]: s.data.clone() for s in state[KEY].build()}


KEY = "decoder.layers.0.mlp.linear_fc1.weight"
JOB = gpt.Job(steps=2)


def sharded_run(steps):
    trainer = ShardedTrainer(JOB)
    return gate_and_up(trainer.gpt), steps and trainer.run(steps)


def stock_run(steps):
    trainer = gpt.Trainer(JOB)
    return gate_and_up(trainer.gpt), steps and trainer.run(steps)


def joined(ranks):
    pieces = {start: piece for saved, _ in ranks for start, piece in saved.items()}
    return torch.cat([pieces[start] for start in sorted(pieces)])


@pytest.mark.feature("FSDP2 around a Megatron model")
def test_swiglu_is_saved_in_stock_order_and_steps_match():
    stock, ours = on_reference(stock_run, JOB.steps), on_npu(sharded_run, JOB.steps, world=2)
    assert torch.equal(joined(ours), joined(stock))
    assert ours[0][1]["losses"] == pytest.approx(stock[0][1]["losses"], rel=1e-5)
    assert_same_run(ours[0][1], stock[0][1])


@pytest.mark.slow
@pytest.mark.megatron(since="0.14", until="0.18")  # earlier ones cannot shard the local spec
def test_without_the_patch_swiglu_is_saved_shuffled():
    shuffled = on_npu(sharded_run, 0, world=2, disable=["torch_fsdp2"])
    assert not torch.equal(joined(shuffled), joined(on_reference(stock_run, 0)))


def units_of_models():
    from megatron.core import distributed
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from torch.distributed.fsdp import FSDPModule

    trainer = gpt.Trainer(JOB.but(spec="te"))
    config, model = trainer.config, trainer.build_gpt()
    model.head = ColumnParallelLinear(8, 8, config=config, init_method=config.init_method)
    sharding = distributed.DistributedDataParallelConfig()
    distributed.TorchFullyShardedDataParallel(config, sharding, model)
    modules = model.named_modules()
    return {
        n for n, m in modules if isinstance(m, FSDPModule) and isinstance(m, ColumnParallelLinear)
    }


@pytest.mark.megatron(since="0.13")
def test_a_column_parallel_linear_is_a_unit_only_outside_the_layers():
    assert on_npu(units_of_models) == [{"head", "output_layer"}]
