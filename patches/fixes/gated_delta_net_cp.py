"""Under context parallelism a layer hands ``cp_comm_type`` to its attention, and ``pretrain()``
always sets one. The gated delta net of 0.18 has no such argument, and cannot be built. It has one
way to communicate, and later releases ignore the argument.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "gated_delta_net_cp",
    "Builds a gated delta net under context parallelism, whatever --cp-comm-type says.",
    [Target("<GatedDeltaNet>.__init__(self, config, submodules, ...)", around(f"{__name__}:init"))],
    since="0.18",
    until="0.18",
    fix=Fix([], "With --cp-comm-type, even its default, a gated delta net cannot be built."),
)


def init(original: Original, *args: Any, cp_comm_type: str | None = None, **kwargs: Any) -> None:
    original(*args, **kwargs)
