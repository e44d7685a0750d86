"""Megatron-Bridge's load, in a miniature. tests/frameworks runs the real one.

Compared with the values that were loaded, and those that the model had.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "megatron/bridge/__init__.py": "",
    "megatron/bridge/models/conversion/model_bridge.py": """
        class MegatronModelBridge:
            def load_weights_hf_to_megatron(
                self, hf_pretrained, megatron_model, allowed_mismatched_params=None
            ):
                megatron_model.weight.data.fill_(7)
    """,
}


def loads(folder):
    miniature.install_for("megatron_bridge_loading", folder, BRIDGE)
    from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge

    results = []
    for is_initialized, allowed in [(False, None), (True, None), (False, ["bias"])]:
        model = torch.nn.Linear(2, 1, device="npu")
        torch.nn.init.ones_(model.bias)
        model.config = SimpleNamespace(perform_initialization=is_initialized)
        load = MegatronModelBridge().load_weights_hf_to_megatron
        error = error_of(load, SimpleNamespace(model_name_or_path="folder"), model, allowed)
        results.append((error, model.weight.tolist(), model.bias.tolist()))
    return results


def test_an_unfilled_parameter_raises_unless_it_has_first_values(tmp_path):
    ((refused, *others),) = on_npu(loads, tmp_path, init=False)
    assert "Loading folder gave no values to bias." in refused[0]
    assert others == [(None, [[7, 7]], [1])] * 2
