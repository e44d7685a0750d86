from . import _distributed_c10d

__all__ = ["_distributed_c10d"]
