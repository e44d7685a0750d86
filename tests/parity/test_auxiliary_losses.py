"""Reference: stock Megatron on one rank, whose routers' losses are means over its tokens; and the
count of tokens by its definition."""

import dataclasses

import pytest
import torch

from tests.support import gpt, stock_mends
from tests.support.context_parallel import cut_batch
from tests.support.moe import EXPERTS
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of
from tests.support.runs import assert_same_run

RELEASE = release_of(installed_version())
AHEAD = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
PER_TOKEN = {"calculate_per_token_loss": True}


@dataclasses.dataclass(frozen=True)
class Job(gpt.Job):
    steps: int = 2
    batch: int = 2
    micro_batch: int = 2
    counted: tuple = (0, 16)  # The positions that have a loss.
    padded: bool = False  # The routers are told that the others are padding.

    def given(self, **config):
        return self.but(config={**self.config, **config})


class Trainer(gpt.Trainer):
    def build_gpt(self):
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        if not self.config.mtp_num_layers:
            return super().build_gpt()
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(self.config, False, "RMSNorm")
        ahead = gpt_layer_specs.get_gpt_mtp_block_spec(self.config, spec, False)
        return GPTModel(
            self.config, spec, 64, 16, position_embedding_type="rope", mtp_block_spec=ahead
        )

    def model_inputs(self, rows):
        inputs, (start, end) = super().model_inputs(rows), self.job.counted
        positions = inputs["position_ids"]
        inputs["loss_mask"] = ((start <= positions) & (positions < end)).float()
        self.tokens = inputs["loss_mask"].sum()
        if self.config.context_parallel_size > 1:
            inputs = cut_batch(inputs)
        self.mask = inputs["loss_mask"]
        return {**inputs, "padding_mask": self.mask == 0} if self.job.padded else inputs

    def loss(self, token_losses):
        total = (token_losses.float() * self.mask).sum()
        report = {"loss": total.detach() / self.tokens * self.config.context_parallel_size}
        if self.config.calculate_per_token_loss:
            # On 0.12 the loss function counts the tokens of all context-parallel ranks.
            return total, (self.mask.sum() if RELEASE > (0, 12) else self.tokens).int(), report
        return total / self.tokens, report


def train_each(jobs):
    from megatron.core import parallel_state
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    if not on_npu_side():
        stock_mends.let_the_router_run()
        stock_mends.let_multi_token_prediction_run()
    runs = []
    for job in jobs:
        trainer = Trainer(job)
        run = trainer.run(job.steps)
        named = trainer.gpt.named_parameters()
        runs.append((run, [p.main_grad for n, p in named if "router" in n or "enorm" in n]))
        MTPLossLoggingHelper.tracker.clear()
        parallel_state.destroy_model_parallel()
    return runs


def assert_as_on_one_rank(pairs):
    found = on_npu(train_each, [ours for ours, _ in pairs], world=2)[0]
    expected = on_reference(train_each, [stock for _, stock in pairs])[0]
    for (job, _), (run, gradients), (stock, wanted) in zip(pairs, found, expected, strict=True):
        assert wanted, job
        assert_same_run(run, stock, 1e-4, relative=True)
        torch.testing.assert_close(gradients, wanted, rtol=1e-3, atol=1e-5)


def routed(kind, **config):
    losses = {"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": 1.0}
    return Job(config={**EXPERTS, **losses, "moe_z_loss_coeff": 0.1, **config})


def over_tensor_ranks(job):
    return job.but(tp=2).given(sequence_parallel=True)


@pytest.mark.feature("Routers' losses in every layout")
def test_the_routers_losses_weigh_the_same_in_every_layout():
    plain, by_sequence = routed("aux_loss"), routed("seq_aux_loss")
    pairs = [
        (over_tensor_ranks(plain).given(**PER_TOKEN), plain),
        (by_sequence.given(context_parallel_size=2, **PER_TOKEN), by_sequence),
    ]
    pairs.append((plain.given(context_parallel_size=2), plain))
    if RELEASE >= (0, 16):
        padded = by_sequence.but(counted=(0, 11), padded=True)
        pairs.append((over_tensor_ranks(padded).given(**PER_TOKEN), padded))
    assert_as_on_one_rank(pairs)


