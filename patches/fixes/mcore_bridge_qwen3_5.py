"""With `USE_MCORE_GDN=0`, mcore-bridge edits the spec of Qwen3.5's dense MLP through an attribute
that the spec lacks in Megatron 0.19, where it is a partial.
"""

import copy
import functools
import sys
from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, swapped

_MODULE = "mcore_bridge.model.gpts.qwen3_next"

PATCH = Patch(
    "mcore_bridge_qwen3_5",
    "Builds Qwen3.5 with `USE_MCORE_GDN=0` on Megatron 0.19.",
    [
        Target(
            f"{_MODULE}:Qwen3NextLoader.get_transformer_layer_spec(self, ...)",
            around(f"{__name__}:with_editable_mlps"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], None),
)


def with_editable_mlps(original: Original, *args: Any, **kwargs: Any) -> Any:
    with swapped(sys.modules[_MODULE], deepcopy=_editable_copy):
        return original(*args, **kwargs)


def _editable_copy(layer_spec: Any) -> Any:
    layer_spec = copy.deepcopy(layer_spec)
    mlp = layer_spec.submodules.mlp
    if isinstance(mlp, functools.partial):
        vars(mlp)["submodules"] = mlp.keywords["submodules"]
    return layer_spec
