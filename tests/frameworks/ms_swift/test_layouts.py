"""Each parallel layout against one rank, over three steps."""

import pytest

from tests.frameworks.ms_swift.jobs import FP32

LAYOUTS = {
    "tp": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
    "pp": {"pipeline_model_parallel_size": 2},
    "cp": {"context_parallel_size": 2},
    "ep": {"expert_model_parallel_size": 2},
}
BATCHES = {"packed": {"packing": True}, "padded": {"padding_free": False}}
# Relative, for the loss and the gradient norm. In bf16 a token may go to another expert.
TOLERANCES = {"fp32": (2e-5, 2e-4), "bf16": (3e-3, 3e-2)}

CORE = {
    ("qwen3_moe", "lora", "packed", "tp", "fp32"),
    ("qwen3_moe", "lora", "packed", "ep", "fp32"),
    ("qwen3", "full", "packed", "cp", "bf16"),
    ("qwen3", "full", "packed", "pp", "bf16"),
}


def cases():
    every = [
        (kind, tuner, batches, layout, dtype)
        for kind, dtype in [("qwen3", "bf16"), ("qwen3_moe", "fp32")]
        for tuner in ("full", "lora")
        for batches in BATCHES
        for layout in LAYOUTS
        if layout != "ep" or kind == "qwen3_moe"
    ]
    every += [("qwen3_moe", "lora", "packed", layout, "bf16") for layout in ("tp", "ep")]
    assert set(every) >= CORE
    return [pytest.param(*case, marks=() if case in CORE else pytest.mark.slow) for case in every]


def tuning(train, kind, tuner):
    """LoRA's first values depend on the layout, so every job starts from one trained adapter."""
    if tuner == "full":
        return {"tuner_type": "full"}
    lora = {"tuner_type": "lora", "merge_lora": False}
    return {**lora, "adapters": train(kind, **lora).folder / "checkpoint-3"}


def assert_same_steps(job, reference, dtype):
    for name, tolerance in zip(("loss", "grad_norm"), TOLERANCES[dtype], strict=True):
        print(name, job.logged(name), reference.logged(name))
        assert len(set(reference.logged(name))) == 3
        assert job.logged(name) == pytest.approx(reference.logged(name), rel=tolerance)


@pytest.mark.parametrize(("kind", "tuner", "batches", "layout", "dtype"), cases())
def test_sft(train, kind, tuner, batches, layout, dtype):
    options = {
        **tuning(train, kind, tuner),
        **BATCHES[batches],
        **(FP32 if dtype == "fp32" else {}),
    }
    reference = train(kind, **options)
    assert_same_steps(train(kind, world=2, **options, **LAYOUTS[layout]), reference, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {**LAYOUTS["cp"], "apply_rope_fusion": True},
        {**LAYOUTS["ep"], "moe_permute_fusion": True, "overlap_grad_reduce": True},
        {**LAYOUTS["tp"], **LAYOUTS["ep"], "recompute_granularity": "none"},
        {
            **LAYOUTS["pp"],
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        },
    ],
    ids=["rope_fusion", "permute_fusion", "tp_and_ep", "recompute"],
)
def test_options_that_change_only_speed(train, options):
    common = {**tuning(train, "qwen3_moe", "lora"), **BATCHES["packed"], **FP32}
    job = train("qwen3_moe", world=2, **common, **options)
    assert_same_steps(job, train("qwen3_moe", **common), "fp32")


@pytest.mark.parametrize(
    ("tuner", "layout"),
    [
        ("full", LAYOUTS["tp"]),
        pytest.param(
            "lora",
            {**LAYOUTS["tp"], **LAYOUTS["ep"], "moe_shared_expert_overlap": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["full-tp", "lora-tp-ep-overlap"],
)
def test_qwen3_next(train, tuner, layout):
    common = {**tuning(train, "qwen3_next", tuner), **BATCHES["packed"], **FP32}
    job = train("qwen3_next", world=2, **common, **layout)
    assert_same_steps(job, train("qwen3_next", **common), "fp32")


@pytest.mark.slow
def test_new_layers_of_multi_token_prediction_under_context_parallelism(train):
    common = {"tuner_type": "full", "mtp_num_layers": 1, "mtp_loss_scaling_factor": 1, **FP32}
    job = train("qwen3", world=2, **common, **LAYOUTS["cp"])
    assert_same_steps(job, train("qwen3", **common), "fp32")


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dense_lora_under_tensor_parallelism_in_fp32(train, sequence_parallel):
    common = {**tuning(train, "qwen3", "lora"), **FP32}
    layout = {**LAYOUTS["tp"], "sequence_parallel": sequence_parallel}
    assert_same_steps(train("qwen3", world=2, **common, **layout), train("qwen3", **common), "fp32")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_dpo(train, tuner, layout):
    options = {"rlhf_type": "dpo", **tuning(train, "qwen3_moe", tuner), **FP32, "lr": 2e-4}
    reference = train("qwen3_moe", "rlhf", **options)
    if tuner == "full":
        # The policy starts as the reference model.
        assert reference.logged("loss")[0] == pytest.approx(0.693147, abs=1e-5)
    job = train("qwen3_moe", "rlhf", world=2, **options, **LAYOUTS[layout])
    assert_same_steps(job, reference, "fp32")
