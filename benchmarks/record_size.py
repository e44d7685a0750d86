"""The size of a record of Qwen3-8B with 64 samples of 4,096 tokens in a step, on shapes.

The whole depth of the model is recorded on the emulator, with tokens and widths divided by 64.
Each array is then counted at its full shape.
"""

import os
import sys
import tempfile
from contextlib import closing
from typing import Any
from unittest import mock

SHRINK, MOST_BYTES = 64, 5e9
LAYERS, HIDDEN, FEED_FORWARD, VOCABULARY, TOKENS, BATCH = 36, 4096, 12288, 151936, 4096, 64
MICRO_BATCHES = 2  # One that is watched, and one that stands for the rest.
#: Fields that cover every micro-batch of a step, and not only those that are watched.
_OF_ALL_TOKENS = "tokens", "documents", "labels", "counted", "loss:"


def record(folder: str) -> None:
    import torch

    from npu_adapter.acceptance.job import Job, Trainer
    from npu_adapter.comparing import recorder
    from npu_adapter.comparing.start import Request

    class Qwen(Trainer):
        def micro_batches(self) -> list[Any]:
            return list(self.rows()[:MICRO_BATCHES].to(self.device))

    widths = {"hidden_size": HIDDEN // SHRINK, "ffn_hidden_size": FEED_FORWARD // SHRINK}
    job = Job(
        dtype=torch.bfloat16,
        spec="te",
        sequence=TOKENS // SHRINK,
        vocabulary=VOCABULARY // SHRINK,
        config={"num_layers": LAYERS, "qk_layernorm": True, **widths},
    )
    request = Request(folder)
    with (
        mock.patch.object(recorder, "MOST_BYTES", recorder.MOST_BYTES / SHRINK**2),
        closing(recorder.Recorder(request)),
    ):
        trainer = Qwen(job)
        for _ in range(request.steps):
            trainer.train_step()


def full_sizes(folder: str) -> dict[str, float]:
    from npu_adapter.comparing.files import Record

    found, sizes = Record(folder), dict.fromkeys(("inputs", "sketches", "batches", "rest"), 0.0)
    sizes["rest"] = sum(path.stat().st_size for path in found.folder.iterdir())
    for step in map(found.step, range(found.steps)):
        for name in step.names:
            at, values = step.field(name)
            sizes["rest"] -= values.nbytes
            if name.endswith((" input", " gradient")):
                sizes["inputs"] += values.nbytes * SHRINK**2
            elif name.startswith(_OF_ALL_TOKENS):
                times = SHRINK * BATCH / MICRO_BATCHES
                sizes["batches"] += (at.nbytes + values.nbytes) * times
            elif name == "samples":  # At full width no parameter is shorter than the sample.
                sizes["rest"] += 272 * len(step.field("weights").at) * (8 + values[0].nbytes)
            elif name in ("weights", "gradients"):
                sizes["rest"] += values.nbytes
            else:
                sizes["sketches"] += values.nbytes * SHRINK
    return sizes


def main() -> int:
    os.environ.update(NPU_ADAPTER_EMULATE="1", NPU_ADAPTER_LOG="warning")
    import npu_adapter  # noqa: F401

    # isort: split
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.get_device_module("npu").set_device(0)
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
        record(folder)
        sizes = full_sizes(folder)
    print("| Ranks | Inputs and gradients of layers | Sketches | Batches | Rest | GB |")
    print("|---" * 6 + "|")
    totals = []
    # At most, each tensor-parallel rank sketches every token.
    for title, times in ("One", 1), ("TP=8, at most", 8):
        row = [sizes["inputs"], sizes["sketches"] * times, sizes["batches"], sizes["rest"] * times]
        totals.append(sum(row))
        print("|", " | ".join([title, *(f"{size / 1e9:.2f}" for size in [*row, sum(row)])]), "|")
    return int(max(totals) >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
