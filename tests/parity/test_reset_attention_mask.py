"""Reference: stock Megatron's ``pretrain()`` under the local spec, on one rank with the mask."""

import functools

import pytest
import torch

from tests.support import pretrain as script
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.16", training=True)

FLAGS = f"{script.LLAMA} --reset-attention-mask --num-layers 4 --train-iters 2 --micro-batch-size 2"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
NO_MASK = "--no-create-attention-mask-in-dataloader"


def write_short_documents(prefix):
    import numpy
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    from megatron.training import get_tokenizer

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.int32)
    for start in range(300):
        document = [*((start + n) % 60 for n in range(start % 11)), get_tokenizer().eod]
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


def forward(batches, model):
    """As Megatron's pretrain_gpt.py: a stage in the middle of the pipeline loads nothing."""
    from megatron.core.utils import get_attr_wrapped_model

    if not any(get_attr_wrapped_model(model, end) for end in ("pre_process", "post_process")):
        return model(None, None, None), None
    batch = {name: script._own_tokens(name, x).to(device()) for name, x in next(batches).items()}
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    return model(*inputs, labels=batch["labels"]), functools.partial(
        script._loss, batch["loss_mask"]
    )


def pretrain_here(folder, flags):
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    init = GPTDatasetConfig.__init__

    def follow_flags(config, **fields):
        fields.update(reset_attention_mask=True, create_attention_mask=NO_MASK not in flags)
        init(config, **fields)

    GPTDatasetConfig.__init__ = follow_flags
    script.write_corpus, script._forward = write_short_documents, forward
    return script.pretrain_here(folder, f"{FLAGS} {flags}".split())


def last_rank(folder, flags, side=on_npu, **options):
    return side(pretrain_here, folder, flags, init=False, training=True, **options)[-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("documents")


@pytest.fixture(scope="module")
def stock(folder):
    return last_rank(folder, script.PLAIN, on_reference)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            f"{INTERLEAVED} {RECOMPUTED}",
            id="middle stages",
            marks=pytest.mark.feature("--reset-attention-mask in a pipeline"),
        ),
        pytest.param(f"{NO_MASK} --context-parallel-size 2 --cp-comm-type p2p", id="no mask, ring"),
        pytest.param("--context-parallel-size 2", id="Ulysses", marks=pytest.mark.slow),
        pytest.param(
            f"{NO_MASK} --tensor-model-parallel-size 2 {script.PLAIN}",
            id="no mask, local spec",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_documents_stay_apart(flags, folder, stock):
    assert_same_run(last_rank(folder, flags, world=2), stock)


@pytest.mark.slow
def test_off_the_middle_stages_let_documents_see_each_other(folder, stock):
    ours = last_rank(folder, INTERLEAVED, world=2, disable=["reset_attention_mask"])
    assert abs(ours["losses"][0] - stock["losses"][0]) > 1e-3


def test_it_is_refused_without_the_attention_patch(folder):
    with pytest.raises(RankFailure, match=r"--reset-attention-mask.*DISABLE=attention"):
        last_rank(folder, NO_MASK, disable=["attention"])
