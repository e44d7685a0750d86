"""Hugging Face models, built tiny from a config, against their unsharded losses."""

import pytest
import torch
import torch.distributed as dist

from tests.support.errors import error_of
from tests.support.fsdp import SEQUENCE, VOCABULARY, batch_of, train
from tests.support.ranks import compared_with, on_npu

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def build(family="Llama", **changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": VOCABULARY, "initializer_range": 0.2, **sizes, **heads, **changes}
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def tokens(step):
    return {"input_ids": (ids := batch_of(step)["input_ids"]), "labels": ids}


def padded_tokens(step):
    """The two halves of a sequence have different numbers of labels, and padding lies between."""
    ids = tokens(step)["input_ids"]
    mask = torch.ones_like(ids)
    mask[:, [2, SEQUENCE - 2, SEQUENCE - 1]] = 0
    return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100), "attention_mask": mask}


def compare(model, sizes, options, context):
    from npu_adapter.parallel import build_mesh, parallelize

    mesh = build_mesh(**sizes)
    ours = train(parallelize(build(**model), mesh, **options), mesh, **context)
    if dist.get_rank() == 0:
        return ours, train(build(**model), batches=context.get("batches", tokens))


def the_example_and_context_parallelism():
    from examples import fsdp2_llama

    results = {
        "FSDP 2 x TP 2": fsdp2_llama.compare(3, tensor=2),
        "HSDP 2 x 2": fsdp2_llama.compare(3, replicate=2),
    }
    options = {"activation_checkpointing": "full"}
    results["context"] = compare({}, {"context": 2}, options, {"batches": padded_tokens})
    return results, refusals()


def refusals():
    from npu_adapter.parallel import build_mesh, parallelize, training_context

    mesh = build_mesh(context=4)
    packed = {**tokens(0), "position_ids": torch.arange(4).repeat(4, 2)}
    return {
        "2 query or key-value heads": error_of(parallelize, build(), build_mesh(tensor=4)),
        "packed documents": error_of(training_context(build(), mesh, packed).__enter__),
    }


@pytest.fixture(scope="module")
def llama():
    compared_with("unsharded transformers")
    return on_npu(the_example_and_context_parallelism, world=4, env=OFFLINE)[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["FSDP 2 x TP 2", "HSDP 2 x 2"])
def test_llama_matches_the_unsharded_losses(llama, layout):
    ours, whole = zip(*llama[0][layout], strict=True)
    assert ours == pytest.approx(whole, abs=1e-4, rel=0)
    assert whole[-1] < whole[0]


@pytest.mark.slow
def test_context_parallel_llama_with_padding_and_uneven_labels(llama):
    ours, whole = llama[0]["context"]
    assert ours == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
def test_what_cannot_be_split_is_refused(llama):
    for wanted, error in llama[1].items():
        assert error and error.startswith("UnsupportedError") and wanted in error


VARIANTS = {
    "tied weights, without sequence parallelism": (
        {"tie_word_embeddings": True},
        {"tensor": 2},
        {},
        {"batches": padded_tokens},
    ),
    "head norms, with every split of the sequence": (
        {"family": "Qwen3"},
        {"tensor": 2, "context": 2},
        {"sequence_parallel": True, "activation_checkpointing": "selective"},
        {"batches": tokens, "loss_parallel": True},
    ),
    "a sliding window, and fewer key-value heads than ranks": (
        {"family": "Mistral", "sliding_window": 3},
        {"context": 4},
        {},
        {"batches": tokens},
    ),
    "replicas of offloaded tensor shards": (
        {},
        {"replicate": 2, "tensor": 2},
        {"cpu_offload": True},
        {"batches": tokens},
    ),
}


def variants():
    return {name: compare(*variant) for name, variant in VARIANTS.items()}


@pytest.mark.slow
def test_other_models_and_layouts_match_too():
    for name, (ours, whole) in on_npu(variants, world=4, env=OFFLINE)[0].items():
        assert ours == pytest.approx(whole, rel=1e-4), name
