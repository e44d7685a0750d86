"""ms-swift's cast to 16 bits, in a miniature. tests/frameworks runs the real one."""

import torch

from tests.support import miniature
from tests.support.ranks import on_npu

SWIFT = {
    "swift/megatron/__init__.py": "",
    "swift/megatron/utils/megatron_lm_utils.py": """
        def wrap_model(args, models):
            return [model.bfloat16() for model in models]
    """,
}


def bias_after_the_cast(folder):
    miniature.install_for("ms_swift_router_bias", folder, SWIFT)
    from swift.megatron.utils.megatron_lm_utils import wrap_model

    router = torch.nn.Module()
    router.register_buffer("expert_bias", torch.tensor(32.0625, device="npu"))
    return wrap_model(None, [router])[0].expert_bias.item()


def test_a_routers_bias_is_not_rounded(tmp_path):
    assert on_npu(bias_after_the_cast, tmp_path, init=False) == [32.0625]
