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
    grouped = SimpleNamespace(**vars(usual), n_group=4, topk_group=2)
    return _convert_config(usual), [error_of(_convert_config, c) for c in (unnormalized, grouped)]


def test_deepseek_routes_by_a_sigmoid_that_megatron_can_follow(tmp_path):
    ((found, errors),) = on_npu(settings, tmp_path, init=False)
    assert found == {"moe_router_score_function": "sigmoid"}
    assert "norm_topk_prob=false" in errors[0] and "by its top 1" in errors[1]
