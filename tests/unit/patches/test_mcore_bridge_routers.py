"""mcore-bridge's reading of a config, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/config/parser.py": "def _convert_config(config): return {}",
}


def settings(folder):
    miniature.install_for("mcore_bridge_routers", folder, BRIDGE)
    from mcore_bridge.config.parser import _convert_config

    usual, unnormalized = (
        SimpleNamespace(model_type="deepseek_v3", num_experts_per_tok=2, norm_topk_prob=flag)
        for flag in (True, False)
    )
    return _convert_config(usual), error_of(_convert_config, unnormalized)


def test_deepseek_routes_by_a_sigmoid_which_must_be_normalised(tmp_path):
    ((found, error),) = on_npu(settings, tmp_path, init=False)
    assert found == {"moe_router_score_function": "sigmoid"} and "norm_topk_prob=false" in error
