import torch.distributed

__all__ = ["is_hccl_available"]


def is_hccl_available() -> bool:
    return "hccl" in torch.distributed.Backend.backend_list
