"""The trainer of ROLL's mcore_adapter, in a miniature. The real one is not on PyPI."""

from types import SimpleNamespace

import pytest
import torch

from npu_adapter.patches.frameworks.mcore_adapter.logic import with_aligned_documents

CONFIG = {
    "context_parallel_size": 2,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "sequence_parallel": False,
    "variable_seq_lengths": False,
    "num_moe_experts": None,
    "calculate_per_token_loss": False,
}
PACKS = {
    "input_ids": torch.arange(1, 13).view(2, 6),
    "labels": torch.arange(21, 33).view(2, 6),
    "attention_mask": torch.tensor([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 0, 0]]),
}


def trainer(**config):
    return SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(**CONFIG | config)))


def aligned(**config):
    return with_aligned_documents(lambda _, inputs: inputs, trainer(**config), PACKS)


def test_each_document_is_padded_with_tokens_that_are_not_learned():
    pack = aligned()
    assert pack["attention_mask"].tolist() == [[1] * 4 + [2] * 4 + [3] * 4]
    assert pack["labels"].tolist() == [[21, 22, -100, -100, 23, 24, 25, -100, 27, 28, 29, 30]]
    assert pack["input_ids"][pack["labels"] > 0].tolist() == [1, 2, 3, 4, 5, 7, 8, 9, 10]


@pytest.mark.parametrize(
    "config",
    [
        {"context_parallel_size": 1},
        {"pipeline_model_parallel_size": 2},
        {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather"},
    ],
)
def test_a_pack_stays_where_its_length_must(config):
    assert aligned(**config) is PACKS
