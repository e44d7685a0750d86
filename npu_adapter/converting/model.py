"""Builds mcore-bridge's model on the host. The mappings of the weights are all the bridge's."""

from __future__ import annotations

import copy
from typing import Any

import mcore_bridge
import torch
import transformers
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from npu_adapter.converting.architecture import FAMILIES
from npu_adapter.errors import CheckpointError, UnsupportedError

EMBEDDING = "embedding.word_embeddings.weight"


def start() -> None:
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def configure(
    fields: dict[str, Any],
    groups: int | None = None,
    dtype: torch.dtype = torch.float32,
    moe_layer_freq: int | list[int] | None = None,
) -> Any:
    """The bridge's config for those fields of a config.json, with `groups` of attention heads.

    `moe_layer_freq` is the job's: a list gives a checkpoint other keys than 1, even if all are 1.
    """
    if fields["model_type"] not in FAMILIES:
        raise UnsupportedError(
            f"the model's type is {fields['model_type']}, and these are converted: "
            f"{', '.join(FAMILIES)}. ms-swift trains more, straight from their folders."
        )
    source = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    source.name_or_path = ""
    settings = mcore_bridge.hf_to_mcore_config(source)
    if groups:
        heads = settings["num_attention_heads"]
        settings.setdefault("kv_channels", settings["hidden_size"] // heads)
        settings["num_attention_heads"] = heads // settings["num_query_groups"] * groups
        settings["num_query_groups"] = groups
    if moe_layer_freq:
        settings["moe_layer_freq"] = str(moe_layer_freq).replace(" ", "")
    return mcore_bridge.ModelConfig(**settings, params_dtype=dtype, use_cpu_initialization=True)


def build(config: Any) -> Any:
    return mcore_bridge.get_mcore_model(config)[0]


def shards_of(model: Any, metadata: dict[str, Any] | None = None) -> dict[str, Any]:
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata={**(metadata or {}), "dp_cp_group": replicas})


def with_groups(name: str, weight: Tensor, held: int, wanted: int) -> Tensor:
    """Add groups of attention heads to a Hugging Face weight, or remove them.

    They are zeros. Such a head adds nothing and gets no gradient, so it stays zero in training.
    """
    layer, kind = name.split(".")[-2:]
    is_output = (layer, kind) == ("o_proj", "weight")
    if held == wanted or not (is_output or layer in ("q_proj", "k_proj", "v_proj")):
        return weight
    dim = int(is_output)
    width = weight.shape[dim] // held
    if wanted > held:
        shape = [*weight.shape]
        shape[dim] = width * (wanted - held)
        return torch.cat([weight, weight.new_zeros(shape)], dim)
    kept, removed = weight.split([width * wanted, width * (held - wanted)], dim)
    if is_output and removed.any():
        raise CheckpointError(
            f"the checkpoint has {held} key-value heads in use, and the config only {wanted}. "
            "Name the model's own config with --like."
        )
    return kept.contiguous()
