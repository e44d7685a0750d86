"""Other adapters that may share the process, and which patches each one disables."""

from __future__ import annotations

import sys
from typing import NamedTuple

from npu_adapter.errors import ConflictError


class Neighbour(NamedTuple):
    """`module` adapts as it is imported. `replaces` names our patches; None means all of them."""

    name: str
    module: str
    replaces: tuple[str, ...] | None = None

    @property
    def reason(self) -> str:
        job = "forwards CUDA calls" if self.replaces else "adapts Megatron"
        return f"{self.name} {job} in this process ({self.module} is imported)"

    def too_late(self) -> ConflictError:
        return ConflictError(
            f"{self.name} comes too late: npu_adapter's patches are in use, and the same things "
            f"would be patched twice. Remove the import of {self.module}; or, to use {self.name} "
            "instead, import it before npu_adapter and Megatron, or set NPU_ADAPTER=0."
        )

    def never_arrived(self) -> ConflictError:
        return ConflictError(
            f"npu_adapter was disabled for {self.name}, but importing {self.module} then failed, "
            f"so nothing adapts Megatron. Fix or uninstall {self.name}, or remove that import."
        )


# The first two fake TransformerEngine and Apex and paste over Megatron's functions, so no patch
# of ours can count on what it would wrap.
NEIGHBOURS = {
    neighbour.module: neighbour
    for neighbour in (
        Neighbour("MindSpeed", "mindspeed.megatron_adaptor"),
        Neighbour("MegatronAdaptor", "megatron_adaptor"),
        Neighbour("transfer_to_npu", "torch_npu.contrib.transfer_to_npu", ("cuda_calls",)),
    )
}

_MINDSPEED_PATCHER = Neighbour("MindSpeed", "mindspeed.patch_utils")


def present() -> list[Neighbour]:
    found = [neighbour for neighbour in NEIGHBOURS.values() if neighbour.module in sys.modules]
    # Suites that are built on MindSpeed can drive its patcher without importing its adaptor.
    patcher = getattr(sys.modules.get(_MINDSPEED_PATCHER.module), "MindSpeedPatchesManager", None)
    return [*found, _MINDSPEED_PATCHER] if getattr(patcher, "patches_info", None) else found
