"""What the tests of both kinds of hybrid model do with a `Trainer` of their own."""

import itertools

import torch

from tests.support import stock_mends
from tests.support.gpt import Trainer
from tests.support.kernels import distance, sample
from tests.support.rank import device, megatron_release, on_npu_side

MAMBA = {"mamba_state_dim": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "is_hybrid_model": True}


def mamba_model(config, pattern="M*", vocabulary=64, **options):
    from megatron.core import parallel_state
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    if not on_npu_side():
        stock_mends.mamba_on_local_layers(config, mamba_stack_spec)
    name = "hybrid_layer_pattern" if megatron_release() >= (0, 17) else "hybrid_override_pattern"
    options[name] = pattern
    if megatron_release() < (0, 16):
        for kind, symbol in ("attention", "*"), ("mlp", "-"):
            options[f"hybrid_{kind}_ratio"] = pattern.count(symbol) / len(pattern)
    return MambaModel(
        config,
        mamba_stack_spec,
        vocab_size=vocabulary,
        max_sequence_length=128,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **options,
    )


def train(kind, job):
    return kind(job).run(job.steps)


def train_and_save(kind, job, folder):
    trainer = kind(job)
    trainer.run(2)
    trainer.save(folder)
    return trainer.run(2)


def resume(kind, job, folder):
    trainer = kind(job)
    trainer.load(folder)
    return trainer.run(2)


def packed_parameters(bounds):
    from megatron.core.packed_seq_params import PackedSeqParams

    ends = torch.tensor(bounds, dtype=torch.int32, device=device())
    return PackedSeqParams("thd", ends, ends, max_seqlen_q=bounds[-1], max_seqlen_kv=bounds[-1])


def own_tokens(tensor):
    """Context parallelism gives a rank one chunk from each end of a sequence."""
    from megatron.core import parallel_state

    ranks = parallel_state.get_context_parallel_world_size()
    if ranks == 1:
        return tensor
    rank, chunks = parallel_state.get_context_parallel_rank(), tensor.chunk(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


class SplitTrainer(Trainer):
    """Also runs under context parallelism."""

    def model_inputs(self, rows):
        inputs = super().model_inputs(rows)
        if self.config.context_parallel_size == 1:
            return inputs
        return {n: None if "mask" in n else own_tokens(t.t()).t() for n, t in inputs.items()}

    def loss(self, token_losses):
        mean, report = super().loss(token_losses)
        return mean / self.config.context_parallel_size, report  # Megatron multiplies it back.


def packing_error(layer, bounds, **arguments):
    """How far one packed call of a layer is from one call for each sequence."""
    torch.manual_seed(0)
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    x, grad = (
        [own_tokens(part).to(device()) for part in whole.split(lengths)]
        for whole in sample(2, bounds[-1], 1, layer.config.hidden_size)
    )
    leaves = [*(part.requires_grad_() for part in x), *layer.parameters()]
    outputs = [
        layer(torch.cat(x), packed_seq_params=packed_parameters(bounds), **arguments)[0],
        torch.cat([layer(part, **arguments)[0] for part in x]),
    ]
    return distance(*([y, *torch.autograd.grad(y, leaves, torch.cat(grad))] for y in outputs))
