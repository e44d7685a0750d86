"""What goes into a model and what comes out: its tokens, masks and labels, and its losses."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from npu_adapter.comparing.files import Field
from npu_adapter.comparing.micro_batches import MicroBatch
from npu_adapter.comparing.taps import Tape


def keep_arguments(tape: Tape, batch: MicroBatch, model: Any, given: dict[str, Any]) -> None:
    if batch.layout.tp.rank:
        return
    if model.post_process and (labels := batch.by_token(given.get("labels"))):
        tape.add("labels", batch, labels[0], labels[1].astype(np.int32))
    if not model.pre_process:
        return
    # Plain RoPE ignores the positions that it is given.
    if getattr(model, "position_embedding_type", None) in ("learned_absolute", "mrope") and (
        positions := batch.by_token(given.get("position_ids"))
    ):
        tape.add("positions", batch, positions[0], positions[1].astype(np.int32))
    if views := list(batch.views(given.get("attention_mask"), model.config.window_size)):
        tape.add("views", batch, *Field.joined(Field(*view) for view in views))
    if batch.layout.cp.rank == 0:
        starts, stops = np.array([(each.start, each.stop) for each in batch.documents]).T
        at = batch.start + starts
        tape.add("tokens", batch, batch.start + np.arange(len(batch.tokens)), batch.tokens)
        tape.add("documents", batch, at, stops - starts)
        for name, chosen in (
            ("watched", batch.watched[starts]),
            ("replayed", batch.replayed[starts]),
        ):
            tape.add(name, batch, at[chosen], (stops - starts)[chosen])


def watch_output(tape: Tape, batch: MicroBatch, model: Any, output: Any, has_labels: bool) -> None:
    """A last stage returns each token's loss if it was given labels, and otherwise the logits."""
    several = output.values() if isinstance(output, dict) else output
    results = several if isinstance(output, dict | tuple | list) else [output]
    tensor = next((each for each in results if isinstance(each, Tensor)), None)
    if tensor is None:
        return
    is_kept = model.post_process and batch.layout.tp.rank == 0
    is_loss = has_labels and tensor.dim() == 2

    def keep_loss(direction: str, values: Tensor, unit: float = 1) -> None:
        if is_kept and is_loss and (found := batch.by_token(values)):
            tape.blocks.add("loss")
            name, losses = f"loss:output {direction}", found[1] * np.float32(unit)
            tape.add(name, batch, found[0], np.concatenate([losses, losses**2], axis=1))

    def begin_backward(gradient: Tensor | None) -> None:
        tape.batch = batch  # For the layers that are recomputed.
        if gradient is not None and is_kept:
            keep_loss("backward", gradient, tape.unit)
            counts = gradient != 0
            if found := batch.by_token(counts if counts.dim() == 2 else counts.any(-1)):
                tape.add("counted", batch, found[0], found[1][:, 0])

    keep_loss("forward", tensor)
    if tensor.requires_grad:
        tensor.register_hook(begin_backward)
