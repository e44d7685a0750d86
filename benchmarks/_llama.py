"""Llama layers on one device, and what can be measured of their forward and backward pass."""

import os
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_adapter.acceptance.job import Job, transformer_config


@dataclass(frozen=True)
class Size:
    hidden: int
    heads: int
    key_heads: int
    feed_forward: int
    batch: int
    layers: int = 1


def start() -> None:
    from megatron.core import parallel_state, tensor_parallel

    torch.get_device_module("npu").set_device(0)
    if not torch.distributed.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class Layers:
    """In bf16, without dropout, and with no mask handed in."""

    def __init__(self, size: Size) -> None:
        from megatron.core.models.common.embeddings import RotaryEmbedding
        from megatron.core.models.gpt import gpt_layer_specs as specs
        from megatron.core.transformer import MegatronModule, build_module

        self.size = size
        sizes = {
            "num_layers": size.layers,
            "hidden_size": size.hidden,
            "num_attention_heads": size.heads,
            "num_query_groups": size.key_heads,
            "ffn_hidden_size": size.feed_forward,
        }
        config = transformer_config(Job(dtype=torch.bfloat16, config=sizes))
        layer = specs.get_gpt_layer_local_spec(normalization="RMSNorm")
        self.modules = torch.nn.ModuleList(
            build_module(layer, config=config, layer_number=n + 1) for n in range(size.layers)
        ).to("npu", torch.bfloat16)
        self.rotary = RotaryEmbedding(config.kv_channels, rotary_percent=1.0)
        # Layers share what they derive from a micro-batch only within one call of a model.
        self.model = MegatronModule(config)
        self.model.forward = self._through_layers

    def inputs(self, sequence: int, packed: bool = False) -> dict[str, Any]:
        """A new micro-batch. Packed, it holds the same sequences end to end."""
        from megatron.core.packed_seq_params import PackedSeqParams

        batch = self.size.batch
        shape = (sequence * batch, 1) if packed else (sequence, batch)
        hidden = torch.randn(*shape, self.size.hidden, device="npu", dtype=torch.bfloat16)
        inputs = {"hidden_states": hidden.requires_grad_(), "rotary_pos_emb": self.rotary(sequence)}
        if packed:
            offsets = torch.arange(batch + 1, dtype=torch.int32, device="npu") * sequence
            inputs["packed_seq_params"] = PackedSeqParams(
                "thd", offsets, offsets, max_seqlen_q=sequence, max_seqlen_kv=sequence
            )
        return inputs

    def _through_layers(self, hidden_states: Tensor, **others: Any) -> Tensor:
        for module in self.modules:
            hidden_states = module(hidden_states, attention_mask=None, **others)[0]
        return hidden_states

    def step(self, inputs: dict[str, Any]) -> None:
        self.modules.zero_grad()
        self.model(**inputs).backward(inputs["hidden_states"].detach())

    def usage(self, sequence: int, packed: bool = False) -> Any:
        """What the emulator counts in a micro-batch after the first."""
        from npu_adapter import emulator

        self.step(self.inputs(sequence, packed))
        inputs = self.inputs(sequence, packed)
        emulator.reset_usage()
        self.step(inputs)
        return emulator.usage()

    def saved_bytes(self, sequence: int) -> int:
        """All storage that autograd keeps for backward, other than the weights."""
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        inputs = self.inputs(sequence)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.model(**inputs)
        weights = {weight.untyped_storage().data_ptr() for weight in self.modules.parameters()}
        return sum(kept.nbytes() for place, kept in storages.items() if place not in weights)

    def speed(self, sequence: int, rounds: int = 10) -> tuple[float, int]:
        """Tokens per second in the median step after three to warm up, and the peak bytes."""
        npu = torch.get_device_module("npu")
        npu.reset_peak_memory_stats()
        times = []
        for _ in range(3 + rounds):
            inputs = self.inputs(sequence)
            npu.synchronize()
            started = time.perf_counter()
            self.step(inputs)
            npu.synchronize()
            times.append(time.perf_counter() - started)
        return sequence * self.size.batch / statistics.median(times[3:]), npu.max_memory_allocated()
