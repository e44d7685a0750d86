from . import _distributed_c10d

__all__ = ["_distributed_c10d"]


def _npu_attach_out_of_memory_observer(observer: object) -> None:
    """The emulated device never runs out of memory."""
