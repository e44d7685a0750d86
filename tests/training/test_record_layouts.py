"""Records agree across what the differential test holds fixed: the first side's layout, the size of
micro-batches, virtual stages, fp16, routes that flip, torch's optimizers, and real weights."""

import contextlib
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import differential, pretrain
from tests.support.gpt import Job, Trainer, gpt_model
from tests.support.interleaved import Interleaved
from tests.support.rank import device, on_npu_side
from tests.support.ranks import ROOT, on_npu, on_reference
from tests.support.recording import compared, recording

pytestmark = [pytest.mark.slow, pytest.mark.long]

BF16 = Job(dtype=torch.bfloat16, steps=20)
MOE = {"num_moe_experts": 8, "moe_router_topk": 4, "moe_token_dispatcher_type": "alltoall"}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
OVERLAPPED = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTED["recompute_num_layers"] = 1


def configured(job, **settings):
    return job.but(config=job.config | settings)


class Random(Trainer):
    def micro_batches(self):
        from megatron.core import parallel_state

        generator = torch.Generator().manual_seed(self.step)
        rows = torch.randint(64, (self.job.batch, self.job.sequence + 1), generator=generator)
        share = rows.chunk(parallel_state.get_data_parallel_world_size())
        return (
            share[parallel_state.get_data_parallel_rank()].to(device()).split(self.job.micro_batch)
        )


class VirtualStages(Interleaved, Random):
    pass


