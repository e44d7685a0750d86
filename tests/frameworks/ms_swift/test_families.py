"""Three steps of each family and task through ms-swift, against transformers on the host.

With --store-results, the outcomes go to ci/families-results.json, and `make docs` makes the
manual's table from that.
"""

import functools
import itertools
import json
from pathlib import Path

import datasets
import numpy
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests.frameworks.ms_swift import families, inputs, jobs, reference
from tests.frameworks.ms_swift.families import FAMILIES
from tests.frameworks.ms_swift.results import RESULTS
from tests.support.releases import installed_version, release_of

SETTINGS = {
    **jobs.FP32,
    "tuner_type": "full",
    "dataset_shuffle": False,
    "train_dataloader_shuffle": False,
    "max_length": 512,
    "lr": reference.LR,
    "adam_eps": reference.EPSILON,
    "weight_decay": 0,
    # transformers does not balance the experts.
    "megatron_extra_kwargs": '{"moe_router_bias_update_rate": 0}',
}
WITH_IMAGES = {
    "external_plugins": Path(__file__).with_name("templates.py"),
    "freeze_vit": False,
    "freeze_aligner": False,
}
LAYOUTS = {
    "one": {},
    "tp": {"world": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True},
    "pp": {"world": 2, "pipeline_model_parallel_size": 2},
    "cp": {"world": 2, "context_parallel_size": 2},
}
FSDP = {"world": 2, "use_megatron_fsdp": True, "env": {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}}
TASKS = {
    "reward models": {"rlhf_type": "rm"},
    "DPO": {"rlhf_type": "dpo", "beta": 0.1},
    "KTO": {"rlhf_type": "kto", "beta": 0.1, "undesirable_weight": 0.7},
    "GKD": {"rlhf_type": "gkd", "beta": 0.3, "temperature": 0.9, "lmbda": 0},
}
CORE = {("Qwen3.5-MoE", "one"), ("GLM-5", "one"), ("reward models", "one"), ("KTO", "one")}


def cases(names):
    for name, layout in itertools.product(names, LAYOUTS):
        marks = [] if (name, layout) in CORE else [pytest.mark.slow]
        if name in FAMILIES:
            marks.append(pytest.mark.megatron(since=FAMILIES[name].since))
        yield pytest.param(name, layout, marks=marks)


def needs(family):
    """The flags, as the manual shows them."""
    given = {"": family.flags, "with CP ": family.cp_flags}
    words = [f"{when}`{' '.join(jobs.flags(flags))}`" for when, flags in given.items() if flags]
    return ", ".join(
        words + ["no CP"] * (family.cp_flags is None) + ["0.19 for CP"] * family.has_delta_net
    )


def refusal_of_cp(family):
    if family.has_delta_net and release_of(installed_version()) < (0, 19):
        return "Gated delta net does not support context parallel"
    return "Set --context_parallel_size 1" if family.cp_flags is None else None


