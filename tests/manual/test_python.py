"""The manual's Python blocks run as they are written. A fragment gets its context from its test."""

import re

import pytest
import torch

from tests.manual.pages import PAGES, blocks
from tests.support import generation
from tests.support.fault_tolerance import QUIET, needs_torchft, start_lighthouse
from tests.support.gpt import Job, Trainer
from tests.support.rank import device
from tests.support.ranks import has_npu, npu_env, on_bare_torch, on_npu

BLOCKS = {b.place: b.text for page in PAGES for b in blocks(page) if b.language == "python"}
NOT_RUN = {"frameworks.md#megatron-bridge": "it needs Megatron-Bridge"}
RUN = set()


def runs(*places):
    """Give a test these blocks, as its argument `code`."""
    RUN.update(places)
    return pytest.mark.parametrize("code", [BLOCKS[place] for place in places], ids=places)


def execute(code, **context):
    exec(compile(code, "<the manual>", "exec"), context)
    return context


def test_every_block_runs_or_has_a_reason():
    assert set(BLOCKS) == RUN | set(NOT_RUN)
    for place in NOT_RUN:
        compile(BLOCKS[place], place, "exec")


def device_after(code):
    execute(code)
    return torch.ones(1).cuda().device.type


@runs("README.md#npu_adapter", "README.zh.md#npu_adapter")
def test_the_import_forwards_cuda_calls(code):
    assert on_bare_torch(device_after, code, env=npu_env()) == ["npu"]


def only_execute(code):
    execute(code)


@runs("api.md#did-the-patch-apply")
def test_status(code):
    assert "cuda_calls applied" in on_npu(only_execute, code, init=False).output


def undo_and_apply(code):
    from megatron.core import parallel_state

    import npu_adapter

    stock = execute(code, npu_adapter=npu_adapter)["stock"]
    return stock is parallel_state.get_nccl_options, torch.empty(1, device="cuda").device.type


@runs("api.md#originals-undo-and-apply")
def test_undo_and_apply(code):
    assert on_npu(undo_and_apply, code) == [(False, "npu")]


def save_under_own_patch(code):
    execute(code)
    from megatron.core import dist_checkpointing

    with pytest.raises(TypeError, match="checkpoint_dir"):
        dist_checkpointing.save({})


@runs("api.md#a-patch-of-your-own")
def test_a_patch_of_your_own(code):
    assert "saving\n" in on_bare_torch(save_under_own_patch, code, env=npu_env()).output


def count(code):
    matrix = torch.ones(2, 2, device=device())
    return execute(code, train_step=lambda: (matrix @ matrix).cpu())["usage"].launches["mm"]


@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
@runs("emulator.md#counting-a-jobs-work")
def test_usage(code):
    assert on_npu(count, code) == [1]


def load_an_earlier_step(code, folder):
    from megatron.core import dist_checkpointing

    trainer = Trainer(Job(distributed_optimizer=True))
    trainer.run(1)
    trainer.save(folder)
    first = trainer.run(2)
    context = {"model": trainer.gpt, "optimizer": trainer.optimizer, "folder": str(folder)}
    execute(code, dist_checkpointing=dist_checkpointing, **context)
    trainer.step = 1
    return first, trainer.run(2)


@pytest.mark.deterministic
@pytest.mark.megatron(since="0.15")
@runs("checkpoints.md#formats")
def test_loading_in_a_loop_of_your_own(code, tmp_path):
    ((first, again),) = on_npu(load_an_earlier_step, code, tmp_path)
    assert again == first


def save_asynchronously(code, folder):
    from megatron.core import dist_checkpointing

    def state(values):
        return {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", values.to(device()))}

    saved = state(torch.arange(3.0))
    execute(code, dist_checkpointing=dist_checkpointing, state=saved, folder=str(folder))
    return dist_checkpointing.load(state(torch.zeros(3)), str(folder))["w"].tolist()


@runs("checkpoints.md#asynchronous-saves")
def test_an_asynchronous_save(code, tmp_path):
    assert on_npu(save_asynchronously, code, tmp_path) == [[0, 1, 2]]


def generate(code):
    engine = generation.start_engine(generation.Case(generation.gpt(torch.float16), "legacy"))
    results = execute(code, controller=engine.controller, prompts=["1 2 3", "4"])["results"]
    requests = (entry.merge() if hasattr(entry, "merge") else entry for entry in results)
    return [len(request.generated_tokens) for request in requests]


@pytest.mark.megatron(since="0.16")
@runs("models.md#generation")
def test_generation(code):
    assert on_npu(generate, code) == [[8, 8]]


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=4, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def batch(*_):
    tokens = torch.arange(16, device=device()).view(2, 8)
    return {"input_ids": tokens, "labels": tokens}


def train_sharded(code):
    execute(code, model=llama(), batches=lambda share, shares: map(batch, range(3)))


@pytest.mark.slow
@runs("fsdp2.md#fsdp2-and-fault-tolerance")
def test_fsdp2(code):
    output = on_npu(train_sharded, code, world=2, init=False).output
    losses = [float(loss) for loss in re.findall(r"(?m)^tensor\(([\d.]+)", output)]
    assert len(losses) == 6 and losses[:3] == losses[3:] and losses[2] < losses[0]


def attend(code):
    from npu_adapter import parallel

    torch.manual_seed(0)
    whole = torch.randn(3, 1, 8, 2, 4).to(device())
    own = whole.chunk(2, 2)[torch.distributed.get_rank()]
    inputs = dict(zip(("query", "key", "value"), own, strict=True))
    names = execute(code, mesh=parallel.build_mesh(context=2), **inputs)
    return names["output"], names["local_attention"](*whole)


@runs("fsdp2.md#distributedattention")
def test_distributed_attention(code):
    parts, wholes = zip(*on_npu(attend, code, world=2), strict=True)
    torch.testing.assert_close(torch.cat(parts, 1), wholes[0])


def save_and_restore(code, folder):
    from npu_adapter import parallel
    from npu_adapter.checkpoint import to_cpu

    model = parallel.parallelize(torch.nn.Linear(2, 2), parallel.build_mesh(), blocks=[])
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, device=device())).sum().backward()
    optimizer.step()
    saved = to_cpu(model.state_dict())
    save, _, load = code.partition("# To resume")
    names = execute(save, model=model, optimizer=optimizer, folder=str(folder))
    optimizer.step()
    execute(f"#{load}", **names)
    return saved, to_cpu(model.state_dict()), optimizer.state[model.weight]["step"].item()


@runs("fsdp2.md#checkpoints")
def test_fsdp2_checkpoints(code, tmp_path):
    for saved, restored, step in on_npu(save_and_restore, code, tmp_path, world=2):
        torch.testing.assert_close(restored, saved, rtol=0, atol=0)
        assert step == 1


def train_a_replica(code):
    from npu_adapter import parallel

    _server, lighthouse = start_lighthouse()
    context = {"parallel": parallel, "torch": torch, "batch_for": batch, "steps": 2}
    return execute(code, model=llama(), lighthouse=lighthouse, **context)["ft"].step


@pytest.mark.slow
@needs_torchft
@runs("fsdp2.md#fault-tolerance")
def test_fault_tolerance(code):
    assert on_npu(train_a_replica, code, env=QUIET) == [2]
