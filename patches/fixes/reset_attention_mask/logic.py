"""``--reset-attention-mask`` where the model is given no mask.

Megatron's scripts load no data in the middle of a pipeline, and the loader may be told to make no
mask. So the first stage reads a step's batches ahead, and tells the others where documents end.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.attention.masks import documents_from_starts
from npu_adapter.mcore.attention.stages import run_and_compare
from npu_adapter.mcore.compat import training_flags
from npu_adapter.mcore.options.conditions import WITHOUT_MASKS
from npu_adapter.ops import memo
from npu_adapter.ops.attention.options import Documents
from npu_adapter.patching import Original


def _lacks_masks(args: Any) -> bool:
    return getattr(args, "reset_attention_mask", False) and WITHOUT_MASKS(args)


def check_arguments(args: Any) -> None:
    if _lacks_masks(args) and getattr(args, "overlap_moe_expert_parallel_comm", False):
        raise UnsupportedError(
            "--reset-attention-mask cannot reach the layers that "
            "--overlap-moe-expert-parallel-comm runs without a mask. Drop the second flag."
        )


def run_schedule(original: Original, **call: Any) -> Any:
    flags = training_flags()
    # Without pretrain()'s flags nothing says how to read a batch, so the stages can only compare.
    if flags is None and (stages := _pipeline_of(call)) is not None and stages.size() > 1:
        return run_and_compare(original, call, stages)
    if not _lacks_masks(flags):
        return original(**call)
    group = parallel_state.get_model_parallel_group()
    message = [_read_ahead(call) if group.rank() == 0 else None]
    dist.broadcast_object_list(message, dist.get_global_rank(group, 0), group)
    if (documents := message[0]) is None:
        raise UnsupportedError(
            "--reset-attention-mask needs batches with 'tokens' or 'attention_mask', as "
            "GPTDataset's have. Use such a dataset, or drop the flag and pass your own masks."
        )
    # Each chunk of the model meets the micro-batches in their order.
    pending: dict[int, Any] = defaultdict(lambda: iter(documents))
    step = call["forward_step_func"]

    def forward_step(data_iterator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with memo.micro_batch(next(pending[id(model)])):
            return step(data_iterator, model, *args, **kwargs)

    return original(**{**call, "forward_step_func": forward_step})


def _pipeline_of(call: dict[str, Any]) -> dist.ProcessGroup | None:
    for name, field in (("p2p_communicator", "pp_group"), ("pg_collection", "pp")):
        if call.get(name) is not None:
            return getattr(call[name], field, None)
    is_ready = parallel_state.model_parallel_is_initialized()
    group = parallel_state.get_pipeline_model_parallel_group() if is_ready else None
    return None if isinstance(group, list) else group  # Up to 0.13, an encoder has several.


def _read_ahead(call: dict[str, Any]) -> list[Documents] | None:
    """Take the step's batches from the first chunk's iterator, and put them back into `call`."""
    given = call["data_iterator"]
    first, *others = given if isinstance(given, list) else [given]
    if first is None:
        return None
    batches = [next(first) for _ in range(call["num_microbatches"])]
    if not all(isinstance(b, dict) and b.keys() & {"tokens", "attention_mask"} for b in batches):
        return None
    again = itertools.chain(batches, iter(first.__next__, None))
    call["data_iterator"] = [again, *others] if isinstance(given, list) else again
    return [_documents_of(batch) for batch in batches]


def _documents_of(batch: dict[str, Any]) -> Documents:
    from megatron.training import get_tokenizer

    if (mask := batch.get("attention_mask")) is not None:
        is_last = mask[:, 0].diagonal(-1, -2, -1)
    else:
        is_last = batch["tokens"][:, :-1] == get_tokenizer().eod
    return documents_from_starts(torch.nn.functional.pad(is_last.cpu(), (1, 0)))
