"""``acl.rt.get_devices_topo``, the one call of CANN's own Python package that is emulated."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

from npu_adapter.emulator.chips import A2, current_chip
from npu_adapter.emulator.native import runtime

# The values of ACL_RT_DEVS_TOPOLOGY_*.
_HCCS, _PCIE_SWITCH, _HCCS_SWITCH = 0x01, 0x02, 0x40
_INVALID_DEVICE = 107001


def _get_devices_topo(device_id: int, other_device_id: int) -> tuple[int, int]:
    """Return the link and an error code. An A2 host has meshes of eight, with PCIe between."""
    count = runtime.runtime_devices()
    if not (0 <= device_id < count and 0 <= other_device_id < count):
        return 0, _INVALID_DEVICE
    if current_chip() is not A2:
        return _HCCS_SWITCH, 0
    cards = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")) or range(count)
    meshes = {int(cards[card]) // A2.cards_per_node for card in (device_id, other_device_id)}
    return _HCCS if len(meshes) == 1 else _PCIE_SWITCH, 0


sys.modules["acl"] = module_from_spec(ModuleSpec("acl", None))
vars(sys.modules["acl"])["rt"] = SimpleNamespace(get_devices_topo=_get_devices_topo)
