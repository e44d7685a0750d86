"""Reference: stock Megatron, which adds the embedding's whole table in its DDP hook."""

import pytest
import torch

from tests.support import gpt
from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu, on_reference

FUSED = {"gradient_accumulation_fusion": True}


class Trainer(gpt.Trainer):
    """Ties the table to the output layer, or penalises it in every other micro-batch."""

    def __init__(self, job, second_use):
        self.second_use, self.losses = second_use, 0
        super().__init__(job)

    def build_gpt(self):
        options = {
            "position_embedding_type": "learned_absolute",
            "share_embeddings_and_output_weights": self.second_use == "tied",
        }
        return gpt.gpt_model(self.job, self.config, self.layer_spec(), **options)

    def loss(self, token_losses):
        loss, report = super().loss(token_losses)
        self.losses += 1
        if self.second_use == "penalty" and self.losses % 2 == 0:
            loss = loss + self.gpt.embedding.word_embeddings.weight.square().sum()
        return loss, report


def gradients_of_the_table(job, second_use):
    trainer, gradients = Trainer(job, second_use), []
    table = trainer.gpt.embedding.word_embeddings.weight
    if second_use != "tied":  # As when only new tokens are trained.
        is_new = torch.arange(len(table), device=table.device)[:, None] % 2
        table.register_hook(lambda gradient: gradient * is_new)
    for _ in range(3):
        trainer.train_step()
        gradients.append(table.main_grad.clone())
    return gradients


def compare(job, second_use=None, world=1):
    expected = on_reference(gradients_of_the_table, job, second_use, world=world)
    fused = job.but(config={**job.config, **FUSED})
    found = on_npu(gradients_of_the_table, fused, second_use, world=world)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.feature("Embedding's gradient under accumulation fusion")
def test_hooked_gradients_add_up_over_micro_batches_and_ranks_with_overlapped_reduction():
    compare(gpt.Job(ddp={"overlap_grad_reduce": True}), world=2)


def test_shards_of_the_table_get_only_their_own_tokens():
    compare(gpt.Job(tp=2, micro_batch=2, config={"deterministic_mode": True}), world=2)


@pytest.mark.parametrize("second_use", ["tied", "penalty"])
def test_another_use_of_the_table_keeps_its_gradient(second_use):
    compare(gpt.Job(), second_use)


def waits_of_a_lookup(patched):
    import npu_adapter
    from npu_adapter import emulator

    if not patched:
        npu_adapter.undo("embedding")
    table = gpt.Trainer(gpt.Job(tp=2)).gpt.embedding.word_embeddings
    tokens = torch.arange(64).npu()[None]
    emulator.reset_usage()
    table(tokens).sum().backward()
    return emulator.usage().syncs.total()


@needs_emulator
def test_the_host_does_not_wait_for_the_masks_of_a_sharded_table():
    assert on_npu(waits_of_a_lookup, True, world=2) == [0, 0]
    assert min(on_npu(waits_of_a_lookup, False, world=2)) >= 2


def tables_by_rows_and_whole():
    """For each use of the table: main_grad after two micro-batches, and whether rows were added."""
    from megatron.core import parallel_state

    import npu_adapter
    from npu_adapter import emulator

    def run(use):
        parallel_state.destroy_model_parallel()
        trainer = Trainer(gpt.Job(dtype=torch.bfloat16, vocabulary=128), use)
        table = trainer.gpt.embedding.word_embeddings.weight
        if use == "hook":
            table.register_hook(lambda gradient: [gradient.data.add_(1), None][1])
        rows = torch.randint(8, (1, 17), generator=torch.Generator().manual_seed(0)).npu()
        trainer.micro_batches = lambda: [rows, rows + 4]
        emulator.reset_usage()
        trainer.passes()
        return table.main_grad.cpu(), emulator.usage().launches["_index_put_impl_"]

    uses = [None, "hook", "penalty", "tied"]
    ours = list(map(run, uses))
    npu_adapter.undo("embedding")
    return ours, list(map(run, uses))


@needs_emulator
def test_only_a_table_that_is_one_lookups_is_added_by_rows_and_to_the_bit():
    ours, whole = on_npu(tables_by_rows_and_whole, deterministic=True)[0]
    assert [a[1] - b[1] for a, b in zip(ours, whole, strict=True)] == [2, 0, 1, 0]
    assert all(table.any() for table, _ in ours)
    torch.testing.assert_close([a[0] for a in ours], [b[0] for b in whole], rtol=0, atol=0)
