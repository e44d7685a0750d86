"""A rank's parameters as one vector, in which each number knows its place in a checkpoint.

So values can be set and compared whatever the layout, the layer spec or the wrapper.
"""

import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.support.gpt import checkpoint_metadata

# The local spec's keys for the norms that the other spec fuses.
_NORMS = {
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "linear_q_up_proj": "q_layernorm",
    "linear_kv_up_proj": "kv_layernorm",
}


class Shard(NamedTuple):
    key: str
    shape: tuple  # Of the whole tensor,
    place: tuple  # and the slices of it that this is.
    index: torch.Tensor  # Into the vector.


class FlatParameters:
    def __init__(self, model):
        self.model = model
        self.shapes = {name: p.shape for name, p in model.named_parameters()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.shards = self._find_shards()
        owners = torch.repeat_interleave(torch.tensor(self.sizes))
        names = list(self.shapes)
        self.keys = {names[owners[s.index.flatten()[0]]]: s.key for s in self.shards}

    def _find_shards(self):
        """Number the elements, and see where the sharded state dict puts each."""
        from megatron.core.dist_checkpointing.dict_utils import nested_values
        from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

        parameters = list(self.model.parameters())
        kept = [parameter.data for parameter in parameters]
        numbers = self.split(torch.arange(1.0, sum(self.sizes) + 1))
        for parameter, part in zip(parameters, numbers.values(), strict=True):
            parameter.data = part.to(parameter.device)
        state = self.model.sharded_state_dict(metadata=checkpoint_metadata())
        apply_factories(state)
        shards = []
        for entry in nested_values(state):
            if isinstance(entry, ShardedTensor) and entry.data.is_floating_point():
                sizes = (1,) * entry.prepend_axis_num + tuple(entry.local_shape)
                starts = entry.global_offset
                place = tuple(slice(o, o + n) for o, n in zip(starts, sizes, strict=True))
                index = entry.data.detach().cpu().reshape(sizes).long() - 1
                key = entry.key
                for fused, alone in _NORMS.items():
                    key = key.replace(f"{fused}.layer_norm_", f"{alone}.")
                if index.min() >= 0:  # Otherwise it is a buffer.
                    shards.append(Shard(key, tuple(entry.global_shape), place, index))
        for parameter, data in zip(parameters, kept, strict=True):
            parameter.data = data
        return shards

    def split(self, vector):
        parts = zip(self.shapes.items(), vector.split(self.sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def normal(self, purpose=""):
        """For each parameter, random values that depend only on their keys and places."""
        vector = torch.zeros(sum(self.sizes))
        for key, shape, place, index in self.shards:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{purpose}{key}".encode()))
            vector[index] = torch.randn(shape, generator=generator)[place]
        return self.split(vector)

    def fill(self, purpose=""):
        for name, values in self.normal(purpose).items():
            is_scale = "norm" in self.keys[name] and self.keys[name].endswith("weight")
            self.model.get_parameter(name).detach().copy_(values * 0.1 + is_scale)

    def weights(self):
        parts = [self.model.get_parameter(name).detach() for name in self.shapes]
        if not any(hasattr(part, "to_local") for part in parts):
            return _joined(parts)
        # FSDP gives each rank a run of rows, or all of them.
        own = [_joined([p.to_local() if hasattr(p, "to_local") else p]) for p in parts]
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, [part.tolist() for part in own])
        return torch.cat(
            [
                part if len(part) == size else torch.tensor([x for run in runs for x in run])
                for part, size, *runs in zip(own, self.sizes, *ranks, strict=True)
            ]
        )

    def gradients(self):
        parameters = (self.model.get_parameter(name) for name in self.shapes)
        return _joined(
            [p.main_grad if p.requires_grad else torch.zeros_like(p) for p in parameters]
        )


def _joined(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu()
