"""The routers' log in a pipeline whose first stage has no experts."""

import pytest
import torch

from tests.support import gpt
from tests.support.rank import device
from tests.support.ranks import on_npu


def log_from_the_last_stage():
    from megatron.core.transformer.moe import moe_utils

    gpt.Trainer(gpt.Job(pp=2, batch=1)).run(1)
    if torch.distributed.get_rank() == 1:
        moe_utils.save_to_aux_losses_tracker("z_loss", torch.tensor(6.0, device=device()), 2, 3)
    logged, model = {}, {"num_layers": 2, "mtp_num_layers": 1}
    moe_utils.track_moe_metrics(1.0, 0, None, None, logged, False, True, ["z_loss"], **model)
    return float(logged["z_loss"])


@pytest.mark.megatron(since="0.13", until="0.17")
@pytest.mark.feature("The routers' log in a pipeline")
def test_a_stage_without_experts_takes_part_in_the_log():
    assert on_npu(log_from_the_last_stage, world=2) == [2.0, 2.0]
