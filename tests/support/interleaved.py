"""Virtual pipeline stages for any of the tests' trainers."""

from types import SimpleNamespace

import torch

from tests.support import gpt


class Interleaved:
    """Put it first among a trainer's bases. `self.gpt` is then the list of this rank's chunks."""

    def start(self):
        stages = self.config.virtual_pipeline_model_parallel_size
        self.job = self.job.but(groups={"virtual_pipeline_model_parallel_size": stages})
        super().start()

    def build_gpt(self):
        from megatron.core import parallel_state

        chunks, spec = torch.nn.ModuleList(), gpt.Trainer.layer_spec(self)
        for stage in range(self.config.virtual_pipeline_model_parallel_size):
            ends = {
                "pre_process": parallel_state.is_pipeline_first_stage(False, stage),
                "post_process": parallel_state.is_pipeline_last_stage(False, stage),
            }
            chunks.append(gpt.gpt_model(self.job, self.config, spec, vp_stage=stage, **ends))
        return chunks

    def place(self, chunks):
        return torch.nn.ModuleList(map(super().place, chunks))

    def distribute(self, chunks):
        self.chunks = list(map(super().distribute, chunks))
        if self.ddp_config.overlap_grad_reduce:
            self.config.no_sync_func = [chunk.no_sync for chunk in self.chunks]
        return SimpleNamespace(zero_grad_buffer=lambda: [c.zero_grad_buffer() for c in self.chunks])

    def build_optimizer(self):
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        job = self.job
        settings = {"lr": 3e-3, "min_lr": 0.0, "bf16": self.config.bf16, "params_dtype": job.dtype}
        settings |= {"use_distributed_optimizer": job.distributed_optimizer, **job.optimizer}
        return get_megatron_optimizer(OptimizerConfig(**settings), self.chunks)

    def passes(self):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        batches = self.micro_batches()
        return get_forward_backward_func()(
            forward_step_func=lambda rows, m: (m(**self.model_inputs(next(rows))), self.loss),
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=self.job.sequence,
            micro_batch_size=self.job.micro_batch,
        )
