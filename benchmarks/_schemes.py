"""What one transformer layer costs a rank under a parallel scheme, and how that is measured."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from tests.support.gpt import Job, Trainer


class Sizes(NamedTuple):
    """A Llama layer in bf16 on one micro-batch, under the names that the formulas use."""

    s: int = 256  # Sequence.
    b: int = 1  # Micro-batch.
    H: int = 128  # Hidden width.
    K: int = 64  # Width of the keys, and of the values.
    F: int = 384  # Feed-forward width.
    n: int = 8  # Heads.
    e: int = 2  # Bytes of an element.


class Cost(NamedTuple):
    """Of one layer on one rank, forward and backward."""

    collectives: float
    bytes_sent: float
    activation_bytes: float


@dataclasses.dataclass(frozen=True)
class Scheme:
    """One row. Each formula is a Python expression in `Sizes` and `degrees`, and is evaluated."""

    name: str
    world: int
    job: Job  # Only the layout: the sizes are filled in.
    degrees: dict[str, int]
    collectives: str
    bytes_sent: str
    activation_bytes: str
    trainer: Callable[[Job], Trainer] = Trainer

    def predict(self, sizes: Sizes) -> Cost:
        names = {**sizes._asdict(), **self.degrees}
        return Cost(*(eval(getattr(self, field), {}, names) for field in Cost._fields))


def measure(schemes: list[Scheme], sizes: Sizes) -> list[Cost]:
    """Run on each rank. The difference between two depths leaves out the model's ends."""
    costs = []
    for scheme in schemes:
        shallow, deep = (_whole_model(scheme, sizes, layers) for layers in (1, 2))
        costs.append(Cost(*(more - less for more, less in zip(deep, shallow, strict=True))))
    return costs


def _whole_model(scheme: Scheme, sizes: Sizes, layers: int) -> Cost:
    from megatron.core import parallel_state

    config = {
        "num_layers": layers,
        "hidden_size": sizes.H,
        "ffn_hidden_size": sizes.F,
        "num_attention_heads": sizes.n,
        "num_query_groups": sizes.n * sizes.K // sizes.H,
        "bias_activation_fusion": True,
        "apply_rope_fusion": True,
        **scheme.job.config,
    }
    job = scheme.job.but(
        dtype=torch.bfloat16, sequence=sizes.s, micro_batch=sizes.b, batch=sizes.b, config=config
    )
    trainer = scheme.trainer(job)
    inputs = trainer.model_inputs(trainer.micro_batches()[0])
    # The first pass allocates masks and buffers that all layers share.
    trainer.model(**inputs).sum().backward()
    gc.collect()  # Or an earlier model might be freed in the middle of the measurement.
    allocated = torch.get_device_module("npu").memory_allocated
    sent: list[float] = []
    with _recording(sent):
        before = allocated()
        losses = trainer.model(**inputs)
        held = allocated() - before
        losses.sum().backward()
    parallel_state.destroy_model_parallel()
    return Cost(len(sent), sum(sent), held)


def _recording(sent: list[float]) -> Any:
    """Note the bytes that each collective makes this rank send, if it uses the least it can."""
    from npu_adapter.emulator.hccl.group import Group

    begin = Group._begin

    def recorded(
        group: Any, kind: str, outputs: Any, inputs: Any, *more: Any, **named: Any
    ) -> None:
        size = max(sum(tensor.nbytes for tensor in side) for side in (outputs, inputs))
        to_others = (group.size - 1) / group.size
        if to_others and kind != "recv":
            sent.append(size * {"send": 1, "all_reduce": 2 * to_others}.get(kind, to_others))
        begin(group, kind, outputs, inputs, *more, **named)

    return mock.patch.object(Group, "_begin", recorded)
