"""What else an Ascend host may have installed, and what it may lack."""

import sys

import pytest

from tests.support.gpt import Job, train
from tests.support.ranks import on_npu

JOB = Job(steps=2, distributed_optimizer=True, config={"num_moe_experts": 2})

# As triton-ascend would be for kernels that were written for NVIDIA's cards.
TRITON = """
__version__ = "3.2.0"
class Kernel:
    def __getitem__(self, grid):
        raise RuntimeError("a Triton kernel was launched")
def jit(function=None, **options):
    return Kernel() if function else jit
def autotune(*args, **options):
    return lambda kernel: kernel
"""
NO_LIBRARY = "libcudart.so.12: cannot open shared object file"
BROKEN = {
    # TransformerEngine's and Apex's top levels load without their compiled halves.
    "transformer_engine/__init__.py": "__version__ = '2.9.0'",
    "transformer_engine/pytorch.py": f"raise OSError({NO_LIBRARY!r})",
    "apex/__init__.py": "",
    "apex/optimizers.py": "def FusedAdam(*a, **k): raise RuntimeError('no kernel')\nFusedSGD = 0",
    "amp_C.py": f"raise ImportError({NO_LIBRARY!r})",
    "flash_attn/__init__.py": f"raise OSError({NO_LIBRARY!r})",
    "fused_weight_gradient_mlp_cuda.py": f"raise OSError({NO_LIBRARY!r})",
    "nvidia_resiliency_ext/__init__.py": "raise RuntimeError('NVML Shared Library Not Found')",
    "modelopt/__init__.py": "raise AssertionError('Torch not compiled with CUDA enabled')",
}


def train_among(site):
    sys.path.insert(0, str(site))
    sys.modules["psutil"] = None
    import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401
    import triton

    losses = train(JOB)["losses"]
    modules = {name: vars(m) for name, m in sys.modules.items() if name.startswith("megatron.")}
    return losses, [name for name, names in modules.items() if names.get("triton") is triton]


@pytest.mark.feature("Beside a raising Triton and broken NVIDIA packages")
@pytest.mark.deterministic
def test_triton_and_packages_that_cannot_load_change_nothing(tmp_path):
    files = {"triton/__init__.py": TRITON, "triton/language.py": "constexpr = dtype = int"}
    for name, source in {**files, **BROKEN}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    # Any switch gives a rank in which Megatron is yet to be imported.
    results = on_npu(train_among, tmp_path, enable=["megatron_source"])
    losses, modules_given_triton = results[0]
    assert losses == on_npu(train, JOB)[0]["losses"]
    assert modules_given_triton == []
    for package in ("transformer_engine", "apex", "flash_attn"):
        assert results.output.count(f"{package} is installed but does not load") == 1
    assert NO_LIBRARY in results.output
