"""A job with the losses of routers or multi-token prediction, whose tokens count in part."""

import dataclasses

import torch

from tests.support import gpt, stock_mends
from tests.support.context_parallel import cut_batch
from tests.support.moe import EXPERTS
from tests.support.rank import on_npu_side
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
    pictures: tuple = ()  # The positions from which multi-token prediction must not go on.

    def given(self, **config):
        return self.but(config={**self.config, **config})


class Trainer(gpt.Trainer):
    def build_gpt(self):
        from megatron.core.models.gpt import gpt_layer_specs

        if not self.config.mtp_num_layers:
            return super().build_gpt()
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(self.config, False, "RMSNorm")
        return gpt.gpt_model(self.job, self.config, spec)

    def model_inputs(self, rows):
        inputs, (start, end) = super().model_inputs(rows), self.job.counted
        positions = inputs["position_ids"]
        inputs["loss_mask"] = ((start <= positions) & (positions < end)).float()
        self.tokens = inputs["loss_mask"].sum()
        if self.config.context_parallel_size > 1:
            inputs = cut_batch(inputs)
        self.mask = inputs["loss_mask"]
        if self.job.pictures:
            positions = inputs["position_ids"]
            inputs["mtp_input_mask"] = sum(positions == p for p in self.job.pictures) == 0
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
