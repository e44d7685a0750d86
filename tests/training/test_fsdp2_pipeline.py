"""Stages that are built on the meta device, sharded, and run by torch's pipeline schedule."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.fsdp import Toy, adam, batch_of, train
from tests.support.ranks import compared_with, on_npu


class Stage(nn.Module):
    def __init__(self, whole, index):
        super().__init__()
        self.embedding = None if index else whole.embedding
        self.blocks = nn.ModuleDict({str(index): whole.blocks[index]})
        self.head = whole.head if index else None

    def forward(self, hidden):
        hidden = self.embedding(hidden) if self.embedding else hidden
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(hidden) if self.head else hidden


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pipelined():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    from npu_adapter import parallel

    mesh = parallel.build_mesh(pipeline=2)
    index, (share, shares) = mesh.get_local_rank("pp"), parallel.data_share(mesh)
    with torch.device("meta"):
        model = Stage(Toy(), index)
    parallel.parallelize(model, mesh).to_empty(device="npu")
    weights = Stage(Toy(), index).state_dict()
    set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))

    card = torch.device("npu", torch.npu.current_device())
    stage = PipelineStage(model, index, 2, card, group=mesh.get_group("pp"))
    schedule, optimizer = ScheduleGPipe(stage, 2, loss_fn=cross_entropy), adam(model)
    losses, norms = [], []
    for step in range(3):
        tokens, labels = (value.chunk(shares)[share].to(card) for value in batch_of(step).values())
        if index:
            schedule.step(target=labels, losses=(parts := []))
            losses.append(parallel.average_loss(torch.stack(parts).mean(), mesh).item())
        else:
            schedule.step(tokens)
        norms.append(parallel.clip_grad_norm_(model.parameters(), 0.5, mesh).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


@pytest.mark.slow
def test_two_sharded_stages_train_as_the_whole_model_does():
    compared_with("unsharded torch on the CPU")
    whole, ranks = train(Toy()), on_npu(pipelined, world=4)
    assert ranks[-1][0] == pytest.approx(whole[::2], rel=1e-4)
    assert [norms for _, norms in ranks] == [pytest.approx(whole[1::2], rel=1e-4)] * 4
