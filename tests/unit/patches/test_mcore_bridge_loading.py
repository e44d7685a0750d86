"""mcore-bridge's load, in a miniature. tests/frameworks runs the real one.

Compared with the config's init_method, and the tensors of the checkpoint.
"""

import functools

import pytest
import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.gpt import start_megatron
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/bridge/gpt_bridge.py": """
        class Lazy:
            def __init__(self, loader):
                self.load = loader
        class GPTBridge:
            model_type = "llama"
            def load_weights(self, mg_models, hf_model_dir, peft_format=False, adapter_name="a"):
                pass
            def _set_layer_state(self, mg_layer, hf_state_dict, hf_prefix, layer_idx, to_mcore):
                return hf_state_dict["layers.0.q_proj.bias"].load().item()
    """,
}


def loads(folder):
    miniature.install_for("mcore_bridge_loading", folder, BRIDGE)
    start_megatron()
    from mcore_bridge.bridge.gpt_bridge import GPTBridge, Lazy
    from megatron.core.extensions.transformer_engine import TELinear
    from megatron.core.transformer import TransformerConfig

    bridge, model, found = GPTBridge(), torch.nn.Module(), {}
    shape = {"num_layers": 1, "hidden_size": 2, "num_attention_heads": 1}
    bridge.config = config = TransformerConfig(**shape, perform_initialization=False)
    how = {"init_method": torch.nn.init.ones_, "bias": False, "skip_bias_add": False}
    model.output_layer = TELinear(2, 1, parallel_mode="duplicated", config=config, **how)
    for config.task_type in ("causal_lm", "seq_cls"):
        found[config.task_type] = error_of(bridge.load_weights, [model], "folder")

    drafter = torch.nn.Module()
    qkv = torch.nn.ParameterDict({"bias": torch.ones(2)})
    drafter.mtp = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([qkv])})
    found["new bias"] = error_of(bridge.load_weights, [drafter], "folder"), qkv["bias"].tolist()

    def layer(**biases):
        state = {f"layers.0.{n}.bias": Lazy(torch.tensor(v).clone) for n, v in biases.items()}
        return bridge._set_layer_state(None, state, "layers.", 0, True)

    found["dropped"] = error_of(functools.partial(layer, q_proj=3.0, o_proj=1.0))
    return found, model.output_layer.weight.tolist(), layer(q_proj=3.0, o_proj=0.0)


def test_a_new_head_is_initialised_and_any_other_gap_raises(tmp_path):
    ((errors, head, read),) = on_npu(loads, tmp_path)
    assert (errors["seq_cls"], head, read) == (None, [[1, 1]], 3)
    assert errors["new bias"] == (None, [0, 0])
    assert "gave no values to output_layer.weight." in errors["causal_lm"]
    assert "no place for layers.0.o_proj.bias," in errors["dropped"]
