"""The variables of the processes that the tools start."""

from __future__ import annotations

import os

from npu_adapter.emulator.chips import Chip
from npu_adapter.errors import SettingsError
from npu_adapter.launch import startup
from npu_adapter.patching.catalogue import settings_in


def for_job(emulate: bool, **defaults: str) -> dict[str, str]:
    environ = {**defaults, **os.environ, **({"NPU_ADAPTER_EMULATE": "1"} if emulate else {})}
    # A mistake in a switch is then told once, and not by every rank.
    settings = settings_in(environ)
    if emulate and not settings.on:
        raise SettingsError("NPU_ADAPTER=0 turns the emulator off too. Unset it.")
    if settings.emulate:
        environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return environ


def for_command(emulate: bool, even_if_off: bool = False) -> dict[str, str]:
    """Every Python process under it imports the adapter."""
    environ = for_job(emulate)
    if even_if_off or settings_in(environ).on:
        folders = [*startup.__path__, environ.get("PYTHONPATH")]
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environ


def for_rank(rank: int, ranks: int, chip: Chip, port: int = 0) -> dict[str, str]:
    """A large emulated job is laid out as several of the chip's nodes, all on loopback."""
    cards = ",".join(map(str, range(chip.cards_per_node)))
    return {
        "NPU_ADAPTER_CHIP": chip.family,
        "ASCEND_RT_VISIBLE_DEVICES": os.environ.get("ASCEND_RT_VISIBLE_DEVICES", cards),
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_RANK": str(rank % chip.cards_per_node),
        "LOCAL_WORLD_SIZE": str(min(ranks, chip.cards_per_node)),
    }
