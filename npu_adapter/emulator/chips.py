"""The chips that the emulator can be. They differ in their names, operators and limits."""

from __future__ import annotations

import os
from dataclasses import dataclass

from npu_adapter.emulator.rates import CHIP_RATES, ChipRates
from npu_adapter.settings import read_chip


@dataclass(frozen=True)
class Chip:
    family: str
    device_name: str
    #: Its number in torch_npu's ``SocVersion``.
    soc_version: int
    cards_per_node: int = 8

    @property
    def rates(self) -> ChipRates:
        return CHIP_RATES[self.family]


A2 = Chip("A2", "Ascend910B1", 220)
A3 = Chip("A3", "Ascend910_9391", 250, cards_per_node=16)
A5 = Chip("A5", "Ascend950PR_9599", 260)
CHIPS = {chip.family: chip for chip in (A2, A3, A5)}


def current_chip() -> Chip:
    return CHIPS[read_chip(os.environ)]
