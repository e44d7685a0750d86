"""Qwen3.5's layer spec, in a miniature. tests/frameworks runs the real one."""

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/gpts/qwen3_next.py": """
        from copy import deepcopy
        from functools import partial
        from types import SimpleNamespace as Spec
        class Qwen3NextLoader:
            def get_transformer_layer_spec(self):
                mlp = partial(dict, submodules=Spec(linear_fc1="with a norm"))
                spec = deepcopy(Spec(submodules=Spec(mlp=mlp)))
                spec.submodules.mlp.submodules.linear_fc1 = "plain"
                return spec
    """,
}


def first_linear(folder):
    miniature.install_for("mcore_bridge_qwen3_5", folder, BRIDGE)
    from mcore_bridge.model.gpts.qwen3_next import Qwen3NextLoader

    return Qwen3NextLoader().get_transformer_layer_spec().submodules.mlp()["submodules"].linear_fc1


def test_the_edit_reaches_the_mlp_that_is_built(tmp_path):
    assert on_npu(first_linear, tmp_path, init=False) == ["plain"]
