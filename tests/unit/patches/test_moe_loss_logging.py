"""The routers' log: of which ranks it is, and in a pipeline whose first stage has no experts."""

from unittest import mock

import pytest
import torch

from tests.support import gpt
from tests.support.moe import EXPERTS
from tests.support.rank import device
from tests.support.ranks import on_npu


def log_from_the_last_stage():
    from megatron.core.transformer.moe import moe_utils

    gpt.Trainer(gpt.Job(pp=2, batch=1)).run(1)
    if torch.distributed.get_rank() == 1:
        moe_utils.save_to_aux_losses_tracker("z_loss", torch.tensor(6.0, device=device()), 2, 3)
    logged, model = {}, {"num_layers": 2, "mtp_num_layers": 1}
    moe_utils.track_moe_metrics(1.0, 0, mock.Mock(), None, logged, False, True, ["z_loss"], **model)
    return float(logged["z_loss"])


@pytest.mark.megatron(since="0.13", until="0.17")
@pytest.mark.feature("The routers' log in a pipeline")
def test_a_stage_without_experts_takes_part_in_the_log():
    assert on_npu(log_from_the_last_stage, world=2) == [2.0, 2.0]


def own_and_logged_z_loss():
    from megatron.core.transformer.moe import moe_utils

    config = {**EXPERTS, "moe_z_loss_coeff": 0.1, "num_layers": 1, "sequence_parallel": True}
    trainer, own = gpt.Trainer(gpt.Job(tp=2, batch=1, config=config)), []
    router = trainer.gpt.decoder.layers[0].mlp.router
    router.register_forward_hook(
        lambda _, given, __: own.append((given[0] @ router.weight.T).logsumexp(-1).square().mean())
    )
    trainer.run(1)
    logged = {}
    moe_utils.track_moe_metrics(1.0, 0, mock.Mock(), None, logged, num_layers=1)
    return own[0].item(), float(logged["z_loss"])


@pytest.mark.megatron(until="0.19")
@pytest.mark.feature("The routers' log in a pipeline")
def test_the_logged_z_loss_is_of_all_tokens():
    own, logged = zip(*on_npu(own_and_logged_z_loss, world=2), strict=True)
    assert own[0] != pytest.approx(own[1], rel=1e-3)
    assert logged == pytest.approx([sum(own) / 2] * 2, rel=1e-5)