@pytest.mark.megatron(since="0.14")
@pytest.mark.slow
def test_multi_token_prediction_counts_the_tokens_of_whole_sequences():
    ahead = Job(counted=(3, 9), config=AHEAD)
    # The first rank has no token of its own here, until the labels are rolled.
    late = ahead.but(counted=(4, 9)).given(**PER_TOKEN)
    assert_as_on_one_rank([(job.given(context_parallel_size=2), job) for job in (ahead, late)])


def predict_without_targets():
    trainer = Trainer(Job(counted=(0, 1), config=AHEAD))
    inputs = trainer.model_inputs(trainer.micro_batches()[0])
    with torch.no_grad():
        losses = trainer.gpt(**inputs)
        logits = trainer.gpt(**{**inputs, "labels": None})
    by_definition = -logits.log_softmax(-1).gather(-1, inputs["labels"][..., None])[..., 0]
    trainer.forward_backward()
    return losses, by_definition, trainer.gpt.mtp.layers[0].eh_proj.weight.main_grad


@pytest.mark.megatron(since="0.14")
def test_multi_token_prediction_runs_without_labels_and_without_a_counted_token():
    losses, by_definition, gradient = on_npu(predict_without_targets)[0]
    torch.testing.assert_close(losses, by_definition)
    assert not gradient.any()


def count_and_score():
    from megatron.core.transformer.moe import moe_utils

    biased = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    trainer = Trainer(routed("none", **biased).but(counted=(0, 11), padded=True))
    trainer.gpt(**trainer.model_inputs(trainer.micro_batches()[0]))
    logits = torch.tensor([[7.0, 8.0, 9.0, 10.0]], dtype=torch.bfloat16, device=device())
    best, _ = moe_utils.compute_routing_scores_for_aux_loss(logits, 1, "sigmoid")
    return int(
        trainer.gpt.decoder.layers[0].mlp.router.local_tokens_per_expert.sum()
    ), best.tolist()


@pytest.mark.megatron(since="0.16")
def test_the_expert_bias_skips_padding_and_large_scores_do_not_tie():
    sequences, tokens, experts = 2, 11, 2
    assert on_npu(count_and_score)[0] == (sequences * tokens * experts, [[False] * 3 + [True]])


def gradient_of_padding():
    trainer = Trainer(routed("aux_loss").but(counted=(0, 0), padded=True))
    losses = trainer.gpt(**trainer.model_inputs(trainer.micro_batches()[0]))
    (losses * trainer.mask).sum().backward()
    return trainer.gpt.decoder.layers[0].mlp.router.weight.main_grad


@pytest.mark.megatron(since="0.16")
def test_a_micro_batch_of_padding_has_no_gradient():
    assert not on_npu(gradient_of_padding)[0].any()


def log_from_the_last_stage():
    from megatron.core.transformer.moe import moe_utils

    gpt.start_megatron(pp=2)
    if torch.distributed.get_rank() == 1:
        moe_utils.save_to_aux_losses_tracker("z_loss", torch.tensor(6.0, device=device()), 2, 3)
    logged, model = {}, {"num_layers": 2, "mtp_num_layers": 1}
    moe_utils.track_moe_metrics(1.0, 0, None, None, logged, False, True, ["z_loss"], **model)
    return float(logged["z_loss"])


@pytest.mark.megatron(since="0.13", until="0.17")
def test_a_stage_without_experts_takes_part_in_the_log():
    assert on_npu(log_from_the_last_stage, world=2) == [2.0, 2.0]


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


def without_the_patch(function, *args):
    import npu_adapter

    npu_adapter.undo("auxiliary_losses")
    return function(*args)


@pytest.mark.megatron(until="0.18")
@pytest.mark.slow
def test_off_tensor_parallelism_shrinks_the_routers_gradient():
    job = over_tensor_ranks(routed("aux_loss", moe_aux_loss_coeff=100.0)).but(steps=1)
    jobs = [each.but(optimizer={"clip_grad": 0.0}) for each in (job, job.given(**PER_TOKEN))]
    (_, right), (_, wrong) = on_npu(without_the_patch, train_each, jobs, world=2)[0]
    assert float(wrong[0].norm() / right[0].norm()) == pytest.approx(0.5, abs=0.05)
