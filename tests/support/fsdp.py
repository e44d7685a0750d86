"""A tiny transformer in plain torch, and one training loop for sharded and whole models."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.ranks import compared_with, on_npu

VOCABULARY, SEQUENCE, BATCH = 37, 8, 4
PLAN = {
    "embedding": "embedding_rowwise",
    "blocks.*.attention.[qkv]": "colwise",
    "blocks.*.attention.out": "rowwise",
    "blocks.*.mlp.0": "colwise",
    "blocks.*.mlp.2": "rowwise",
    "head": "colwise_gather_output",
}


def causal_attention(query, key, value):
    inputs = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(*inputs, is_causal=True).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width, order):
        from npu_adapter.parallel import DistributedAttention

        super().__init__()
        self.head_dim = 4
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.core = DistributedAttention(causal_attention, order=order) if order else None

    def forward(self, hidden):
        heads = (f(hidden).unflatten(2, (-1, self.head_dim)) for f in (self.q, self.k, self.v))
        return self.out((self.core or causal_attention)(*heads).flatten(2))


class Block(nn.Module):
    def __init__(self, width, dropout, order):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.dropout = Attention(width, order), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))

    def forward(self, hidden):
        hidden = hidden + self.dropout(self.attention(self.first_norm(hidden)))
        return hidden + self.dropout(self.mlp(self.second_norm(hidden)))


class Toy(nn.Module):
    """Its vocabulary divides among no number of ranks."""

    def __init__(self, width=16, layers=2, dropout=0.0, order=None, tied=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout, order) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden=hidden)
        self.logits = self.head(hidden)
        return functional.cross_entropy(self.logits.flatten(0, 1).float(), labels.flatten())


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE + 1), generator=generator)
    return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:].contiguous()}


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(model, mesh=None, steps=range(3), optimizer=None, batches=batch_of, **context):
    """Return each step's loss and gradient norm. Without a mesh, in plain torch on the CPU."""
    optimizer = optimizer or adam(model)
    figures = []
    for step in steps:
        figures += (_sharded_step if mesh else _whole_step)(model, mesh, batches(step), context)
        optimizer.step()
        optimizer.zero_grad()
    return [figure.item() for figure in figures]


def _whole_step(model, mesh, batch, context):
    loss = _backward(model(**batch))
    return loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def _sharded_step(model, mesh, batch, context):
    from npu_adapter import parallel

    share, shares = parallel.data_share(mesh)
    batch = {name: value.chunk(shares)[share].to("npu") for name, value in batch.items()}
    with parallel.training_context(model, mesh, batch, **context) as part:
        loss = _backward(model(**part))
    norm = parallel.clip_grad_norm_(model.parameters(), 0.5, mesh)
    return parallel.average_loss(loss, mesh), norm


def _backward(output):
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss.detach()


def save(state, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(state, str(folder))


def load(state, folder):
    from megatron.core import dist_checkpointing

    return dist_checkpointing.load(state, str(folder))


def run_cases(functions, world, *args):
    """Run all functions in one set of ranks. Return, by function, what each rank returned."""
    ranks = on_npu(_call_each, functions, args, world=world)
    return dict(zip(functions, zip(*ranks, strict=True), strict=True))


def _call_each(functions, args):
    return [function(*args) for function in functions]


def unsharded(**options):
    compared_with("unsharded torch on the CPU")
    return pytest.approx(train(Toy(**options)), rel=1e-4)


@functools.cache
def mesh_of(**sizes):
    from npu_adapter.parallel import build_mesh

    return build_mesh(**sizes)


def sharded(model, sizes=None, **options):
    from npu_adapter.parallel import parallelize

    mesh = mesh_of(**(sizes or {}))
    return parallelize(model, mesh, **options), mesh
