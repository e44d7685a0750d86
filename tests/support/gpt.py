"""The package's small job, for either side and any layout.

Weights and data depend on neither the layout nor the device, so the losses of any `Job` can be
compared with those of the same job on one reference rank. Subclass `Trainer` to vary a part.
"""

import dataclasses
import importlib.util
import sys
import zlib

import torch
import torch.distributed as dist

from tests.support.rank import device
from tests.support.ranks import ROOT


def _load_alone(path):
    """An import would run the package's __init__, and so activate the adapter on the reference."""
    # Under this name, unpickling one of its functions imports this module first.
    spec = importlib.util.spec_from_file_location(f"{__name__}.shared", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_shared = _load_alone(ROOT / "npu_adapter/acceptance/job.py")
checkpoint_metadata, transformer_config = _shared.checkpoint_metadata, _shared.transformer_config


@dataclasses.dataclass(frozen=True)
class Job(_shared.Job):
    steps: int = 4
    batch: int = 4
    groups: dict = dataclasses.field(default_factory=dict)  # For initialize_model_parallel.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def train(job):
    """Return the losses and gradient norms of `job.steps` steps."""
    return Trainer(job).run(job.steps)


def gpt_model(job, config, spec, **options):
    """With the layers of multi-token prediction, if the config has any."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    if config.mtp_num_layers:
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, job.spec == "te")
    return _shared.gpt_model(job, config, spec, **options)


def start_megatron(tp=1, pp=1, seed=1, **groups):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tp, pp, distributed_timeout_minutes=4, **groups)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def fill_weights(model):
    """Give each weight values that depend only on its key and position in a checkpoint."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    for entry in nested_values(model.sharded_state_dict(metadata=checkpoint_metadata())):
        if isinstance(entry, ShardedTensorFactory):
            parts = dict_list_map_outplace(values_of, entry.build())
            entry.data.detach().copy_(entry.merge_fn(parts))
        elif isinstance(entry, ShardedTensor) and entry.data.is_floating_point():
            entry.data.detach().copy_(values_of(entry))


def values_of(shard):
    # Before experts, the two layer specs store this one norm under different keys.
    key = shard.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    whole = torch.randn(shard.global_shape, generator=generator) * 0.1
    if "norm" in shard.key and shard.key.endswith("weight"):
        whole += 1
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    part = whole[tuple(slice(o, o + n) for o, n in zip(shard.global_offset, sizes, strict=True))]
    return part.reshape(shard.local_shape)


class Trainer(_shared.Trainer):
    @property
    def device(self):
        return device()

    def start(self):
        start_megatron(
            self.job.tp,
            self.job.pp,
            self.job.seed,
            context_parallel_size=self.config.context_parallel_size,
            expert_model_parallel_size=self.config.expert_model_parallel_size,
            **self.job.groups,
        )

    def place(self, gpt):
        gpt = super().place(gpt)
        fill_weights(gpt)
        return gpt

    def micro_batches(self):
        """This rank's share of the step's batch. Each row counts upwards, so it can be learnt."""
        from megatron.core import parallel_state

        job = self.job
        generator = torch.Generator().manual_seed(self.step)
        starts = torch.randint(job.vocabulary, (job.batch, 1), generator=generator)
        rows = (starts + torch.arange(job.sequence + 1)) % job.vocabulary
        replicas = parallel_state.get_data_parallel_world_size()
        share = rows.chunk(replicas)[parallel_state.get_data_parallel_rank()]
        return share.to(device()).split(job.micro_batch)

    def forward_backward(self):
        # Only the last stage has losses, and every rank is to return their mean.
        losses = [report["loss"].item() for report in self.passes()]
        total = torch.tensor([sum(losses), len(losses)], dtype=torch.float32, device=device())
        dist.all_reduce(total)
        return (total[0] / total[1]).item()

    def run(self, steps):
        losses, grad_norms = zip(*(self.train_step() for _ in range(steps)), strict=True)
        return {"losses": list(losses), "grad_norms": list(grad_norms)}
