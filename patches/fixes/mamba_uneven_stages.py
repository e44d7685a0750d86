"""A Mamba stack gives each pipeline stage the same number of layers, rounded down, whatever the
config asks for. The last layers are then in no stage. 0.16 reads the sizes of the first and the
last stage, but not the options that count the embedding or the loss as a layer.
"""

import inspect
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "mamba_uneven_stages",
    "Gives Mamba uneven stages.",
    [
        Target(
            "megatron.core.ssm.mamba_block:"
            "MambaStack._select_layers_for_pipeline_parallel(self, layer_type_list)",
            around(f"{__name__}:cut_as_a_transformer"),
        )
    ],
    since="0.13",
    until="0.16",
    fix=Fix(["#3399"], "Uneven pipeline stages can drop layers."),
)


def cut_as_a_transformer(original: Original, self: Any, layer_type_list: Any) -> tuple[int, Any]:
    """The stack's attention layers already number themselves by this cut."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    original(self, layer_type_list)  # It refuses virtual stages.
    takes_rank = "pp_rank" in inspect.signature(get_num_layers_to_build).parameters
    stage = {"pp_rank": self.pp_group.rank()} if takes_rank else {}
    first = get_transformer_layer_offset(self.config, **stage)
    return first, layer_type_list[first : first + get_num_layers_to_build(self.config, **stage)]
