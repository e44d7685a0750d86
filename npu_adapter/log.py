"""The adapter's logger. It has its own handler and leaves the root logger alone."""

from __future__ import annotations

import logging
import os

logger = logging.getLogger("npu_adapter")
_warned: set[str] = set()


def configure(level: int) -> None:
    logger.setLevel(level)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[npu_adapter] %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False


def is_rank_zero() -> bool:
    import multiprocessing

    ranks = (os.environ.get(name) for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    rank = next(filter(None, ranks), "0")
    return rank == "0" and multiprocessing.current_process().name == "MainProcess"


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", message)


def warn_on_rank_zero(message: str) -> None:
    """Once for the whole job, for what every rank finds alike."""
    if is_rank_zero():
        warn_once(message)
