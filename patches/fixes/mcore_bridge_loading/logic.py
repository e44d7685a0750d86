"""What mcore-bridge's load from Hugging Face leaves unfilled, or unread."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from megatron.core.utils import unwrap_model
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.frameworks.unfilled import report, watched
from npu_adapter.patching import Original, bind, swapped


def load_every_parameter(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = bind(original, args, kwargs).arguments
    config, source = given["self"].config, given["hf_model_dir"]
    models = unwrap_model(given["mg_models"])
    adapter = given["adapter_name"] if given["peft_format"] else None
    expected = {
        f"{f'chunk {index}: ' if index else ''}{name}": parameter
        for index, model in enumerate(models)
        for name, parameter in model.named_parameters()
        if _is_in_the_file(name, adapter)
    }
    with watched(expected.items()) as unfilled:
        original(*args, **kwargs)

    new = []
    for name in unfilled:
        if config.task_type == "seq_cls" and name.endswith("output_layer.weight"):
            _initialize_the_head(models[-1])
            new.append(name)
        # Upstream trains multi-token prediction from scratch if the checkpoint has none.
        elif "mtp.layers." in name and (adapter or "norm" in name):
            new.append(name)
        elif re.search(r"mtp\.layers\..*\.bias\d*$", name):
            expected[name].detach().zero_()
            new.append(name)
    report(new, source, are_initialized=True)
    others = [name for name in unfilled if name not in new]
    report(others, source, are_initialized=config.perform_initialization and not adapter)


def _is_in_the_file(name: str, adapter: str | None) -> bool:
    if adapter:
        return f".lora_A.{adapter}." in name or f".lora_B.{adapter}." in name
    return ".lora_" not in name and ".original_module." not in name


def _initialize_the_head(model: Any) -> None:
    """ms-swift draws only the rows that are zero, and uninitialised memory need not be."""
    head = getattr(model, "language_model", model).output_layer
    with swapped(head.config, perform_initialization=True):
        head.reset_parameters()


def read_every_bias(
    original: Original,
    bridge: Any,
    mg_layer: Any,
    hf_state_dict: dict[str, Any],
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
) -> Any:
    """A bias for which Megatron's layer has no place would be dropped, such as that of Llama's
    o_proj under attention_bias. Other ranks read the other experts'."""
    if not to_mcore:
        return original(bridge, mg_layer, hf_state_dict, hf_prefix, layer_idx, to_mcore)
    unread = {
        key: lazy
        for key, lazy in hf_state_dict.items()
        if key.endswith("bias")
        and key.startswith(f"{hf_prefix}{layer_idx}.")
        and ".experts." not in key
    }

    def read(key: str, lazy: Any) -> Tensor:
        unread.pop(key, None)
        return lazy.load()

    noted = {k: type(v)(loader=functools.partial(read, k, v)) for k, v in unread.items()}
    with swapped(hf_state_dict, **noted):
        result = original(bridge, mg_layer, hf_state_dict, hf_prefix, layer_idx, to_mcore)
    if dropped := [key for key, lazy in unread.items() if lazy.load().any()]:
        raise UnsupportedError(
            f"mcore-bridge's {bridge.model_type} has no place for {', '.join(dropped)}, so it "
            "would train another model than the checkpoint's. Use ms-swift's transformers backend."
        )
    return result