def with_images(rows, folder):
    """In each batch, rows with one image, two and none."""
    pixels = numpy.random.default_rng(0)
    for index, row in enumerate(rows):
        sizes = [[(56, 84)], [(84, 56), (56, 56)], [], []][(index + index // 4) % 4]
        row["images"] = [str(folder / f"{index}.{number}.png") for number in range(len(sizes))]
        for path, size in zip(row["images"], sizes, strict=True):
            Image.fromarray(pixels.integers(256, size=(*size, 3), dtype="uint8")).save(path)
        question = row["messages"][0]
        question["content"] = "see <image>" * len(sizes) + question["content"]
    return rows


def rows_with(*columns):
    rows = inputs.conversations(reference.STEPS * reference.BATCH)
    rows = [{**row, "label": index % 5 != 0} for index, row in enumerate(rows)]
    return [{name: row[name] for name in ("messages", *columns)} for row in rows]


@pytest.fixture(scope="module")
def folder_of(home):
    @functools.cache
    def folder_of(name, seed=0):
        families.write(FAMILIES[name], folder := home / f"{name}-{seed}", seed)
        return folder

    return folder_of


@pytest.fixture(scope="module")
def fine_tuning(folder_of):
    """The rows of a family's job, and what transformers makes of them."""

    @functools.cache
    def fine_tuning(name):
        family, rows = FAMILIES[name], rows_with()
        rows = with_images(rows, folder_of(name)) if family.images else rows
        losses = reference.Losses(families.processor(family), family.images)
        return rows, reference.train(reference.load(folder_of(name)), rows, losses.sft)

    return fine_tuning


@pytest.fixture
def run(folder_of, training, tmp_path):
    def run(name, rows, command="sft", layout="one", **options):
        family = FAMILIES[name]
        inputs.write_rows(rows, tmp_path / "rows.jsonl")
        given = {**training("qwen3"), **SETTINGS, **LAYOUTS[layout]}
        given |= {"model": folder_of(name), "model_type": family.kind}
        given["dataset"] = tmp_path / "rows.jsonl"
        if family.images:
            given |= {**WITH_IMAGES, "template": f"chatml_{family.kind}"}
        if layout == "tp" and family.has_experts:
            given["expert_model_parallel_size"] = 2
        folder = tmp_path / f"job{len(list(tmp_path.glob('job*.0.log')))}"
        return jobs.run(command, folder, **given | options)

    return run


def assert_same_training(job, expected, auto=None):
    print(job.logged("loss"), expected.losses, job.logged("grad_norm"), expected.gradient_norms)
    exported = reference.load(job.folder / f"checkpoint-{reference.STEPS}", auto).state_dict()
    errors = {}
    for name, after in expected.after.items():
        update = after - expected.before[name]
        # The second term is the rounding of the weights themselves.
        allowed = 2e-3 * update.norm() + 3e-7 * after.norm()
        if not (error := (exported[name] - after).norm()) <= allowed:
            errors[name] = round((error / update.norm()).item(), 4)
    print("Wrong updates:", errors)
    assert job.logged("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.logged("grad_norm") == pytest.approx(expected.gradient_norms, rel=1e-4)
    assert not errors


@pytest.mark.parametrize(("name", "layout"), list(cases(FAMILIES)))
def test_family(run, fine_tuning, record_property, name, layout):
    family = FAMILIES[name]
    kind = "images" if family.images else "text"
    record_property("family", (name, layout, kind, needs(family)))
    rows, expected = fine_tuning(name)
    if layout == "cp" and (refusal := refusal_of_cp(family)):
        with pytest.raises(AssertionError, match=refusal):
            run(name, rows, layout=layout, **family.flags)
        return
    flags = family.flags | (family.cp_flags if layout == "cp" else {})
    assert_same_training(run(name, rows, layout=layout, **flags), expected)


@pytest.mark.parametrize(("name", "layout"), list(cases(TASKS)))
def test_task(run, folder_of, record_property, name, layout):
    record_property("family", (name, layout, "task", ""))
    options, losses = dict(TASKS[name]), reference.Losses(inputs.byte_tokenizer())
    settings = {key: value for key, value in options.items() if key not in ("rlhf_type", "lmbda")}
    start, auto = folder_of("Qwen3-MoE"), None
    frozen = reference.load(start).requires_grad_(False)
    if name == "reward models":
        rows = seen = rows_with("rejected_response")
        # A job that learns nothing exports the new head as it is drawn.
        drawn = run("Qwen3-MoE", rows, "rlhf", layout, **options, lr=0, train_iters=1)
        start, auto = drawn.folder / "checkpoint-1", transformers.AutoModelForSequenceClassification
        loss = losses.reward
    elif name == "DPO":
        rows = seen = rows_with("rejected_response")
        loss = functools.partial(losses.dpo, frozen=frozen, **settings)
    elif name == "KTO":
        rows = rows_with("label")
        # ms-swift shuffles these rows whatever it is told.
        seen = list(datasets.Dataset.from_list(rows).shuffle(42))
        loss = functools.partial(losses.kto, frozen=frozen, **settings)
    else:
        rows = seen = rows_with()
        options |= {"teacher_model": folder_of("Qwen3", seed=1), "teacher_model_type": "qwen3"}
        teacher = reference.load(options["teacher_model"]).requires_grad_(False)
        loss = functools.partial(losses.gkd, teacher=teacher, **settings)
    job = run("Qwen3-MoE", rows, "rlhf", layout, **options)
    assert_same_training(job, reference.train(reference.load(start, auto), seen, loss), auto)
    if name == "KTO":
        assert max(job.logged("kl")) > 0


@pytest.mark.slow
def test_qwen3_vl_moe_with_its_experts_transposed_as_they_are_published(run, fine_tuning):
    rows, expected = fine_tuning("Qwen3-VL-MoE")
    published = run("Qwen3-VL-MoE", rows, lr=0, train_iters=1).folder / "checkpoint-1"
    stored = load_file(published / "model.safetensors")
    assert stored["model.language_model.layers.0.mlp.experts.down_proj"].shape == (8, 48, 64)
    assert_same_training(run("Qwen3-VL-MoE", rows, model=published), expected)


@pytest.mark.slow
def test_peft_reads_the_whole_of_glm4s_adapter(run, folder_of):
    job = run("GLM-4", rows_with(), layout="tp", tuner_type="lora", merge_lora=True)
    base, name = reference.load(folder_of("GLM-4")), "model.layers.0.mlp.gate_up_proj.weight"
    before = reference.weights(base)
    found = peft.PeftModel.from_pretrained(base, job.folder / "checkpoint-3").merge_and_unload()
    assert not torch.equal(found.state_dict()[name], before[name])
    expected = reference.load(job.folder / "checkpoint-3-merged").state_dict()
    torch.testing.assert_close(found.state_dict(), expected)


@pytest.mark.slow
def test_gemma4_on_another_backend_refuses_images_and_exports_its_setting(run, fine_tuning):
    with pytest.raises(AssertionError, match="Add --attention_backend unfused"):
        run("Gemma-4-26B", fine_tuning("Gemma-4-26B")[0], padding_free=False)
    job = run("Gemma-4-26B", rows_with(), padding_free=False, train_iters=1)
    config = transformers.AutoConfig.from_pretrained(job.folder / "checkpoint-1")
    assert config.text_config.use_bidirectional_attention == "vision"


@pytest.mark.slow
def test_megatron_fsdp_exports_every_expert_and_trains_on(run, fine_tuning):
    rows, expected = fine_tuning("Qwen3-MoE")
    assert_same_training(run("Qwen3-MoE", rows, **FSDP, save_steps=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("tuner", "suffix"), [("full", ""), ("lora", "-merged")])
def test_megatron_fsdp_exports_beside_its_checkpoint_in_bf16(run, folder_of, tuner, suffix):
    def weights(folder):
        tensors = sorted(load_file(folder / "model.safetensors").items())
        return torch.cat([tensor.bfloat16().float().flatten() for _, tensor in tensors])

    options = {"torch_dtype": "bfloat16", "bf16": True, "no_save_optim": False, "tuner_type": tuner}
    plain, sharded = (
        weights(run("Qwen3-MoE", rows_with(), **options, **layout).folder / f"checkpoint-3{suffix}")
        for layout in ({"world": 2}, FSDP)
    )
    # The two round differently, and a token may go to another expert.
    assert (sharded - plain).norm() < 0.1 * (plain - weights(folder_of("Qwen3-MoE"))).norm()


def test_the_stored_results_are_those_of_these_families_and_flags():
    stored = {name: row["flags"] for name, row in json.loads(RESULTS.read_text()).items()}
    assert stored == {name: needs(family) for name, family in FAMILIES.items()} | dict.fromkeys(
        TASKS, ""
    )
