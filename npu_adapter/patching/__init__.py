"""The engine: activation, the registry and the import hook. No module imports torch at its top.

These are the names that patches are written with.
"""

from npu_adapter.patching.frameworks import Framework
from npu_adapter.patching.in_call import Original, Overlay, bind, holding, passed, swapped
from npu_adapter.patching.patch import Family, Fix, Patch, StandIn, Target
from npu_adapter.patching.wrap import (
    around,
    constant,
    deferred,
    instead,
    provides,
    returning,
    while_on,
)

__all__ = [
    "Family",
    "Fix",
    "Framework",
    "Original",
    "Overlay",
    "Patch",
    "StandIn",
    "Target",
    "around",
    "bind",
    "constant",
    "deferred",
    "holding",
    "instead",
    "passed",
    "provides",
    "returning",
    "swapped",
    "while_on",
]
