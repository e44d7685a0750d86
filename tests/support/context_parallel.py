"""The tiny GPT under context parallelism, fed through Megatron's own batch cutters."""

import dataclasses
import itertools

import torch

from tests.support.gpt import Job, Trainer
from tests.support.rank import device, megatron_release, on_npu_side
from tests.support.ranks import on_reference, shared_reference
from tests.support.runs import assert_same_run


@dataclasses.dataclass(frozen=True)
class ContextJob(Job):
    steps: int = 6
    sequence: int = 32
    batch: int = 2
    micro_batch: int = 2
    window: int | None = None
    documents: tuple = ()  # Their lengths with padding. Without `packed`, a mask separates them.
    real: tuple = ()  # Their lengths without it.
    packed: bool = False

    def split(self, ranks, algorithm=None, **config):
        config = {**self.config, **config, "context_parallel_size": ranks}
        groups = {k: v for k, v in config.items() if k == "hierarchical_context_parallel_sizes"}
        if self.window:
            config["window_size"] = (self.window, 0)
        return self.but(config={**config, "cp_comm_type": algorithm}, groups=groups)


PLAIN = ContextJob()
PACKED = ContextJob(documents=(8, 24), packed=True, batch=1, micro_batch=1)
PADDED = PACKED.but(real=(5, 19))


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())


def zigzag_rows(lengths, ranks, rank):
    """The tokens of a rank, worked out apart from the adapter."""
    documents = torch.arange(sum(lengths)).split(list(lengths))
    chunks = [document.tensor_split(2 * ranks) for document in documents]
    return torch.cat([torch.cat([parts[rank], parts[-1 - rank]]) for parts in chunks])


def hidden_pairs(lengths, window=(None, 0), real=()):
    """The mask of documents laid end to end. Padding sees only itself."""
    blocks = []
    for length, tokens in zip(lengths, real or lengths, strict=True):
        place = torch.arange(length)
        left, right = (length if side is None else side for side in window)
        distance = place[:, None] - place
        seen = (distance <= left) & (distance >= -right) & (place < tokens)
        blocks.append(torch.where(place[:, None] < tokens, seen, distance == 0))
    return ~torch.block_diag(*blocks)


def cut_batch(batch):
    from megatron.core import parallel_state, utils

    if megatron_release() < (0, 18):
        return utils.get_batch_on_this_cp_rank(batch)
    group = parallel_state.get_context_parallel_group()
    return utils.get_batch_on_this_cp_rank(batch, False, cp_group=group)


def cut_packed_batch(batch, padded_lengths, real_lengths=()):
    """Return the batch and its PackedSeqParams, by the calls of each release's pretrain_gpt.py."""
    from megatron.core import parallel_state, utils
    from megatron.core.packed_seq_params import PackedSeqParams

    real, longest = cumulative(real_lengths or padded_lengths), max(padded_lengths)
    padded = cumulative(padded_lengths) if real_lengths else None
    packed = PackedSeqParams("thd", real, real, padded, padded, longest, longest)
    if megatron_release() < (0, 16):  # It has no cutter.
        ranks = parallel_state.get_context_parallel_world_size()
        rows = zigzag_rows(padded_lengths, ranks, parallel_state.get_context_parallel_rank())
        cut = {name: x[:, rows.to(x.device)] for name, x in batch.items()} if ranks > 1 else batch
        return cut, packed
    if megatron_release() < (0, 18):
        return utils.get_thd_batch_on_this_cp_rank(batch, real, padded, torch.tensor([longest]))
    lengths = {
        "cu_seqlens": real[None],
        "cu_seqlens_padded": padded[None] if real_lengths else None,
    }
    return cut_batch({**batch, **lengths}), packed


class ContextTrainer(Trainer):
    """Stock Megatron has no packing, so there a mask stands for it, and for the window."""

    def model_inputs(self, rows):
        job, lengths = self.job, self.job.documents or (self.job.sequence,)
        positions = torch.cat([torch.arange(length) for length in lengths])
        limits = torch.tensor(job.real or lengths).repeat_interleave(torch.tensor(lengths))
        batch = {
            "tokens": rows[:, :-1].contiguous(),
            "labels": rows[:, 1:].contiguous(),
            "position_ids": positions.repeat(len(rows), 1).to(device()),
            "loss_mask": (positions < limits).float().repeat(len(rows), 1).to(device()),
        }
        packed = None
        if job.packed and on_npu_side():
            batch, packed = cut_packed_batch(batch, lengths, job.real)
        elif job.window and on_npu_side():
            batch = cut_batch(batch)
        else:
            mask = hidden_pairs(lengths, (job.window, 0), job.real)[None, None].to(device())
            batch = cut_batch({**batch, "attention_mask": mask})
        tokens = sum(job.real or lengths) * len(rows)
        self.weights = batch["loss_mask"] * self.config.context_parallel_size / tokens
        return {
            "input_ids": batch["tokens"],
            "position_ids": batch["position_ids"],
            "attention_mask": batch.get("attention_mask"),
            "labels": batch["labels"],
            "packed_seq_params": packed,
        }

    def loss(self, token_losses):
        share = (token_losses.float() * self.weights).sum()
        # Megatron multiplies this by the group's size, expecting a share of the mean.
        return share / self.config.context_parallel_size, {"loss": share.detach().clone()}


def train_each(jobs):
    """Train several jobs in one start of the ranks."""
    from megatron.core import parallel_state

    runs = {}
    for name, job in jobs.items():
        runs[name] = ContextTrainer(job).run(job.steps)
        parallel_state.destroy_model_parallel()
    return runs


def assert_matches_one_rank(run, job, tolerance=1e-4):
    data = "llama", "steps", "batch", "micro_batch", "window", "documents", "real"
    expected = _on_one_rank(*((name, getattr(job, name)) for name in data))
    assert_same_run(run, expected, tolerance)


@shared_reference
def _on_one_rank(*fields):
    return on_reference(train_each, {"stock": ContextJob(**dict(fields))})[0]["stock"]