class ByHand(Random):
    """No wrapper, no schedule and no labels: logits, torch's loss and torch's optimizer."""

    def distribute(self, module):
        return module

    def build_optimizer(self):
        return torch.optim.AdamW(self.gpt.parameters(), lr=1e-3)

    def train_step(self):
        batches = self.micro_batches()
        with torch.no_grad():
            self.gpt(**self.model_inputs(batches[0]))
        for rows in batches:
            logits = self.gpt(**self.model_inputs(rows) | {"labels": None})
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            (loss / len(batches)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return None, None


def run_each(runs):
    from megatron.core import parallel_state

    from npu_adapter.comparing import recorder

    differential.mend_stock()
    for out, against, (kind, job) in runs:
        parallel_state.destroy_model_parallel()
        differential.forget_the_last_model()
        few = mock.patch.object(recorder, "MOST_TOKENS", 20)
        with (
            contextlib.suppress(SystemExit),
            recording(out, against, steps=3),
            few if "few" in out.name else contextlib.nullcontext(),
        ):
            kind(job).run(job.steps)
            raise AssertionError("the recorder did not stop the job")


def pair(first, kind=Random, ours=None, **changes):
    settings = changes.pop("config", {})
    return (kind, first), (ours or kind, configured(first.but(**changes), **settings))


OVERFLOWING = {"initial_loss_scale": 2.0**20, "hysteresis": 1}
TWO_RANKS_FIRST = {
    "tp against pp": pair(BF16.but(tp=2), tp=1, pp=2, micro_batch=2, spec="te"),
    "pp against sp": pair(
        BF16.but(pp=2), pp=1, tp=2, spec="te", config={"sequence_parallel": True}
    ),
    "few watched": pair(BF16, tp=2, micro_batch=2, distributed_optimizer=True),
    "virtual stages": pair(
        configured(BF16, num_layers=4),
        ours=VirtualStages,
        pp=2,
        config={"virtual_pipeline_model_parallel_size": 2, **OVERLAPPED, **RECOMPUTED},
    ),
    "equal samples": pair(BF16.but(vocabulary=4), Trainer, tp=2, micro_batch=2),
    "fp16": pair(BF16.but(dtype=torch.float16), tp=2, spec="te"),
    "overflows": pair(BF16.but(dtype=torch.float16, batch=2, optimizer=OVERFLOWING), spec="te"),
    "routes": pair(
        configured(BF16, **MOE), spec="te", config={"expert_model_parallel_size": 2, **RECOMPUTED}
    ),
    "biased routes": pair(configured(BF16, **MOE, **BIASED), spec="te", micro_batch=2),
}
ONE_RANK = {"by hand": pair(Job(steps=20), ByHand, spec="te", micro_batch=2)}


@pytest.mark.parametrize(("world", "pairs"), [(2, TWO_RANKS_FIRST), (1, ONE_RANK)], ids=["2", "1"])
def test_right_jobs_agree(world, pairs, tmp_path):
    folders = {name: (tmp_path / f"stock {name}", tmp_path / name) for name in pairs}
    on_reference(run_each, [(folders[n][0], None, pairs[n][0]) for n in pairs], world=world)
    on_npu(run_each, [(*folders[n][::-1], pairs[n][1]) for n in pairs], world=world)
    reports = {name: compared(*folders[name]) for name in pairs}
    assert {name: r["first"] for name, r in reports.items() if r["first"]} == {}
    for name, report in reports.items():
        if name == "overflows":
            assert report["steps"] > 3 and "skipped" in report["notes"][0]
        else:
            assert (report["steps"], report["notes"]) == (3, []), name
        assert report["stages"]["backward"]["compared"] > 60, name


def pretrain_recorded(out, against, flags):
    with recording(out, against, steps=3):
        return pretrain.pretrain_here(out.parent, f"{pretrain.LLAMA} --bf16 {flags}".split())


def test_pretrain_with_dropout_agrees_and_is_stopped(tmp_path):
    stock, ours = tmp_path / "stock pretrain", tmp_path / "pretrain"
    options = {"init": False, "training": True}
    flags = "--hidden-dropout 0.1 --attention-dropout 0.1 --lr-warmup-iters 2 --train-iters 8"
    on_reference(pretrain_recorded, stock, None, f"{flags} {pretrain.PLAIN}", **options)
    flags += " --context-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce"
    flags += " --overlap-param-gather --micro-batch-size 2"
    flags += f" --save {tmp_path}/saved --save-interval 1"
    ranks = on_npu(pretrain_recorded, ours, stock, flags, world=2, **options)
    assert not list(tmp_path.glob("saved/iter_*"))
    assert [(rank["iterations"], rank["exit"]) for rank in ranks] == [([1, 2, 3], 0)] * 2
    report = compared(stock, ours)
    assert (report["first"], report["steps"], report["notes"]) == (None, 3, [])


def on_real_weights(out, against):
    """SmolLM2-135M has outliers and cancellation, which random weights lack."""
    weights, tokens = torch.load(out.parent / "weights", mmap=True)

    class Real(Trainer):
        def build_gpt(self):
            options = {"share_embeddings_and_output_weights": True, "rotary_base": 100000}
            return gpt_model(self.job, self.config, self.layer_spec(), **options)

        def place(self, gpt):
            own = weights
            for fused, alone in NORMS.items() if self.job.spec == "local" else ():
                own = {k.replace(fused, alone): v for k, v in own.items()}
            assert not gpt.load_state_dict(own, strict=False).unexpected_keys
            return gpt.to(device())

        def micro_batches(self):
            return [torch.tensor([tokens[128 * self.step :][:129]], device=device())]

    sizes = {"num_layers": 30, "hidden_size": 576, "ffn_hidden_size": 1536}
    sizes |= {"num_attention_heads": 9, "num_query_groups": 3, "perform_initialization": False}
    job = BF16.but(sequence=128, vocabulary=49152, config=sizes, optimizer=SGD)
    with recording(out, against):
        Real(job.but(spec="te" if on_npu_side() else "local")).run(1)


SGD = {"optimizer": "sgd", "lr": 1e-3}  # It needs less memory than Adam.
NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def convert(path):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = " ".join((ROOT / "LICENSE").read_text().split()[100:600])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    example = runpy.run_path(str(ROOT / "examples" / "finetune_smollm2.py"))
    weights = example["convert_weights"](source, SimpleNamespace(num_query_groups=3))
    torch.save((weights, tokens), path)


def test_real_weights_agree_in_bf16(tmp_path):
    on_npu(convert, tmp_path / "weights", timeout=800)
    on_reference(on_real_weights, tmp_path / "stock real", None, timeout=800)
    on_npu(on_real_weights, tmp_path / "real", tmp_path / "stock real", timeout=800)
    report = compared(tmp_path / "stock real", tmp_path / "real")
    print(report["stages"])
    assert (report["first"], report["notes"]) == (None, [])
