"""Against one micro-batch, since stock Megatron's sparse attention needs TransformerEngine."""

import pytest
import torch

from tests.support.auxiliary_losses import PER_TOKEN
from tests.support.rank import device
from tests.support.ranks import on_npu


def indexer_gradients(variants):
    from megatron.core import parallel_state

    from tests.parity import test_sparse_attention as sparse

    class Indexing(sparse.Trainer):
        def loss(self, token_losses):
            if not self.config.calculate_per_token_loss:
                return super().loss(token_losses)
            count = torch.tensor(token_losses.numel(), dtype=torch.int, device=device())
            return token_losses.sum(), count, {"loss": token_losses.detach().mean()}

    norms = []
    for micro_batch, config in variants:
        job = sparse.sparse(dsa_indexer_loss_coeff=1.0, **config).but(micro_batch=micro_batch)
        trainer = Indexing(job)
        trainer.forward_backward()
        ours = [p for n, p in trainer.gpt.named_parameters() if "indexer" in n and p.requires_grad]
        norms.append(float(torch.stack([p.main_grad.norm() for p in ours]).norm()))
        parallel_state.destroy_model_parallel()
    return norms


@pytest.mark.megatron(since="0.16")
def test_the_indexers_gradient_is_that_of_one_micro_batch():
    whole, *others = on_npu(indexer_gradients, [(2, {}), (1, {}), (1, PER_TOKEN)])[0]
    assert whole > 0 and others == pytest.approx([whole] * 2, rel=2e-2)


def logged_by_layer():
    from megatron.core.transformer.experimental_attention_variant import dsa

    log = dsa.DSAIndexerLossLoggingHelper
    for number in (1, 2, 3):
        loss = torch.tensor(10.0**number, device=device())
        log.save_loss_to_tracker(loss=loss, layer_number=number, num_layers=2)
    return log.tracker["values"].tolist()


@pytest.mark.megatron(since="0.16", until="0.16")
def test_a_layer_of_multi_token_prediction_is_logged():
    assert on_npu(logged_by_layer) == [[1010, 100]]
