"""A user's own loop, for the tests of `record`: ``python -m tests.support.recorded_job JSON``.

It prints each step's loss and the sum of its weights, bit for bit. It runs on either side.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.utils._device  # The shim for CUDA expects it.


def main(steps=50, **job):
    from tests.support import rank

    rank._side = "npu" if "torch_npu" in sys.modules else "reference"
    if rank.on_npu_side():
        torch.npu.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    else:
        rank.prepare_reference()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl", **alone)

    from tests.support.gpt import Job, Trainer

    trainer = Trainer(Job(dtype=torch.bfloat16, **job))
    for _ in range(steps):
        loss, norm = trainer.train_step()
        weights = sum(p.detach().cpu().double().abs().sum() for p in trainer.gpt.parameters())
        if dist.get_rank() == 0:
            print(
                f"step {trainer.step} loss {loss!r} grad norm {norm!r} weights {weights.item()!r}"
            )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
