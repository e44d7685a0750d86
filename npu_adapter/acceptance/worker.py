"""The process that touches the device. It runs the checks it is told to, and may die in any."""

from __future__ import annotations

import importlib
import os
import pkgutil
import traceback
from dataclasses import asdict
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from npu_adapter.acceptance import kernels
from npu_adapter.acceptance.definition import CHECKS, Check, MismatchError, expect
from npu_adapter.patching.activation import activate

# The probes come last: they are the likeliest to leave a card in a bad state.
_GROUPS = ("kernels", "attention", "generators", "collectives", "training", "timings", "probes")
_MODULES = ("plain_torch", "generators", "collectives", "training", "timings", "probes")


def load_checks() -> list[Check]:
    """Return all checks, in the order in which they run."""
    of_kernels = [f"kernels.{module.name}" for module in pkgutil.iter_modules(kernels.__path__)]
    for module in (*of_kernels, *_MODULES):
        importlib.import_module(f"npu_adapter.acceptance.{module}")
    checks = [check for check, _ in CHECKS.values()]
    return sorted(checks, key=lambda check: _GROUPS.index(check.name.partition(".")[0]))


def serve(connection: Connection) -> None:
    connection.send(introduction := _introduce())
    while "error" not in introduction:
        name, folder, group = connection.recv()
        os.chdir(folder)
        connection.send(run(name, group))


def _introduce() -> dict[str, Any]:
    registry = activate()
    if registry.idle:
        return {
            "error": f"there is nothing to check ({registry.idle}). Run it on an Ascend host with "
            "the adapter on, where npu-adapter doctor tells what is missing, or try the command "
            "itself with --emulate."
        }
    import torch_npu

    from npu_adapter.ops import chips

    card, cards = int(os.environ.get("LOCAL_RANK", 0)), torch_npu.npu.device_count()
    if card >= cards:
        return {"error": f"local rank {card} has no card. Start at most {cards} ranks on a node."}
    torch_npu.npu.set_device(card)
    return {
        "chip": torch_npu.npu.get_device_name(card),
        "is_a5": torch_npu.npu.get_soc_version() in chips.A5,
        "emulated": registry.settings.emulate,
        "off": {s.name: s.reason for s in registry.status() if s.state == "disabled"},
        "checks": [asdict(check) for check in load_checks()],
    }


def run(name: str, group: str) -> dict[str, Any]:
    """`group` names the process group to join, if the check needs one and there is none yet."""
    import torch
    import torch_npu

    from npu_adapter.ops import guard
    from npu_adapter.ops.fallback import fallbacks

    check, body = CHECKS[name]
    try:
        if check.ranks and not torch.distributed.is_initialized():
            _join(group)
        torch.manual_seed(0)
        fallbacks.clear()
        with guard.paused():  # It would replace a wrong kernel, and the check would pass.
            detail = body()
        # Kernels run behind the host, and a fault must not be laid at the next check's door.
        torch_npu.npu.synchronize()
        expect(not fallbacks, f"plain torch ran in place of the kernel: {list(fallbacks)}")
    except MismatchError as error:
        return {"outcome": "wrong", "detail": str(error)}
    except Exception as error:
        return {
            "outcome": "raised" if _device_still_works() else "crashed",
            "detail": f"{type(error).__name__}: {error}"[:2000],
            "traceback": "".join(traceback.format_tb(error.__traceback__, -6)),
        }
    if isinstance(detail, dict):
        return {"outcome": "right", "detail": "", **detail}
    return {"outcome": "right", "detail": detail or ""}


def _device_still_works() -> bool:
    import torch

    try:
        return torch.ones(2, device="npu").sum().item() == 2
    except Exception:
        return False


def _join(group: str) -> None:
    import torch.distributed as dist

    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    store: dist.Store
    if world == 1:
        store = dist.FileStore(str(Path(f"{group}.store").resolve()), 1)
    else:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore(group, dist.TCPStore(*address, timeout=timedelta(minutes=10)))
    dist.init_process_group("hccl", store=store, rank=rank, world_size=world)
