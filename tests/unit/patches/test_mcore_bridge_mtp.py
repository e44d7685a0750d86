"""mcore-bridge's loss of multi-token prediction, in a miniature. tests/frameworks runs the real
one.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support import miniature
from tests.support.rank import device
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/gpt_model.py": """
        def roll_tensor(tensor):
            return tensor, tensor.sum()
        class MTPLossAutoScaler:
            def apply(hidden_states, loss):
                return loss
        class GPTModel:
            def compute_language_model_loss(self, labels, logits):
                return logits
            def _postprocess(self, hidden_states, input_ids, position_ids, labels, loss_mask):
                mask, count = roll_tensor(loss_mask)
                losses = self.compute_language_model_loss(labels, hidden_states) * mask
                return MTPLossAutoScaler.apply(hidden_states, losses / count)
    """,
}


def loss_of_a_rank(folder):
    miniature.install_for("mcore_bridge_mtp", folder / str(dist.get_rank()), BRIDGE)
    from mcore_bridge.model.gpt_model import GPTModel

    model, scale = GPTModel(), {"mtp_loss_scaling_factor": 1.0, "mtp_unroll_steps": 1}
    model.cp_group, model.config = (
        dist.group.WORLD,
        SimpleNamespace(
            mtp_num_layers=1, context_parallel_size=2, calculate_per_token_loss=False, **scale
        ),
    )
    losses = torch.tensor([1.0, 2.0, 9.0], device=device())
    mask = torch.tensor([[1, 0, 0], [1, 1, 1]][dist.get_rank()], device=device())
    return float(model._postprocess(losses, None, None, torch.ones_like(mask), mask).sum())


def test_the_ranks_mean_is_the_mean_over_all_targets(tmp_path):
    assert sum(on_npu(loss_of_a_rank, tmp_path, world=2)) / 2 == (1 + 1 + 2 + 9) / 4
