"""What a user's own code gets for Huawei's adaptors and for TransformerEngine."""

from tests.support.command import npu_adapter

SCRIPT = """
import megatron_adaptor
import mindspeed.megatron_adaptor
from mindspeed import megatron_adaptor as second
from mindspeed_llm import megatron_adaptor as third
from mindspeed_llm.tasks import megatron_adaptor_v2
import importlib, importlib.util, sys
import client, prober, named.layers, npu_adapter, pytest

assert __import__("megatron_adaptor") is importlib.import_module("megatron_adaptor")
assert __import__("mindspeed.megatron_adaptor", fromlist=["repatch"]) is second
client.repatch({"context_parallel_size": 2, "use_flash_attn": True, "sliding_window": None})
with pytest.raises(npu_adapter.UnsupportedError, match="smart_swap=True: save memory"):
    client.repatch({"smart_swap": True})
with pytest.raises(ImportError, match="mindspeed.ops is not supported on an NPU"):
    import mindspeed.ops
assert prober.FOUND == [None, None]

from megatron.core.extensions.transformer_engine import TELinear
assert issubclass(TELinear, named.layers.te.Linear) and named.layers.DEVICE == "cuda"
assert callable(named.layers.tex.thd_get_partitioned_indices)
assert not [name for name in sys.modules if name.startswith(("mindspeed", "transformer_engine"))]
"""
FILES = {
    "job/train.py": SCRIPT,
    "job/client.py": "from mindspeed.megatron_adaptor import repatch",
    "job/prober.py": "from importlib.util import find_spec\n"
    "FOUND = [find_spec('mindspeed'), find_spec('transformer_engine')]",
    "site/named/__init__.py": "",
    "site/named/layers.py": "import transformer_engine.pytorch as te\n"
    "import transformer_engine_torch as tex\nDEVICE = 'cuda'",
}


def test_translated_code_has_the_adaptors_and_a_named_package_transformer_engine(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {"PYTHONPATH": tmp_path / "site", "NPU_ADAPTER_TE_STAND_IN": "named"}
    result = npu_adapter("run", "--emulate", tmp_path / "job/train.py", **env)
    assert result.returncode == 0
    assert "repatch() changes nothing" in result.stdout + result.stderr
