"""Reference: the samples that stock Megatron draws from a folder that all ranks share."""

from argparse import Namespace

import pytest
import torch.distributed as dist

from tests.support.pretrain import PLAIN, pretrain, write_corpus
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run


class Tokenizer:
    eod, vocab_size = 63, 64
    unique_identifiers = "words"


def samples(folder, reads=True):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=16,
        blend=([str(folder.parent / name) for name in "ab"], [0.3, 0.7]),
        split="100,0,0",
        path_to_cache=str(folder),
        tokenizer=Tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    train, *_ = BlendedMegatronDatasetBuilder(GPTDataset, [20, 0, 0], lambda: reads, config).build()
    return train and [train[index]["tokens"].tolist() for index in range(20)]


def on_one_folder(folder):
    for name in "ab":
        write_corpus(folder / name)
    return samples(folder / "stock")


def on_two_nodes(folder):
    """Rank 0 is one node. The other has two ranks, of which the first reads no data."""
    from npu_adapter.patches.features.node_local_data.logic import note_the_node

    rank = dist.get_rank()
    node, local_rank = (0, 0) if rank == 0 else (1, rank - 1)
    note_the_node(Namespace(no_shared_storage=True, local_rank=local_rank))
    return [samples(folder / name, rank != 1) for name in (f"node{node}", "shared")]


def test_each_node_builds_the_indices_that_rank_0_would(tmp_path):
    (stock,) = on_reference(on_one_folder, tmp_path)
    first, middle, last = on_npu(on_two_nodes, tmp_path, world=3)
    assert first == last == [stock, stock] and middle == [None, None]


@pytest.mark.feature("`--no-shared-storage`")
def test_pretrain_with_the_flag_trains_as_stock_megatron(tmp_path):
    (ours,) = pretrain(tmp_path, f"{PLAIN} --no-shared-storage")
    assert_same_run(ours, pretrain(tmp_path, PLAIN, side=on_reference)[0])
