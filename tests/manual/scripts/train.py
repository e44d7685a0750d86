"""A user's script for CUDA, which fails unless its ranks meet on NPUs."""

import os

import torch

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
total = torch.ones(1).cuda()
torch.distributed.all_reduce(total)
assert total.is_npu and total.item() == 2
