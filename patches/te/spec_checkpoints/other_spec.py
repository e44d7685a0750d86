"""Loads what one layer spec saved into a model that was built with the other.

Each spec saves under the names that stock Megatron gives it. A load asks for the other spec's name
only where the checkpoint lacks its own.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from npu_adapter.checkpoint.names import FUSED_NORMS
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.saving import reading
from npu_adapter.mcore.te.extra_state import KEY as EXTRA_STATE
from npu_adapter.patches.te.spec_checkpoints import positions
from npu_adapter.patching import Original

# Each norm of the local spec, and the linear of the TransformerEngine spec that holds it.
_NORMS = {
    **FUSED_NORMS,
    # Multi-latent attention's, which the local spec stores under their own names.
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.",
}
_LATENT_NORM = r"(.*)(input_layernorm\.|self_attention\.linear_qkv_down_proj\.layer_norm_)weight"
_RENAMES = [
    *(
        (rf"\b{re.escape(one)}(weight|bias)$", rf"{other}\1")
        for pair in ((norm, f"{linear}layer_norm_") for norm, linear in _NORMS.items())
        for one, other in (pair, pair[::-1])
    ),
    # Experts one by one, and grouped. Their sharded keys agree, but not their plain ones.
    (r"\bexperts\.local_experts\.(\d+)\.(linear_fc[12])\.(weight|bias)$", r"experts.\2.\3\1"),
    (r"\bexperts\.(linear_fc[12])\.(weight|bias)(\d+)$", r"experts.local_experts.\3.\1.\2"),
]


def _other_name(key: str, saved: Container[str], wanted: Container[str]) -> str | None:
    """Find the name under which the other spec saved `key`, if this one's is not there."""
    if key in saved:
        return None
    names = (re.sub(pattern, replacement, key) for pattern, replacement in _RENAMES)
    return next((name for name in names if name in saved and name not in wanted), None)


@reading.before_load
def load(template: Any, folder: Any) -> Any:
    """An optimizer's keys end in the model's, and follow."""
    from megatron.core.dist_checkpointing import dict_utils, mapping

    if (saved := reading.saved_entries(folder)) is None:
        return template
    values = dict_utils.nested_values(template)
    tensors = [value for value in values if isinstance(value, mapping.ShardedTensor)]
    wanted = {tensor.key for tensor in tensors}
    _check_buffer_order(tensors, saved)
    _check_latent_norms(wanted, saved)

    def adapt(value: Any) -> Any:
        if isinstance(value, mapping.ShardedObject):
            if _is_empty_extra_state(value) and value.unique_key not in saved:
                return mapping.LocalNonpersistentObject(value.data)
        elif isinstance(value, mapping.ShardedTensor) and (
            name := _other_name(value.key, saved, wanted)
        ):
            value = copy.copy(value)
            value.key = name
        return value

    return dict_utils.dict_list_map_outplace(adapt, template)


def _is_empty_extra_state(value: Any) -> bool:
    is_empty = value.data is None or (isinstance(value.data, Tensor) and not value.data.numel())
    return is_empty and value.key.endswith(EXTRA_STATE)


def _check_buffer_order(tensors: list[Any], saved: dict[str, Any]) -> None:
    """``dp_reshardable`` saves flat buffers, in which the two specs order their parameters
    differently. The sizes agree, so Megatron would hand each parameter another's values."""
    starts = defaultdict(list)
    for tensor in tensors:
        is_piece = len(tensor.global_shape) == 1 and tensor.flattened_range is None
        # A buffer of another size is another model's, which Megatron reports itself.
        fits = tensor.key in saved and tuple(saved[tensor.key].size) == tuple(tensor.global_shape)
        if is_piece and ".bucket_idx_" in tensor.key and fits:
            starts[tensor.key].append(tensor.global_offset[0])
    for key, offsets in starts.items():
        # Only a rank's first piece may begin inside a parameter.
        if not {chunk.offsets[0] for chunk in saved[key].chunks}.issuperset(sorted(offsets)[1:]):
            raise refuse(
                "it is saved as flat buffers (dp_reshardable) whose parameters lie in another "
                "order, as after a change of --transformer-impl or --moe-grouped-gemm. Only "
                "fully_reshardable state (--dist-ckpt-optim-fully-reshardable) survives that"
            )


def _check_latent_norms(wanted: set[str], saved: dict[str, Any]) -> None:
    """A lenient --dist-ckpt-strictness would leave such a norm at its initial value."""
    for key in sorted(wanted):
        layer = re.fullmatch(_LATENT_NORM, key)
        if (
            layer
            and f"{layer[1]}self_attention.linear_kv_down_proj.weight" in saved
            and key not in saved
            and not _other_name(key, saved, wanted)
        ):
            raise CheckpointError(
                f"This checkpoint lacks {key}. With mla_down_proj_fusion, stock Megatron 0.17 and "
                "0.18 leave the attention's input norm out of distributed checkpoints, so it "
                "cannot be restored. Save again with --ckpt-format torch or Megatron 0.19."
            )


def load_from_state_dict(
    original: Original, self: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kw: Any
) -> None:
    """Around a model's part in ``load_state_dict``, which hands it a copy of the caller's dict."""
    wanted = dict(self.named_parameters(prefix.removesuffix(".")))
    renamed = {name: key for key in wanted if (name := _other_name(key, state, wanted))}
    keys = (renamed.get(name, name) for name in state)
    positions.weights_arrive(self, [wanted[k] for k in keys if k in wanted] if renamed else None)
    for name, key in renamed.items():
        state[key] = state.pop(name)
    takers = {
        f"{name}.{EXTRA_STATE}".removeprefix(".")
        for name, module in self.named_modules(prefix=prefix.removesuffix("."))
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    for key in [key for key in state if key.startswith(prefix) and key.endswith(EXTRA_STATE)]:
        if key not in takers:
            del state[key]
    original(self, state, prefix, *args, **kw)
