"""Reference: stock Megatron's dataset helper."""

import subprocess
import sys
import types

import numpy
import pytest

from tests.support.errors import error_of
from tests.support.ranks import on_npu, on_reference


def sample_index(prepare):
    from megatron.core.datasets import helpers, utils

    if prepare:
        utils.compile_helpers()
    sizes, order = numpy.array([5, 9, 7], numpy.int32), numpy.array([2, 0, 1], numpy.int32)
    return helpers.build_sample_idx(sizes, order, 4, 1, 21).tolist()


def test_the_built_helper_is_used_as_it_is():
    assert on_npu(sample_index, True) == on_reference(sample_index, False)


def prepare():
    from megatron.core.datasets.utils import compile_helpers

    return error_of(compile_helpers)


def test_off_make_fails_for_want_of_a_makefile():
    assert on_npu(prepare, disable=["dataset_helpers"]) == ["SystemExit: 1"]


def prepare_unbuilt(folder):
    """As in a fresh checkout, whose datasets folder is `folder`."""
    from megatron.core import datasets
    from megatron.core.datasets import utils

    upstream = utils.compile_helpers.__wrapped__
    upstream.__code__ = upstream.__code__.replace(co_filename=str(folder / "utils.py"))
    utils.__file__ = str(folder / "utils.py")
    datasets.__path__ = [str(folder)]
    sys.modules.pop("megatron.core.datasets.helpers_cpp", None)
    return prepare()


def test_a_checkout_still_runs_make(tmp_path):
    (tmp_path / "Makefile").write_text("all:\n\ttouch helpers_cpp.py\n")
    assert on_npu(prepare_unbuilt, tmp_path) == [None]
    assert (tmp_path / "helpers_cpp.py").exists()


def test_a_helper_built_for_another_python_names_the_cure(tmp_path):
    (tmp_path / "Makefile").write_text("all:\n\ttouch helpers_cpp.cpython-27.so\n")
    assert "python3-config on PATH" in on_npu(prepare_unbuilt, tmp_path)[0]


def test_no_helper_and_no_makefile_names_the_cure(tmp_path):
    assert "Reinstall megatron-core" in on_npu(prepare_unbuilt, tmp_path)[0]


def start_up():
    import torch
    from megatron.training import initialize

    events = []
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda: (events.append("barrier"), barrier())
    subprocess.run = lambda command, **options: pytest.fail(f"ran {command}")
    initialize.get_args = lambda: types.SimpleNamespace(
        seq_length=16,
        num_attention_heads=4,
        tensor_model_parallel_size=1,
        micro_batch_size=1,
        fp16=False,
        bf16=False,
    )
    initialize._compile_dependencies()
    return events


def test_start_up_runs_no_program_and_keeps_the_barrier():
    first, second = on_npu(start_up, world=2, training=True)
    assert first == second
    assert "barrier" in first
