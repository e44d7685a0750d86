"""A plan's verdict, its advice, and the parts of its estimate."""

import shlex

import pytest

from npu_adapter.planning import advice, estimate, summary
from tests.support.command import npu_adapter
from tests.support.pretrain import BASE, LLAMA
from tests.support.ranks import ROOT, training_path

GIB = 2**30
A2 = estimate.CHIPS["A2"]


def stage(gib=1, counts=(), **further):
    return {
        "rank": 0,
        "peak_memory_bytes": int(gib * GIB),
        "counts": [[["work", "cube_seconds"], 1, 0], *counts],
        "communicators": 1,
        **{key: {} for key in ("memory_bytes", "first_step")},
        **{key: [] for key in ("memory_over_step", "activations_over_step")},
        **further,
    }


@pytest.mark.parametrize(
    ("gib", "verdict"), [(50.8, "fits"), (51, "tight"), (63.5, "tight"), (63.7, "does not fit")]
)
def test_to_fit_the_fullest_stage_leaves_a_margin_beside_hccls_buffers(gib, verdict):
    plan = summary.summarize([stage(), stage(gib)], A2)
    assert (plan["verdict"], plan["fits"]) == (verdict, verdict == "fits")
    assert [rank["verdict"] for rank in plan["ranks"]] == ["fits", verdict]


def test_the_estimate_credits_overlap_and_charges_the_host_and_the_busiest_experts():
    rates = estimate.Rates(link_bytes=1, launch_seconds=1, wait_seconds=10, load_spread=0.5)

    def seconds(*rows, **further):
        counts = [[key, each, 0] for *key, each in rows]
        return estimate.step_seconds([stage(1, counts, **further)], A2, rates) - 1

    route = "all_gather", "tensor model parallel", (0, 1)
    sent = "bytes", *route, 8
    assert seconds(sent) == 4
    assert seconds(sent, ("covered", *route, 8), ("cover", *route, 1)) == 3
    assert seconds(sent, ("covered", *route, 2), ("cover", *route, 9)) == 3
    assert [seconds(("work", "launches", count)) for count in (1, 3)] == [0, 2]
    assert seconds(("work", "waits", 1)) == 10
    alone, shared = (
        seconds(("work", "expert_seconds", 1), job={"experts": 8, "settings": {"expert": ranks}})
        for ranks in (1, 8)
    )
    assert (alone, shared) == pytest.approx((1, 2.02), abs=0.01)


def test_advice_gives_up_after_a_few_trials_and_leaves_a_scripts_own_flags_alone():
    settings = advice.Settings(8, 4, 1, 1, 1, 1, False, True, False, 0)._asdict()
    sizes = {"batch": 256, "tokens": 4096, "layers": 32, "key_heads": 8, "virtual_stages": 1}
    experts = {"experts": None, "expert_share": 0, "expert_tensor": None}
    job = {"settings": settings, "flags": "ms-swift", "even_stages": True, **sizes, **experts}
    parts = dict.fromkeys(("weights", "gradients", "optimizer", "temporaries"), GIB)
    plan = summary.summarize([stage(84, memory_bytes=parts | {"activations": 80 * GIB})], A2)
    given, tried = ["--micro_batch_size", "4", "--tuner_type", "full"], []

    def failing(ranks, arguments):
        tried.append((ranks, arguments))
        return {"error": "refused"}

    assert advice.smallest_change(plan, {**job, "flags": None}, given, failing) is None
    assert advice.smallest_change(plan, job, given, failing) is None
    assert len(tried) == advice.MOST_TRIALS
    assert tried[0] == (8, ["--tuner_type", "full", "--micro_batch_size", "2"])


LARGE = f"""{BASE} {LLAMA} --mock-data --bf16 --hidden-size 16384 --ffn-hidden-size 32768
    --num-attention-heads 128 --seq-length 1024 --max-position-embeddings 1024
    --global-batch-size 8"""


@pytest.mark.slow
@pytest.mark.megatron(since="0.16", until="0.17", training=True)
def test_a_job_that_does_not_fit_gets_a_change_with_which_it_does():
    job = ROOT / "tests/manual/scripts/pretrain_gpt.py", *shlex.split(LARGE)
    path = str(training_path() or "")
    result = npu_adapter("plan", "--ranks", 8, "--json", *job, PYTHONPATH=path)
    plan, change = result.report, result.report["smallest_change"]
    assert (result.returncode, plan["verdict"]) == (1, "does not fit")
    assert (change["flags"], change["ranks"]) == ("--use-distributed-optimizer", 8)
    assert change["verdict"] == "fits"
    assert change["peak_memory_bytes"] <= plan["largest_peak_that_fits"]
    # Three products with each weight, and none of the reduction of their gradients.
    weights, work = plan["ranks"][0]["memory_bytes"]["weights"] / 2, plan["ranks"][0]["micro_batch"]
    assert work["matmul_ms"] == pytest.approx(6 * 1024 * weights / 315e9, rel=0.02)
    assert work["matmul_ms"] < work["roofline_ms"] < 1.1 * work["matmul_ms"]
