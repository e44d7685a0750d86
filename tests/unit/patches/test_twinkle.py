"""twinkle's two steps that need MindSpeed, in a miniature."""

import pytest

from tests.support import miniature
from tests.support.ranks import RankFailure, on_npu

TWINKLE = {
    "twinkle/model/megatron/__init__.py": "",
    "twinkle/model/megatron/_mindspeed_runtime.py": """
        def ensure_mindspeed_adaptor_patched():
            raise ImportError("twinkle requires mindspeed")

        def configure_mindspeed_runtime_args(config):
            config["changed"] = True
    """,
}


def config_after_the_start(folder):
    miniature.install_for("twinkle", folder, TWINKLE)
    from twinkle.model.megatron import _mindspeed_runtime as runtime

    config = {"num_layers": 2}
    runtime.ensure_mindspeed_adaptor_patched()
    runtime.configure_mindspeed_runtime_args(config)
    return config


def test_it_starts_without_mindspeed(tmp_path):
    assert on_npu(config_after_the_start, tmp_path, init=False) == [{"num_layers": 2}]


def test_off_it_demands_mindspeed(tmp_path):
    with pytest.raises(RankFailure, match="requires mindspeed"):
        on_npu(config_after_the_start, tmp_path, init=False, disable=["twinkle"])
