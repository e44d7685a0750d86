"""MLA without a low-rank query, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/register.py": """
        from megatron.core.transformer import multi_latent_attention
        class ModelLoader:
            def build_model(self):
                return multi_latent_attention.QKNormConfigResolver().resolve()["linear_q_proj"]
    """,
}


class Resolver:
    submodules = SimpleNamespace(linear_q_proj="plain")

    def resolve(self):
        return {"linear_q_proj": "with a norm"}


def projections(folder):
    miniature.install_for("mcore_bridge_mla", folder, BRIDGE)
    from mcore_bridge.model import register

    register.multi_latent_attention.QKNormConfigResolver = Resolver
    loader = register.ModelLoader()
    loader.config = SimpleNamespace(q_lora_rank=None)
    return loader.build_model(), register.multi_latent_attention.QKNormConfigResolver is Resolver


def test_the_spec_decides_while_mcore_bridge_builds(tmp_path):
    assert on_npu(projections, tmp_path, init=False) == [("plain", True)]
